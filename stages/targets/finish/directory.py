"""The directory target: a data directory that a server can start on."""

import os
import re
import stat
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from bbpipe.contracts.directives import Roots
from bbpipe.contracts.facts import BackupStarted, Tablespace
from bbpipe.pgformats.archives import MAIN, MANIFEST_NAME, WAL
from bbpipe.pgformats.control import CONTROL_PATH
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import Problem, RunError, failing_to, spell
from bbpipe.pipeline.files import exists
from bbpipe.pipeline.ledger import ABSOLUTE
from bbpipe.pipeline.messages import Facts, Notice
from bbpipe.repository.names import UNFINISHED
from bbpipe.stages.targets.finish.fitness import LOST_AND_FOUND, unfit_directory, warn_of_space
from bbpipe.stages.targets.finish.layout import Layout
from bbpipe.stages.targets.finish.site import Site
from bbpipe.stages.targets.finish.startable import Startable
from bbpipe.stages.targets.finish.syncer import Syncer
from bbpipe.workdir.carried_wal import CarriedWal
from bbpipe.workdir.tree import RootPaths

_MOUNT_POINT = re.compile(rb"base|global|log|pg_[a-z_]+")


@dataclass(kw_only=True)
class DirectoryLayout(Layout):
    """Links are made last, so that nothing can be written through one."""

    site: Site
    startable: Startable
    wal_path: bytes | None
    mapping: dict[bytes, bytes]
    """The new location of a tablespace, by its location on the source."""
    tablespace_dir: bytes | None
    """The folder for the tablespaces that `mapping` does not have. Without it, they keep their locations."""
    foreseen_tablespaces: list[Tablespace] | None
    foreseen_bytes: int | None
    """For a dry run, the size of the rest of the cluster, if that is known."""
    earlier_roots: RootPaths
    """The roots that hold an earlier run's or a standby's files. They stay where they are, and need not be empty."""
    carried_wal: CarriedWal | None

    def check(self, context: Context) -> None:
        spared = self.carried_wal.folder if self.carried_wal else None
        problems = unfit_directory(self.site.path, _MOUNT_POINT.fullmatch, spared)
        for path in dict.fromkeys(filter(None, [self.wal_path, *self.mapping.values()])):
            problems += unfit_directory(path, spared=spared)
        inside = os.path.join(self.site.path, b"pg_wal")
        if self.wal_path and os.path.lexists(inside) and not (spared and _is_same(inside, spared)):
            problems.append(
                Problem(
                    f"{os.fsdecode(inside)} exists, so it cannot become a link",
                    f"remove it, or leave out {spell('wal.dir')}",
                )
            )
        RunError.raise_for(problems)

    def foresee(self, context: Context) -> None:
        self.startable.warn_of_lone_standby(context)
        if (spaces := self.foreseen_tablespaces) is not None:
            self._check_tablespaces(spaces, paths := self._root_paths(spaces), context)
            if self.foreseen_bytes:
                self._warn_of_space(self.foreseen_bytes, spaces, paths, context)

    def make_roots(self, context: Context) -> Roots:
        roots = self.choose_roots(context)
        self.make_directories(roots)
        return roots

    def choose_roots(self, context: Context) -> Roots:
        """Wait for the backup to start, and check where its parts are to go. This changes nothing."""
        started = context.wait(BackupStarted)
        paths = self._root_paths(started.tablespaces)
        self._check_tablespaces(started.tablespaces, paths, context)
        self._warn_of_space(started.estimated_bytes, started.tablespaces, paths, context)
        present = tuple(os.path.join(self.site.path, name) for name in _folders_in(self.site.path) - {LOST_AND_FOUND})
        return Roots(paths, started.directory_mode, self.site.owner, present)

    def make_directories(self, roots: Roots) -> None:
        for path in roots.paths.values():
            self.site.make_directory(path, roots.directory_mode)
        if self.carried_wal:
            self.carried_wal.make_way(partial(self.site.make_directory, mode=roots.directory_mode))

    def complete(self, roots: Roots, context: Context, syncer: Syncer) -> None:
        self.startable.require_essentials(context)
        with failing_to("set up", self.site.path):
            self.startable.make_lost_folders(roots, context)
            self._link(roots, context)
            if self.carried_wal:
                self.carried_wal.copy_back(self.site.give_away, roots.directory_mode & 0o666)
            self.startable.drop_late_prepared(context)
            self.startable.configure(roots, context)
            for path in roots.paths.values():
                self.site.give_away(os.path.realpath(path))
            # The server refuses to start otherwise.
            if stat.S_IMODE(os.stat(self.site.path).st_mode) not in (0o700, 0o750):
                os.chmod(self.site.path, roots.directory_mode)
        self.site.sync_changes(roots, syncer)

    def commit(self, context: Context, syncer: Syncer) -> None:
        self.site.add_record({}, context, syncer)
        self.site.publish(self._unfinished(), syncer)

    def leave_unfinished(self, context: Context) -> None:
        self.site.explain_unpublished(self._unfinished(), context)

    def undo(self, facts: Facts, tell: Callable[[Notice], None]) -> None:
        self.site.undo(facts, tell)

    def _unfinished(self) -> list[bytes]:
        """The final names that the commit gives. pg_control comes last, since no server starts without it."""
        paths = [os.path.join(self.site.path, name) for name in (MANIFEST_NAME, CONTROL_PATH)]
        return [path for path in paths if exists(path + UNFINISHED)]

    def _root_paths(self, spaces: list[Tablespace]) -> dict[int, bytes]:
        inside = os.path.join(self.site.path, b"pg_wal")
        linked = os.path.realpath(inside) if self.carried_wal and os.path.islink(inside) else None
        wal_path = self.earlier_roots.get(WAL) or self.wal_path or linked or inside
        return {MAIN: self.site.path, WAL: wal_path} | {space.oid: self._place(space) for space in spaces}

    def _warn_of_space(
        self, main_bytes: int | None, spaces: list[Tablespace], paths: dict[int, bytes], context: Context
    ) -> None:
        if MAIN not in self.earlier_roots:
            base = os.path.join(self.site.path, b"base")
            needs = {base if os.path.isdir(base) else self.site.path: main_bytes}
            needs |= {paths[space.oid]: space.estimated_bytes for space in spaces}
            warn_of_space(needs, f"free some space, or move a tablespace with {spell('target.tablespaces')}", context)

    def _place(self, space: Tablespace) -> bytes:
        if space.oid in self.earlier_roots:
            return self.earlier_roots[space.oid]
        if not os.path.isabs(space.location):
            return os.path.join(self.site.path, b"pg_tblspc/%d" % space.oid)
        unmapped = os.path.join(self.tablespace_dir, b"%d" % space.oid) if self.tablespace_dir else space.location
        return self.mapping.get(os.path.normpath(space.location), unmapped)

    def _check_tablespaces(self, spaces: list[Tablespace], paths: dict[int, bytes], context: Context) -> None:
        locations = [os.path.normpath(space.location) for space in spaces]
        for old in self.mapping.keys() - locations:
            known = ", ".join(map(os.fsdecode, locations)) or "none"
            context.warn(f"the source has no tablespace at {os.fsdecode(old)}", f"its tablespaces are: {known}")
        problems = []
        places = [os.path.realpath(path) for path in paths.values()]
        # A tablespace may take the place of one that the source does not have, whose files are about to go.
        freed = [os.path.realpath(path) for root, path in self.earlier_roots.items() if root not in paths]
        for space in spaces:
            is_own = space.oid in self.earlier_roots or os.path.realpath(paths[space.oid]) in freed
            found = [] if is_own else unfit_directory(paths[space.oid])
            if (asked := self.mapping.get(os.path.normpath(space.location))) and not _is_same(asked, paths[space.oid]):
                context.warn(
                    f"tablespace {space.oid} stays in {os.fsdecode(paths[space.oid])}, where the directory has it",
                    f"to have it in {os.fsdecode(asked)}, move it and change its link while the server is stopped",
                )
            if places.count(os.path.realpath(paths[space.oid])) > 1:
                found.append(Problem(f"{os.fsdecode(paths[space.oid])} would hold two parts of the cluster"))
            hint = (
                f'send tablespace "{os.fsdecode(space.location)}" elsewhere with {spell("target.tablespaces")}, '
                "or make its folder for this user if there is none"
            )
            problems += [Problem(problem.message, hint) for problem in found]
        RunError.raise_for(problems)

    def _link(self, roots: Roots, context: Context) -> None:
        links = {b"pg_wal": roots.paths[WAL]}
        for space in context.wait(BackupStarted).tablespaces:
            if os.path.isabs(space.location):
                links[b"pg_tblspc/%d" % space.oid] = roots.paths[space.oid]
        for name, destination in links.items():
            link = os.path.join(self.site.path, name)
            if os.path.lexists(link) and _is_same(link, destination):
                continue
            self.site.make_directory(os.path.dirname(link), roots.directory_mode)
            self.site.ledger.make(ABSOLUTE, link, partial(os.symlink, destination, link))
            self.site.give_away(link)
            self.site.changed.append(os.path.dirname(link))


def _is_same(one: bytes, other: bytes) -> bool:
    return os.path.realpath(one) == os.path.realpath(other)


def _folders_in(path: bytes) -> set[bytes]:
    with suppress(FileNotFoundError), os.scandir(path) as entries:
        return {entry.name for entry in entries if entry.is_dir()}
    return set()
