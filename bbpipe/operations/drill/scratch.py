"""The folder that one drill has to itself, inside the user's scratch folder."""

import os
import pwd
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from bbpipe.contracts.directives import Owner
from bbpipe.pipeline.errors import RunError, UsageError
from bbpipe.pipeline.files import lock_directory
from bbpipe.pipeline.host.filesystem import nearest_existing
from bbpipe.plan.targets.owner import named_owner
from bbpipe.repository.location import Location

_PREFIX = "bbpipe-drill-"
_MARK = "removed-by-the-next-drill"
"""A folder with this file and no lock is what a killed drill has left."""


class Scratch:
    def __init__(self, path: Path, owner: Owner) -> None:
        self.path = path
        self.owner = owner
        self.data = path / "data"
        self.tablespaces = path / "tablespaces"
        self.log = path / "server.log"
        self.run = path / "run"
        """The folder for the server's socket, and for the files by which the drill controls it."""

    def give_away(self, path: Path) -> Path:
        if os.geteuid() == 0:
            os.chown(path, self.owner.uid, self.owner.gid, follow_symlinks=False)
        return path


def server_owner(folder: str, name: str | None) -> Owner:
    """PostgreSQL refuses root, so root takes the folder's owner, or else postgres, or else nobody."""
    if not folder or not Location.parse(folder).is_local:
        raise UsageError("the scratch folder must be a local path", "name a folder with room for the cluster")
    if name is not None:
        owner = named_owner(name)
        if not owner.uid or os.geteuid() not in (0, owner.uid):
            raise UsageError(f"the server cannot run as {name}", "run as that user or as root, and name no superuser")
        return owner
    if os.geteuid():
        return Owner(os.geteuid(), os.getegid())
    if (status := nearest_existing(Location.parse(folder).text).stat()).st_uid:
        return Owner(status.st_uid, status.st_gid)
    with suppress(KeyError):
        return Owner(*pwd.getpwnam("postgres")[2:4])
    return named_owner("nobody")


@contextmanager
def scratch_in(folder: str, owner: Owner, *, keeps: bool) -> Iterator[Scratch]:
    home = Path(os.path.realpath(Location.parse(folder).text))
    if inside := next((each for each in (home, *home.parents) if os.path.exists(each / "global/pg_control")), None):
        raise UsageError(f"the scratch folder lies in the data directory {inside}", "choose one outside it")
    with ExitStack() as stack:
        if not home.exists():
            home.mkdir(parents=True)
            stack.callback(_remove_if_empty, home)
        _remove_leftovers(home)
        scratch = Scratch(Path(tempfile.mkdtemp(prefix=_PREFIX, dir=home)), owner)
        stack.callback(os.close, lock_directory(bytes(scratch.path)))
        if not keeps:
            (scratch.path / _MARK).touch()
            # A stop signal may break off the first removal, but only one signal is heeded.
            stack.callback(_remove, scratch.path)
            stack.callback(_remove, scratch.path)
        scratch.give_away(scratch.path)
        for path in (scratch.tablespaces, scratch.run):
            path.mkdir(0o700)
            scratch.give_away(path)
        yield scratch


def _remove_leftovers(home: Path) -> None:
    for mark in home.glob(f"{_PREFIX}*/{_MARK}"):
        with suppress(RunError, OSError):
            if not mark.parent.is_symlink():
                os.close(lock_directory(bytes(mark.parent)))
                _remove(mark.parent)


def _remove(path: Path) -> None:
    """The mark goes last, so that a removal which is broken off is completed by the next drill."""
    if not path.exists():
        return
    for inner in path.iterdir():
        if inner.is_dir() and not inner.is_symlink():
            shutil.rmtree(inner)
    shutil.rmtree(path)


def _remove_if_empty(path: Path) -> None:
    with suppress(OSError):
        path.rmdir()
