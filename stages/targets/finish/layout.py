"""What differs between the local targets, and the directory handling that they share."""

import os
import shutil
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from bbpipe.pgformats.archives import MANIFEST_NAME
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import Problem, os_failure, os_problem
from bbpipe.pipeline.files import exists
from bbpipe.pipeline.host.filesystem import nearest_existing
from bbpipe.pipeline.ledger import ABSOLUTE, Ledger
from bbpipe.pipeline.messages import Facts, Notice
from bbpipe.pipeline.quantities import format_bytes
from bbpipe.repository.names import JOURNAL_NAME, UNFINISHED
from bbpipe.stages.described import store_record
from bbpipe.stages.records import Owner, Roots
from bbpipe.stages.targets.finish.syncer import Syncer

LOST_AND_FOUND = b"lost+found"


@dataclass(kw_only=True)
class Layout(ABC):
    path: bytes
    owner: Owner | None
    keep_failed: bool
    ledger: Ledger = field(default_factory=Ledger)
    published: Ledger = field(default_factory=Ledger)
    made: list[bytes] = field(default_factory=list)
    """The directories that the layout itself has made."""
    _changed: list[bytes] = field(default_factory=list)
    """What the layout itself has made or changed, and has yet to sync."""

    @abstractmethod
    def check(self, context: Context) -> None:
        """Raise for all that is known to be wrong before the backup starts."""

    @abstractmethod
    def make_roots(self, context: Context) -> Roots:
        """Wait for the backup to start, and make the directories that it needs."""

    def complete(self, roots: Roots, context: Context, syncer: Syncer) -> None:
        """All files are written. Add what the target needs besides."""
        syncer.sync(dict.fromkeys([*self._changed, *roots.paths.values()]))

    def add_record(self, context: Context, syncer: Syncer) -> None:
        """Put the backup's record into its manifest, if it has one."""
        path = os.path.join(self.path, MANIFEST_NAME + UNFINISHED)
        if exists(path):
            try:
                with open(path, "r+b") as manifest:
                    store_record(manifest, self.parts(), context)
            except OSError as error:
                raise os_failure("write", path, error) from None
            syncer.sync([path])

    def parts(self) -> dict[str, int]:
        """The size of each archive."""
        return {}

    @abstractmethod
    def renames(self, roots: Roots) -> list[bytes]:
        """The files that are to lose their suffix, in order. The last rename finishes the target."""

    def commit(self, roots: Roots, syncer: Syncer) -> None:
        for path in self.renames(roots):
            try:
                self.published.make(ABSOLUTE, path, partial(os.rename, path + UNFINISHED, path))
            except OSError as error:
                raise os_failure("rename", path + UNFINISHED, error) from None
            syncer.sync([os.path.dirname(path)])

    def explain_kept(self, roots: Roots, context: Context) -> None:
        names = " and ".join(os.fsdecode(os.path.relpath(path, self.path)) for path in self.renames(roots))
        context.warn(
            f"the files in {os.fsdecode(self.path)} are kept, unfinished",
            f'to use them anyway, take "{UNFINISHED.decode()}" off the names of {names or "any files that have it"}',
        )

    def undo(self, facts: Facts, tell: Callable[[Notice], None]) -> None:
        roots = facts.latest(Roots)
        self.published.remove_all({})
        if not self.keep_failed:
            self.ledger.remove_all(roots.paths if roots else {})
        elif roots:
            tell(Notice("notice", f"the unfinished files in {os.fsdecode(self.path)} are kept, as asked"))

    def make_directory(self, path: bytes, mode: int) -> None:
        """Make it with its parents, unless it is there."""
        if os.path.isdir(path):
            return
        parent = os.path.dirname(path)
        self.make_directory(parent, mode)
        try:
            self.ledger.make(ABSOLUTE, path, lambda: os.mkdir(path, mode), directory=True)
            self.give_away(path)
        except OSError as error:
            raise os_failure("create", path, error) from None
        self.made.append(path)
        self._changed += [path, parent]

    def give_away(self, path: bytes) -> None:
        if self.owner:
            os.chown(path, self.owner.uid, self.owner.gid, follow_symlinks=False)


def unfit_directory(path: bytes, may_hold: Callable[[bytes], object] = lambda name: False) -> list[Problem]:
    """Why a backup cannot go there. `may_hold` names the directories that may be there if they are empty."""
    shown = os.fsdecode(path)
    try:
        if os.path.lexists(path) and (stray := _first_stray(path, may_hold)):
            if os.path.exists(os.path.join(path, JOURNAL_NAME)):
                stray = JOURNAL_NAME
            return [
                Problem(
                    f'directory "{shown}" exists but is not empty',
                    f'it holds "{os.fsdecode(stray)}"; choose another directory, or empty this one',
                )
            ]
    except OSError as error:
        return [os_problem("use the directory", path, error)]
    nearest = nearest_existing(path)
    if not nearest.is_dir():
        return [Problem(f"cannot create {shown}: {nearest} is not a directory", "choose another path")]
    if not os.access(nearest, os.W_OK | os.X_OK):
        hint = "check its owner and mode, and that it is mounted for writing"
        return [Problem(f"cannot write to {shown}: this user may not write in {nearest}", hint)]
    return []


def _first_stray(path: bytes, may_hold: Callable[[bytes], object]) -> bytes | None:
    with os.scandir(path) as entries:
        for entry in entries:
            if not entry.is_dir(follow_symlinks=False):
                return entry.name
            if entry.name != LOST_AND_FOUND:
                if not may_hold(entry.name):
                    return entry.name
                if stray := _first_stray(entry.path, lambda name: False):
                    return os.path.join(entry.name, stray)
    return None


def warn_of_space(needs: Mapping[bytes, int | None], hint: str, context: Context) -> None:
    """`needs` gives the estimated bytes for each directory. Several may share a filesystem."""
    places: dict[int, bytes] = {}
    totals: Counter[int] = Counter()
    for path, needed_bytes in needs.items():
        places.setdefault(device := os.stat(path).st_dev, path)
        totals[device] += needed_bytes or 0
    for device, path in places.items():
        usage = shutil.disk_usage(path)
        if usage.total and usage.free < totals[device]:
            context.warn(
                f"{os.fsdecode(path)} has {format_bytes(usage.free)} free, "
                f"but the backup needs about {format_bytes(totals[device])} there",
                hint,
            )
