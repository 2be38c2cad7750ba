"""What is known of one backup in a place: from its record, or else from its label and its manifest."""

import os
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from msgspec.structs import replace

from bbpipe.pgformats.archives import EDITABLE, WAL
from bbpipe.pgformats.control import ControlFile
from bbpipe.pgformats.errors import FormatError, shown
from bbpipe.pgformats.lsn import WalPoint
from bbpipe.pgformats.manifest import ManifestSummary
from bbpipe.pgformats.tar import Kind
from bbpipe.pgformats.wal import segments_of
from bbpipe.pipeline.errors import BbpipeError, IdentityError, os_problem
from bbpipe.repository.backup import Backup, DamagedBackupError
from bbpipe.repository.completeness import altered_parts, missing_data
from bbpipe.repository.listing import Listing, read_summary
from bbpipe.repository.record import BackupRecord, LastCheckpoint, ParentLink
from bbpipe.repository.stores.base import AbsentError

UNCHECKED = "it has no record that its blocks and its parent were checked; pg_basebackup and earlier bbpipes keep none"


@dataclass(eq=False, kw_only=True)
class KnownBackup:
    """One backup in a catalog. A field is None if the backup is too damaged, or too unfinished, to provide it."""

    stored: Backup
    is_finished: bool = False
    record: BackupRecord | None = None
    id: str | None = None
    system_id: int | None = None
    label: str | None = None
    start: WalPoint | None = None
    end_lsn: int | None = None
    parent: ParentLink | None = None
    """The backup that this one builds on. A full backup has None."""
    started_seconds: float
    order_seconds: float
    trouble: str | None = None
    """What is seen to be wrong with the backup, without reading its data."""
    disproved_by: "KnownBackup | None" = None
    """The backup whose audit has shown that this one lacks a change. The catalog sets it."""

    @classmethod
    def of(cls, stored: Backup) -> "KnownBackup":
        """Learn about a backup without raising: whatever keeps a finished one from being read becomes its `trouble`."""
        backup = cls(stored=stored, started_seconds=stored.written_seconds, order_seconds=stored.written_seconds)
        troubles = [f"{name} is archived" for name, item in stored.items.items() if item.is_archived]
        for learn in (backup._learn_from_manifest, backup._learn_from_label):
            try:
                troubles += learn()
            except AbsentError:
                troubles.append("it is being removed")
            except IdentityError:
                troubles.append("it lacks its readable backup_manifest, and no identity opens the rest")
            except BbpipeError as error:
                troubles.append(error.finding if isinstance(error, DamagedBackupError) else error.message)
            except OSError as error:
                troubles.append(os_problem("read", error.filename or stored.store.location, error).message)
        if backup.is_finished:
            backup.trouble = "a server has been started on it" if stored.has_run else next(iter(troubles), None)
        return backup

    @property
    def location(self) -> str:
        return self.stored.store.location

    @property
    def reached_lsn(self) -> int:
        """The backup's end LSN, or its start LSN if it has no manifest to give the end."""
        return self.end_lsn or (self.start.lsn if self.start else 0)

    @property
    def end(self) -> WalPoint | None:
        """Without a record, a backup is taken to end on the timeline on which it started."""
        if self.record:
            return self.record.end
        return WalPoint(self.start.timeline, self.end_lsn) if self.start and self.end_lsn else None

    @property
    def ended_seconds(self) -> float:
        """When the backup had ended, by the server's clock or, without a record, by the store's."""
        recorded = self.record.ended_seconds if self.record else None
        return recorded or self.stored.last_written_seconds

    @property
    def earliest_end_seconds(self) -> float:
        """When the backup ended, by whichever clock makes it oldest, so that no wrong one makes it look fresh."""
        stored_seconds = self.stored.last_written_seconds
        if not (record := self.record) or record.ended_seconds is None:
            # Copying a backup renews its files' times, so only its start is sure.
            return min(self.started_seconds, stored_seconds)
        by_client_seconds = record.client_seconds + record.ended_seconds - record.started_seconds
        return min(record.ended_seconds, by_client_seconds, stored_seconds)

    @property
    def major(self) -> int | None:
        """PostgreSQL's major version. Without a record, finding it takes reading the backup's pg_control."""
        if self.record:
            return self.record.major
        with suppress(BbpipeError, OSError):
            if self.is_finished and not self.trouble and (control := self.stored.control):
                return control.major
        return None

    @property
    def stored_bytes(self) -> int:
        with suppress(OSError, BbpipeError):
            if self.stored.is_plain:
                return sum(entry.size for entry in self.stored.walk())
        return sum(item.size for item in self.stored.items.values())

    @property
    def is_restored(self) -> bool:
        return bool(self.record and self.record.is_restored)

    @property
    def saw_neighbours(self) -> bool:
        """Whether the backup recorded, when it was taken, that it comes after those beside it."""
        return bool(self.record and self.record.follows_seconds is not None)

    @property
    def recipients(self) -> tuple[str, ...]:
        """The first letters of each, if the backup is encrypted."""
        return self.record.encrypted.recipients if self.record and self.record.encrypted else ()

    @property
    def doubt(self) -> str | None:
        """The reason why the backup may lack rows even though nothing in it is damaged, or None."""
        if self.disproved_by:
            return f"the audit of {self.disproved_by.location} has found a change that the WAL summaries missed"
        if self.record:
            return self.record.doubt
        return UNCHECKED if self.parent else None

    @property
    def moment(self) -> Hashable:
        """What a backup has in common with its copies, and with any merge of its chain."""
        if self.record:
            return self.system_id, self.start, self.end_lsn, self.started_seconds
        return self.id or self.location

    @property
    def trusts_parent(self) -> bool:
        """Whether the backup lacks whatever rows its parent does. One that has compared every page does not."""
        return self.parent is not None and not self.parent.is_compared

    @property
    def damaged_pages(self) -> dict[str, list[int]] | None:
        """The blocks of each file that were damaged in the source, or None if the backup is not marked so."""
        return self.record.damaged_pages if self.record else None

    @property
    def is_suspect(self) -> bool:
        return bool(self.doubt) or self.damaged_pages is not None

    @property
    def last_checkpoint(self) -> LastCheckpoint | None:
        if self.record and self.record.last_checkpoint:
            return self.record.last_checkpoint
        return LastCheckpoint.of(control) if (control := self.stored.control) else None

    @property
    def is_of_standby(self) -> bool:
        return self.last_checkpoint is not None and self.last_checkpoint.is_in_recovery

    @cached_property
    def has_wal(self) -> bool:
        """Whether the backup is seen to hold the WAL that a server needs to start on it."""
        backup = self.stored
        if not backup.is_plain:
            return self.record.has_wal if self.record else WAL in backup.archives
        with suppress(BbpipeError, FormatError, OSError):
            if backup.manifest and backup.control:
                needed = segments_of(read_summary(backup.manifest).wal_ranges, backup.control.wal_segment_bytes)
                return set(needed) <= set(os.listdir(os.path.join(self.location, "pg_wal")))
        return False

    @cached_property
    def damage(self) -> str | None:
        """The backup's `trouble`, or else a missing or resized file of a plain backup, found by walking its tree."""
        if self.trouble or not (self.is_finished and self.stored.is_plain and self.stored.manifest):
            return self.trouble
        try:
            if finding := _missing_or_resized(self.stored, Listing(self.stored.manifest)):
                return finding
        except (BbpipeError, FormatError, OSError) as error:
            return str(error)
        return "some of its WAL is missing" if self.record and self.record.has_wal and not self.has_wal else None

    def _learn_from_manifest(self) -> list[str]:
        backup = self.stored
        self.is_finished = backup.is_finished
        if self.is_finished and backup.is_encrypted and not backup.manifest:
            # Only the readable manifest is lost. The encrypted one has the record too.
            backup = backup.decrypted
        self.record = record = backup.record
        self.started_seconds, self.order_seconds = backup.started_seconds, backup.order_seconds
        if record:
            self.id, self.system_id, self.label = record.id, record.system_id, record.label
            self.start, self.end_lsn, self.parent = record.start, record.end.lsn, record.parent
        else:
            self.id, self.system_id, self.end_lsn = backup.checksum, backup.glimpse.system_id, backup.glimpse.end_lsn
        return []

    def _learn_from_label(self) -> list[str]:
        backup = self.stored
        if not self.record:
            label = backup.label
            self.label, self.start = label.text, label.start
            self.parent = ParentLink(None, label.parent_start) if label.parent_start else None
            if not backup.glimpse.started_seconds:
                # The files' times only say when they were last copied, so the label's time may be nearer the truth.
                self.started_seconds = min(self.order_seconds, label.latest_start_seconds)
                # The label has whole seconds. An unfinished backup counts as late as it can be, so that none hides it.
                rounding_seconds = 0 if self.is_finished else 1
                self.order_seconds = min(self.order_seconds, label.latest_start_seconds + rounding_seconds)
            # A manifest from before PostgreSQL 17 does not name its cluster.
            with suppress(BbpipeError):
                self.system_id = self.system_id or backup.find_system_id()
        return [*missing_data(backup), *altered_parts(backup)]


def first_in_doubt(chain: Sequence[KnownBackup]) -> KnownBackup | None:
    """The backup for whose sake the last of the chain may lack rows, if there is one."""
    start = max((number for number, backup in enumerate(chain) if not backup.trusts_parent), default=0)
    return next((backup for backup in chain[start:] if backup.doubt), None)


def record_of_copy(
    chain: Sequence[KnownBackup], summary: ManifestSummary, control: ControlFile, *, has_wal: bool, is_restored: bool
) -> BackupRecord:
    """Make the record for a copy or a restore of the last backup in `chain`.

    The copy keeps that backup's identity, so that the backups which build on it still find their parent.
    """
    newest = chain[-1]
    record = newest.record or BackupRecord(
        id=newest.id or os.urandom(16).hex(),
        system_id=control.system_id,
        major=control.major,
        has_page_checksums=bool(control.checksum_version),
        label=newest.label or "",
        start=summary.start,
        end=summary.end,
        started_seconds=newest.started_seconds,
        ended_seconds=None,
        client_seconds=newest.order_seconds,
        parent=newest.parent,
    )
    doubt = doubtful.doubt if (doubtful := first_in_doubt(chain)) else None
    parent = None if is_restored else record.parent
    return replace(
        record,
        doubt=doubt,
        parent=parent,
        has_wal=has_wal,
        is_restored=is_restored,
        last_checkpoint=LastCheckpoint.of(control),
        encrypted=None,
    )


def _missing_or_resized(backup: Backup, listing: Listing) -> str | None:
    """Describe a file of a plain backup that is not as its manifest says, judging by names and sizes alone."""
    for entry in backup.walk():
        if entry.kind is Kind.FILE and (listed := listing.get(entry.manifest_path)):
            listing.see(listed.path)
            if entry.size != listed.size and listed.path not in EDITABLE:
                return f"{shown(listed.path)} has the wrong size"
    return next((f"{shown(path)} is missing" for path in listing.unseen() if path not in EDITABLE), None)
