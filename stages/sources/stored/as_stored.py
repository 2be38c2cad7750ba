"""Reads an encrypted backup without decrypting it, for a copy of its objects as they are."""

from dataclasses import dataclass

from bbpipe.contracts.facts import BackupEnded, BackupStarted, Phase, Step
from bbpipe.contracts.sink import FileSink
from bbpipe.pgformats.archives import MANIFEST, MANIFEST_NAME, STORED, UNKNOWN_SIZE, Entry
from bbpipe.pgformats.tar import Kind
from bbpipe.pipeline.reads import Piece, ReadSettings, Unreadable
from bbpipe.repository.backup import Backup
from bbpipe.repository.names import STORED_MANIFEST_NAME, is_backup_content
from bbpipe.stages.sources.stored.intake import Intake
from bbpipe.stages.sources.stored.read import Input


@dataclass(kw_only=True)
class AsStored(Input):
    """Gives each object of the backup as a file, without checking its content. The backup must have a record."""

    backup: Backup
    settings: ReadSettings

    def give(self, sink: FileSink, intake: Intake) -> None:
        backup, record, context = self.backup, self.backup.record, intake.context
        assert record
        names = [*filter(is_backup_content, sorted(backup.items)), STORED_MANIFEST_NAME]
        pieces = [Piece(name.encode(), 0, backup.items[name].size) for name in names]
        total_bytes = sum(piece.length for piece in pieces)
        context.post(BackupStarted(record.start.lsn, record.start.timeline, [], total_bytes, 0o700))
        context.post(Phase(Step.COPYING))
        for piece in pieces:
            archive = MANIFEST if piece.name == MANIFEST_NAME else STORED
            sink.open(Entry(archive, Kind.FILE, piece.name, UNKNOWN_SIZE, 0o600))
            for chunk in backup.store.stream(iter([piece]), self.settings, context):
                if isinstance(chunk, Unreadable):
                    raise backup.damage(chunk.cause)
                sink.write([intake.count(chunk)])
                context.meter.add_payload_bytes(len(chunk))
            sink.close()
        context.post(BackupEnded(record.end.lsn, record.end.timeline))
        context.post(Phase(Step.FINISHING))
