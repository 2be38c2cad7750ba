"""Adds to a copied data directory what a server needs to start on it, and gives it a configuration of its own."""

import os
import shutil
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import partial

from bbpipe.contracts.directives import Roots
from bbpipe.pgconf.amendment import Amendment, Purpose
from bbpipe.pgconf.archiving import SourceArchive
from bbpipe.pgconf.draft import Draft
from bbpipe.pgconf.files import DirectoryFiles
from bbpipe.pgconf.hazards import lacking_upstream, missing_files, unlinked_tablespaces
from bbpipe.pgformats.archives import MAIN
from bbpipe.pgformats.control import CONTROL_PATH, parse_control
from bbpipe.pgformats.folders import MAY_BE_EMPTY, NEVER_EMPTY, RARELY_EMPTY, lost_folder_finding
from bbpipe.pgformats.label import LABEL_PATH, parse_label
from bbpipe.pgformats.manifest import with_content
from bbpipe.pgformats.recovery import PASSFILE_PATH, RECOVERY_SIGNAL, SIGNAL_FILES, RecoverySettings, passfile_text
from bbpipe.pgformats.settings import is_outside, read_configuration, read_inherited
from bbpipe.pgformats.wal.events import Checkpoint
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import DamageError
from bbpipe.pipeline.files import exists, sync_path
from bbpipe.pipeline.ledger import ABSOLUTE
from bbpipe.pipeline.messages import Alone
from bbpipe.repository.findings import Code, Finding
from bbpipe.repository.names import UNFINISHED
from bbpipe.stages.targets.finish.prepared import FOLDER, first_checkpoint, state_files
from bbpipe.stages.targets.finish.site import Site
from bbpipe.stages.verdicts.late_findings import weigh_late

_LOST_MEMBERS = Finding(
    Code.MISSING_FILES,
    f"the backup lacks {RARELY_EMPTY.decode()}, which is rarely empty, and so may have been a link that it skipped",
    "if it has files on the source, rows of the copy may be unreadable; use another backup",
    if_accepted="have the copy with that folder empty",
)


@dataclass(kw_only=True)
class Startable:
    site: Site
    recovery: RecoverySettings = field(repr=False)
    purpose: Purpose
    has_own_configuration: bool
    """True for a standby that is being refreshed, which has inherited no settings from the source."""
    drops_own_targets: bool
    """True if such a standby is to lose its recovery targets."""
    follows_source: bool
    """True if the job gives the standby a primary_conninfo for its source."""
    source_archive: SourceArchive | None = field(default=None, repr=False)
    accepted: Collection[str] = ()
    archived_checkpoint: Checkpoint | None = None
    """The one from which recovery starts, as the archive shows it."""

    def warn_of_lone_standby(self, context: Context) -> None:
        """Call this before the directory is changed."""
        if self.has_own_configuration and not self.follows_source:
            configuration = read_configuration(self._files, self.site.path)
            if problem := lacking_upstream(configuration, self.recovery.settings):
                context.warn(problem.message, problem.hint)

    def require_essentials(self, context: Context) -> None:
        findings = [lost_folder_finding(name) for name in NEVER_EMPTY if not self._files.names_in(name)]
        if not exists(os.path.join(self.site.path, CONTROL_PATH + UNFINISHED)):
            findings = ["it has no global/pg_control"]
        if findings and not self._is_salvage(context):
            raise DamageError(f"no server can start on the backup: {findings[0]}", "use another backup")

    def make_lost_folders(self, roots: Roots, context: Context) -> None:
        """An object store, and many a tool that copies files, drops the folders that are empty."""
        lost = [name for name in MAY_BE_EMPTY if not os.path.lexists(os.path.join(self.site.path, name))]
        # Where only an included folder is absent, it was a link, and an empty one would hide what is missing.
        if lost and not self.has_own_configuration:
            lost += [each.path for each in read_inherited(self._files, self.site.path).unread if each.is_folder]
        lost += self._lost_version_folders(roots)
        if RARELY_EMPTY in lost and not self._is_salvage(context):
            weigh_late(_LOST_MEMBERS, self.accepted, context)
        for name in lost:
            self.site.make_directory(os.path.join(self.site.path, name), roots.directory_mode)
        if lost:
            names = ", ".join(map(os.fsdecode, lost))
            context.notice(f"made the empty directories that the backup lacks and a server needs: {names}")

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

    def drop_late_prepared(self, context: Context) -> None:
        if self.purpose is Purpose.BACKUP or self._is_salvage(context) or not (xids := state_files(self.site.path)):
            return
        label = parse_label(self._files.read(LABEL_PATH) or b"")
        control = parse_control(self._files.read(CONTROL_PATH + UNFINISHED) or b"")
        checkpoint = self.archived_checkpoint
        if not (checkpoint and checkpoint.lsn == label.checkpoint_lsn):
            checkpoint = first_checkpoint(self.site.path, label, control)
        if not checkpoint:
            context.notice("restart the server once after its recovery, or it may overlook a prepared transaction")
        elif late := {path for path, xid in xids.items() if xid >= checkpoint.next_xid}:
            for path in late:
                os.unlink(os.path.join(self.site.path, path))
            self.site.changed.append(os.path.join(self.site.path, FOLDER))
            self.site.rewrite_manifest(lambda file: None if file.path in late else file)

    def configure(self, roots: Roots, context: Context) -> None:
        draft = Draft(self._files, self.site.path, self._may_edit, is_inherited=not self.has_own_configuration)
        amendment = Amendment(draft, self.purpose, self.recovery, self.source_archive, context)
        if self.has_own_configuration:
            control = parse_control(self._files.read(CONTROL_PATH + UNFINISHED) or b"")
            password = amendment.refresh_standby(control, drops_targets=self.drops_own_targets)
        else:
            password = amendment.make_copy()
        for path, content in draft.edits.items():
            self._put(path, content, roots.directory_mode & 0o666)
        if password is not None:
            self._put_passfile(password)
        if self.purpose is not Purpose.BACKUP and all(draft.read(name) is not None for name in SIGNAL_FILES):
            # A promotion may remove only standby.signal, and the next start would then recover again.
            os.unlink(os.path.join(self.site.path, RECOVERY_SIGNAL))
        if self.has_own_configuration:
            return
        if edited := draft.listed_edits():
            self.site.rewrite_manifest(
                lambda file: with_content(file, edited[file.path]) if file.path in edited else file
            )
        configuration = draft.configuration
        for problem in (*missing_files(configuration), *unlinked_tablespaces(configuration, self.site.path)):
            context.warn(problem.message, problem.hint)

    @staticmethod
    def _is_salvage(context: Context) -> bool:
        return context.wait(Alone).spoiled

    @property
    def _files(self) -> DirectoryFiles:
        return DirectoryFiles(self.site.path)

    def _may_edit(self, path: bytes) -> bool:
        """A folder that is a link may be shared with another cluster."""
        folder = os.path.join(os.path.realpath(self.site.path), os.path.dirname(path))
        return not is_outside(path) and os.path.realpath(folder) == os.path.normpath(folder)

    def _put(self, name: bytes, content: bytes, mode: int) -> None:
        """The file only grows. It is not emptied first, since a crash would then lose a standby's own lines."""
        path = os.path.join(self.site.path, name)
        if not exists(path):
            self._create(path, mode)
        elif os.path.islink(path) or os.stat(path).st_nlink > 1:
            self._detach(path)
        with open(path, "r+b") as file:
            file.write(content)
        self.site.changed.append(path)

    def _put_passfile(self, password: str) -> None:
        """libpq ignores a password file that anyone but its owner may read."""
        path = os.path.join(self.site.path, PASSFILE_PATH)
        if os.path.lexists(path):
            os.unlink(path)
        self._create(path, 0o600)
        with open(path, "r+b") as file:
            file.write(passfile_text(password))
        self.site.changed.append(path)

    def _create(self, path: bytes, mode: int) -> None:
        os.close(self.site.ledger.make(ABSOLUTE, path, partial(os.open, path, os.O_CREAT | os.O_EXCL, mode)))
        self.site.give_away(path)

    def _detach(self, path: bytes) -> None:
        """A link, or a file with a second name, may also be another cluster's. This one gets a copy."""
        shutil.copy(path, own := path + UNFINISHED)
        self.site.give_away(own)
        sync_path(own)
        os.rename(own, path)
        self.site.changed.append(os.path.dirname(path))
