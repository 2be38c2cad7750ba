"""The filters for a single archive. They learn as it passes what, for other backups, the planner reads beforehand."""

import os

from bbpipe.contracts.facts import BackupEnded, BackupStarted, Phase, Step
from bbpipe.contracts.news import CutShort, ManifestEnded, NeededWal, News
from bbpipe.contracts.sink import FileSink, Filter, Select
from bbpipe.pgformats.archives import EDITABLE, MANIFEST, MANIFEST_NAME, UNKNOWN_SIZE, Entry, is_listed
from bbpipe.pgformats.errors import FormatError, shown
from bbpipe.pgformats.folders import NEVER_EMPTY, lost_folder_finding
from bbpipe.pgformats.label import LABEL_PATH, MAX_LABEL_BYTES, TABLESPACE_MAP_PATH, parse_label
from bbpipe.pgformats.lsn import WalRange
from bbpipe.pgformats.manifest import ManifestSummary
from bbpipe.pgformats.tar import Kind
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import DamageError, UsageError
from bbpipe.repository.backup import OTHER_COPY_HINT
from bbpipe.repository.findings import Code, Finding
from bbpipe.repository.record import MAX_ENDING_BYTES, describe_damaged_pages, find_record
from bbpipe.stages.deferred.spool import give_spooled, new_spool
from bbpipe.stages.filters.essentials import WatchEssentials, check_recovery
from bbpipe.stages.filters.route import linked_tablespace, stray_link_finding
from bbpipe.stages.sources.stored.single_archive import SingleArchive
from bbpipe.stages.verdicts.late_findings import weigh_late


class ReadFront(Filter):
    """Announces the backup at its first member, reads its label, and holds its manifest back until the end."""

    def __init__(self, onward: FileSink, context: Context, *, archive: SingleArchive) -> None:
        super().__init__(onward, context)
        self._archive = archive
        self._has_started = self._has_label = self._is_cut_short = False
        self._entry: Entry | None = None
        self._label = bytearray()
        self._manifest: Entry | None = None
        self._spool = new_spool()

    def add(self, entry: Entry) -> None:
        self._announce(entry)
        self.onward.add(entry)

    def open(self, entry: Entry) -> None:
        self._announce(entry)
        self._entry, self._is_cut_short = entry, False
        if entry.path != MANIFEST_NAME:
            self.onward.open(entry)

    def write(self, pieces: list[memoryview]) -> None:
        assert self._entry
        if self._entry.path != MANIFEST_NAME:
            if self._entry.path == LABEL_PATH and len(self._label) <= MAX_LABEL_BYTES:
                self._label += b"".join(pieces)
            self.onward.write(pieces)
        elif not self._is_cut_short:
            self._spool.writelines(pieces)

    def close(self) -> None:
        assert self._entry
        if self._entry.path != MANIFEST_NAME:
            self.onward.close()
        if self._is_cut_short:
            return
        if self._entry.path == MANIFEST_NAME:
            self._manifest = self._entry
        elif self._entry.path == LABEL_PATH:
            self._read_label()

    def tell(self, news: News) -> None:
        if isinstance(news, CutShort):
            self._is_cut_short = True
        self.onward.tell(news)

    def finish(self) -> None:
        try:
            self._give_manifest()
        except FormatError as error:
            raise DamageError(f"{self._archive.location}: {error}", OTHER_COPY_HINT) from None
        self.onward.finish()

    def _announce(self, first: Entry) -> None:
        if not self._has_started:
            self._has_started = True
            self.context.post(BackupStarted(0, 0, [], None, 0o750 if first.mode & 0o070 else 0o700))
            self.context.post(Phase(Step.COPYING))

    def _read_label(self) -> None:
        label = parse_label(bytes(self._label))
        self._has_label = True
        # Without a manifest, only the start of the WAL is known.
        self.onward.tell(NeededWal([WalRange(label.start.timeline, label.start.lsn, label.start.lsn + 1)]))
        # A verify must refuse it too, since it is to fail wherever a restore would.
        if label.parent_start and not self._archive.is_copied:
            raise UsageError(
                "the archive is an incremental backup, which cannot be restored or verified alone",
                "unpack it into a folder beside its ancestors, and name that",
            )

    def _give_manifest(self) -> None:
        if not self._has_label:
            raise FormatError("it has no backup_label, so it is not a base backup")
        if self._manifest:
            self._tell_of_damaged_pages()
            entry = Entry(MANIFEST, Kind.FILE, MANIFEST_NAME, UNKNOWN_SIZE, self._manifest.mode)
            give_spooled(self.onward, entry, self._spool)
        elif self._archive.needs_manifest:
            self._archive.found("it has no manifest, so it cannot be verified")
        elif not self._archive.damage.problems:
            text = f"{self._archive.location} has no manifest, so its files cannot be verified"
            hint = "if a backup_manifest lies beside it, name their folder instead"
            finding = Finding(Code.NO_MANIFEST, text, hint, if_accepted="restore its files unchecked")
            weigh_late(finding, self._archive.accepted, self.context)

    def _tell_of_damaged_pages(self) -> None:
        """A verify counts the mark as damage, and a restore as a finding."""
        self._spool.seek(max(0, self._spool.seek(0, os.SEEK_END) - MAX_ENDING_BYTES))
        record = find_record(self._spool.read())
        if record and record.damaged_pages is not None:
            finding = describe_damaged_pages(record.damaged_pages)
            if self._archive.needs_manifest:
                self._archive.found(finding)
            else:
                text = f"{self._archive.location} is damaged: {finding}"
                hint, outcome = "a query that reads those pages will fail", "restore it with those pages"
                weigh_late(
                    Finding(Code.DAMAGED_PAGES, text, hint, if_accepted=outcome), self._archive.accepted, self.context
                )


class Restorable(Select):
    """Reports and drops the members that could not be restored, or that would lead a server to its source's files."""

    def __init__(self, onward: FileSink, context: Context, *, archive: SingleArchive) -> None:
        super().__init__(onward, context, wanted=self._is_restorable)
        self._archive = archive
        self._unlisted: set[bytes] = set()

    def _is_restorable(self, entry: Entry) -> bool:
        path = entry.path
        if entry.kind is Kind.DIRECTORY or (entry.kind is Kind.LINK and path == b"pg_wal"):
            return True
        if entry.kind is Kind.LINK:
            if linked_tablespace(entry) is None:
                self._archive.found(stray_link_finding(entry))
            else:
                self._archive.lacks_tablespaces(f"it has the link {shown(path)}")
            return False
        # A server would make links from the map, to the tablespaces that its source is running on.
        if path == TABLESPACE_MAP_PATH and entry.size:
            self._archive.lacks_tablespaces("its tablespace_map names them")
            return False
        # VerifyAtEnd finds the other files that come twice.
        if path in EDITABLE or not is_listed(path):
            if path in self._unlisted:
                self._archive.found(f"{shown(path)} is there twice")
                return False
            self._unlisted.add(path)
        return True


class RequireEssentials(WatchEssentials):
    """Comes after `VerifyAtEnd`. At the end, it reports whatever would keep a server from starting on the backup."""

    def __init__(self, onward: FileSink, context: Context, *, archive: SingleArchive) -> None:
        super().__init__(onward, context, verifies_wal=archive.needs_wal and archive.verifies_wal)
        self._archive = archive
        self._summary: ManifestSummary | None = None
        self._unseen_folders = list(NEVER_EMPTY)

    def open(self, entry: Entry) -> None:
        if entry.path.startswith(NEVER_EMPTY) and (folder := os.path.dirname(entry.path)) in self._unseen_folders:
            self._unseen_folders.remove(folder)
        super().open(entry)

    def tell(self, news: News) -> None:
        if isinstance(news, ManifestEnded):
            self._summary = news.summary
        self.onward.tell(news)

    def finish(self) -> None:
        archive, summary, context = self._archive, self._summary, self.context
        system_id, ranges = (summary.system_id, summary.wal_ranges) if summary else (None, self.wal.ranges)
        needed, scans = ranges if archive.needs_wal else (), self.wal.scans
        check_recovery(
            self.control, system_id, needed, scans, found=archive.found, accepted=archive.accepted, context=context
        )
        for folder in self._unseen_folders:
            archive.found(lost_folder_finding(folder))
        context.post(BackupEnded(summary.end.lsn, summary.end.timeline) if summary else BackupEnded(0, 0))
        context.post(Phase(Step.FINISHING))
        self.onward.finish()
