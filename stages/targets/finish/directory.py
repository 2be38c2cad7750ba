"""The directory target: a data directory that a server can start on."""

import os
import re
import stat
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from bbpipe.pgformats.archives import MAIN, MANIFEST_NAME, WAL
from bbpipe.pgformats.control import CONTROL_PATH, parse_control
from bbpipe.pgformats.folders import MAY_BE_EMPTY, NEVER_EMPTY, RARELY_EMPTY, lost_folder_finding
from bbpipe.pgformats.recovery import STANDBY_SIGNAL, RecoverySettings
from bbpipe.pgformats.settings import AUTO_CONF_PATH, read_configuration
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import DamageError, Problem, RunError, os_failure
from bbpipe.pipeline.files import exists
from bbpipe.pipeline.ledger import ABSOLUTE
from bbpipe.pipeline.messages import Alone
from bbpipe.repository.names import UNFINISHED
from bbpipe.stages.configuration.auto_conf import asked_settings, auto_conf_of_copy, auto_conf_of_standby
from bbpipe.stages.configuration.files import DirectoryFiles
from bbpipe.stages.configuration.hazards import harmful_settings, missing_files, unlinked_tablespaces
from bbpipe.stages.facts import BackupStarted, Tablespace
from bbpipe.stages.records import Roots
from bbpipe.stages.targets.finish.layout import LOST_AND_FOUND, Layout, unfit_directory, warn_of_space
from bbpipe.stages.targets.finish.syncer import Syncer

_MOUNT_POINT = re.compile(rb"base|global|log|pg_[a-z_]+")


@dataclass(kw_only=True)
class DirectoryLayout(Layout):
    """Links are made last, so that nothing can be written through one."""

    wal_path: bytes | None
    mapping: dict[bytes, bytes]
    recovery: RecoverySettings = field(repr=False)
    no_archive: bool
    has_own_configuration: bool = False
    """It is a standby that is being refreshed, and so has inherited nothing from the source."""

    def check(self, context: Context) -> None:
        problems = unfit_directory(self.path, _MOUNT_POINT.fullmatch)
        for path in dict.fromkeys(filter(None, [self.wal_path, *self.mapping.values()])):
            problems += unfit_directory(path)
        if self.wal_path and os.path.lexists(inside := os.path.join(self.path, b"pg_wal")):
            problems.append(
                Problem(
                    f"{os.fsdecode(inside)} exists, so it cannot become a link",
                    "remove it, or leave out wal.dir",
                )
            )
        RunError.raise_for(problems)

    def make_roots(self, context: Context) -> Roots:
        started = context.wait(BackupStarted)
        mode = started.directory_mode
        paths = {MAIN: self.path, WAL: self.wal_place()}
        paths |= {space.oid: self.place(space) for space in started.tablespaces}
        self._check_tablespaces(started.tablespaces, paths, context)
        names = _folders_in(self.path) - {LOST_AND_FOUND}
        for path in paths.values():
            self.make_directory(path, mode)
        needs = {paths[space.oid]: space.estimated_bytes for space in started.tablespaces}
        bulk = os.path.join(self.path, b"base") if b"base" in names else self.path
        hint = "free some space, or move a tablespace with target.tablespaces"
        if not self.is_ours(MAIN):
            warn_of_space({bulk: started.estimated_bytes, **needs}, hint, context)
        return Roots(paths, mode, self.owner, tuple(os.path.join(self.path, name) for name in names))

    def complete(self, roots: Roots, context: Context, syncer: Syncer) -> None:
        self._require_essentials(context)
        try:
            self._make_lost_folders(roots, context)
            self._link(roots, context)
            self._configure(roots, context)
            for path in roots.paths.values():
                self.give_away(os.path.realpath(path))
            # The server refuses to start otherwise.
            if stat.S_IMODE(os.stat(self.path).st_mode) not in (0o700, 0o750):
                os.chmod(self.path, roots.directory_mode)
        except OSError as error:
            raise os_failure("set up", error.filename or self.path, error) from None
        super().complete(roots, context, syncer)

    def renames(self, roots: Roots) -> list[bytes]:
        paths = [os.path.join(self.path, name) for name in (MANIFEST_NAME, CONTROL_PATH)]
        return [path for path in paths if exists(path + UNFINISHED)]

    def is_ours(self, root: int) -> bool:
        """Whether that root holds what an earlier run has written."""
        return False

    def wal_place(self) -> bytes:
        return self.wal_path or os.path.join(self.path, b"pg_wal")

    def place(self, space: Tablespace) -> bytes:
        if not os.path.isabs(space.location):
            return os.path.join(self.path, b"pg_tblspc/%d" % space.oid)
        return self.mapping.get(os.path.normpath(space.location), space.location)

    def _check_tablespaces(self, spaces: list[Tablespace], paths: dict[int, bytes], context: Context) -> None:
        locations = [os.path.normpath(space.location) for space in spaces]
        for old in self.mapping.keys() - locations:
            known = ", ".join(map(os.fsdecode, locations)) or "none"
            context.warn(f"the source has no tablespace at {os.fsdecode(old)}", f"its tablespaces are: {known}")
        problems = []
        places = [os.path.realpath(path) for path in paths.values()]
        for space in spaces:
            found = [] if self.is_ours(space.oid) else unfit_directory(paths[space.oid])
            if places.count(os.path.realpath(paths[space.oid])) > 1:
                found.append(Problem(f"{os.fsdecode(paths[space.oid])} would hold two parts of the cluster"))
            hint = f'send tablespace "{os.fsdecode(space.location)}" elsewhere with target.tablespaces'
            problems += [Problem(problem.message, hint) for problem in found]
        RunError.raise_for(problems)

    def _link(self, roots: Roots, context: Context) -> None:
        links = {b"pg_wal": self.wal_path} if self.wal_path else {}
        for space in context.wait(BackupStarted).tablespaces:
            if os.path.isabs(space.location):
                links[b"pg_tblspc/%d" % space.oid] = roots.paths[space.oid]
        for name, destination in links.items():
            link = os.path.join(self.path, name)
            if os.path.islink(link) and os.path.realpath(link) == os.path.realpath(destination):
                continue
            self.make_directory(os.path.dirname(link), roots.directory_mode)
            self.ledger.make(ABSOLUTE, link, partial(os.symlink, destination, link))
            self.give_away(link)
            self._changed.append(os.path.dirname(link))

    def _require_essentials(self, context: Context) -> None:
        findings = [lost_folder_finding(name) for name in NEVER_EMPTY if not self._files.names_in(name)]
        if not exists(os.path.join(self.path, CONTROL_PATH + UNFINISHED)):
            findings = ["it has no global/pg_control"]
        if findings and not context.wait(Alone).spoiled:
            raise DamageError(f"no server can start on the backup: {findings[0]}", "use another backup")

    def _make_lost_folders(self, roots: Roots, context: Context) -> None:
        """An object store, and many a tool that copies files, drops the folders that are empty."""
        lost = [name for name in MAY_BE_EMPTY if not os.path.lexists(os.path.join(self.path, name))]
        # Where only an included folder is absent, it was a link, and an empty one would hide what is missing.
        if lost and not self.has_own_configuration:
            lost += [each.path for each in read_configuration(self._files, self.path).unread if each.is_folder]
        lost += self._lost_version_folders(roots)
        for name in lost:
            self.make_directory(os.path.join(self.path, name), roots.directory_mode)
        if lost:
            names = ", ".join(map(os.fsdecode, lost))
            context.notice(f"made the empty directories that the backup lacks and a server needs: {names}")
        if RARELY_EMPTY in lost:
            context.warn(
                f"{RARELY_EMPTY.decode()} is rarely empty, so it may have been a link that the backup skipped",
                "if it has files on the source, rows of the copy may be unreadable; use another backup",
            )

    def _lost_version_folders(self, roots: Roots) -> list[bytes]:
        """A tablespace without tables holds one empty folder, and no table can be made in it without that."""
        spaces = [path for root, path in roots.paths.items() if root > MAIN]
        if not spaces:
            return []
        try:
            major = int(self._files.read(b"PG_VERSION") or b"")
            control = parse_control(self._files.read(CONTROL_PATH + UNFINISHED) or b"")
        except ValueError:
            # Only a salvage gets this far with such damage, and it has been reported.
            return []
        folders = (os.path.join(path, b"PG_%d_%d" % (major, control.catalog_version)) for path in spaces)
        return [folder for folder in folders if not os.path.lexists(folder)]

    def _configure(self, roots: Roots, context: Context) -> None:
        mode = roots.directory_mode & 0o666
        configuration = read_configuration(self._files, self.path)
        asked = asked_settings(self.recovery, configuration, context)
        if self.no_archive:
            asked["archive_mode"] = "off"
        present = self._read_auto_conf()
        amend = auto_conf_of_standby if self.has_own_configuration else auto_conf_of_copy
        content = amend(present, configuration, asked, context)
        if content != present:
            self._put(AUTO_CONF_PATH, content, mode)
        if self.recovery.signal_name:
            self._put(self.recovery.signal_name, b"", mode)
        if self.has_own_configuration:
            return
        is_standby = exists(os.path.join(self.path, STANDBY_SIGNAL))
        if is_standby and not self.recovery.signal_name:
            context.notice("the source is a standby, so the copy will start as one, following the same primary")
        for problem in (
            *missing_files(configuration),
            *harmful_settings(configuration, asked, is_standby=is_standby),
            *unlinked_tablespaces(configuration, self.path),
        ):
            context.warn(problem.message, problem.hint)

    @property
    def _files(self) -> DirectoryFiles:
        return DirectoryFiles(self.path)

    def _read_auto_conf(self) -> bytes:
        with suppress(FileNotFoundError), open(os.path.join(self.path, AUTO_CONF_PATH), "rb") as file:
            return file.read()
        return b""

    def _put(self, name: bytes, content: bytes, mode: int) -> None:
        """The file only grows. It is not emptied first, since a crash would then lose a standby's own lines."""
        path = os.path.join(self.path, name)
        if not exists(path):
            os.close(self.ledger.make(ABSOLUTE, path, partial(os.open, path, os.O_CREAT | os.O_EXCL, mode)))
            self.give_away(path)
        with open(path, "r+b") as file:
            file.write(content)
        self._changed.append(path)


def _folders_in(path: bytes) -> set[bytes]:
    with suppress(FileNotFoundError), os.scandir(path) as entries:
        return {entry.name for entry in entries if entry.is_dir()}
    return set()
