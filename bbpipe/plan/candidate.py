"""A backup that an incremental one might build on, and what rules it out however the changes are found."""

from collections.abc import Sequence
from dataclasses import dataclass

from bbpipe.pgformats.control import CONTROL_BYTES, CONTROL_PATH, parse_control
from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.manifest import ManifestDecoder, ManifestSummary
from bbpipe.pipeline.errors import DamageError, RunError
from bbpipe.repository.backup import Backup
from bbpipe.repository.completeness import missing_data
from bbpipe.repository.known_backup import KnownBackup
from bbpipe.repository.names import STORED_MANIFEST_NAME
from bbpipe.repository.record import MAX_ENDING_BYTES, BackupRecord, FullReading, find_record, manifest_checksum
from bbpipe.repository.stored_file import StoredFile, stored_file
from bbpipe.repository.stores.base import Store
from bbpipe.server.beside import require_usual_sizes
from bbpipe.server.lineage.proof import Server

FULL_HINT = "build on another backup, or take a full one"


@dataclass
class Candidate:
    manifest: StoredFile
    summary: ManifestSummary
    record: BackupRecord | None
    id: str | None
    backup: Backup | None
    """The backup that the manifest belongs to, or None if the manifest is stored apart from it."""
    chain: Sequence[KnownBackup] = ()
    """That backup and its ancestors, oldest first, as far as they are at hand."""

    @classmethod
    def read(cls, store: Store, name: str) -> "Candidate":
        if not (item := store.items().get(name)):
            raise RunError(f"{store.location} has no backup_manifest", "name a finished backup that has a manifest")
        manifest, decoder, ending = stored_file(store, {name: item}, name), ManifestDecoder(), b""
        try:
            for chunk in manifest.chunks():
                decoder.feed(chunk)
                ending = (ending + chunk)[-MAX_ENDING_BYTES:]
            summary, record = decoder.finish(), find_record(ending)
        except FormatError as error:
            raise DamageError(f"{store.location}/{name}: {error}", FULL_HINT) from None
        backup = Backup.find(store) if name == STORED_MANIFEST_NAME else None
        if backup and not (backup.archives or backup.is_plain):
            backup = None
        if backup and (missing := missing_data(backup)):
            raise DamageError(f"{store.location}: {missing[0]}", FULL_HINT)
        return cls(manifest, summary, record, record.id if record else manifest_checksum(ending), backup)

    @property
    def location(self) -> str:
        return self.manifest.store.location

    @property
    def reading(self) -> FullReading:
        if self.record and self.record.reading:
            return self.record.reading
        if not self.chain:
            return FullReading(0, 0, None)
        full = self.chain[0]
        return FullReading(min(full.started_seconds, full.order_seconds), full.reached_lsn, None)

    def require_fit(self, server: Server) -> None:
        where, record = self.location, self.record
        require_usual_sizes(server.cluster)
        # A manifest from before PostgreSQL 17 does not name its cluster.
        system_id = self.summary.system_id or (record.system_id if record else None)
        if not (system_id := system_id or (self.chain[-1].system_id if self.chain else None)):
            raise RunError(f"nothing in {where} shows which cluster it is of", FULL_HINT)
        if system_id != server.cluster.system_id:
            raise RunError(f"{where} is of another cluster: it has another system identifier", FULL_HINT)
        if record and record.damaged_pages is not None:
            raise RunError(f"{where} has damaged pages, which a backup that builds on it would inherit", FULL_HINT)
        if server.cluster.has_page_checksums and self.had_page_checksums(may_scan=False) is False:
            raise self.checksums_turned_on()

    def checksums_turned_on(self) -> RunError:
        return RunError(f"page checksums have been turned on since {self.location}", "take a full backup")

    def had_page_checksums(self, *, may_scan: bool) -> bool | None:
        """Without `may_scan`, it is None if only a pass over an archive would tell."""
        if self.record:
            return self.record.has_page_checksums
        control = self.backup.control if self.backup else None
        if self.backup and not control and may_scan:
            with self.backup.looking() as files:
                control = parse_control(files.content(CONTROL_PATH, CONTROL_BYTES) or b"")
        return bool(control.checksum_version) if control else None
