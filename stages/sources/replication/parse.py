"""The stage that turns the server's reply into files."""

from collections.abc import Sequence
from dataclasses import dataclass

from bbpipe.contracts.facts import (
    ArchiveStarted,
    BackupEnded,
    BackupStarted,
    ClusterInfo,
    Phase,
    ReplyEnded,
    Step,
    Tablespace,
)
from bbpipe.contracts.news import Distrust
from bbpipe.contracts.roles import Role
from bbpipe.contracts.sink import FileSink
from bbpipe.formats.frames import SUFFIXES
from bbpipe.formats.unpack import Unpacker
from bbpipe.pgformats import backup_reply as reply
from bbpipe.pgformats.archives import MANIFEST, MANIFEST_NAME, STORED, UNKNOWN_SIZE, Entry, archive_name
from bbpipe.pgformats.backup_warnings import damaged_page, may_be_about_pages, skipped_path
from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.tar import Kind
from bbpipe.pgformats.wire import Data, ServerReport
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import DamagedPagesError, DamageError, RunError
from bbpipe.pipeline.ring import Inbox, Ring
from bbpipe.pipeline.stage import Stage
from bbpipe.server.connection import relay
from bbpipe.server.errors import DATA_CORRUPTED, server_error
from bbpipe.stages.filters.reply_check import IN_FLIGHT_HINT
from bbpipe.stages.sinks.chain import Chain, Link, stack
from bbpipe.stages.verdicts.damaged_pages import DamageLog
from bbpipe.stages.verdicts.skipped import judge_skipped


@dataclass(kw_only=True)
class Parse(Stage):
    """Takes a bytes ring, and gives each file of the reply to its filters."""

    ring: Ring
    filters: Sequence[Link]
    """They take the unpacked files and the manifest, and pass them on to `sink`."""
    sink: Chain
    gets_data: bool
    """False if the server keeps the backup."""
    stores_compressed: bool
    """Give `sink` the archives as the server compressed them. They are unpacked only for the filters to check."""
    allows_damage: bool
    role: Role = Role.PARSE

    def prepare(self, context: Context) -> None:
        self._target = self.sink.build(context)
        self._files = stack(self.filters, self._target, context)

    def run(self, context: Context) -> None:
        self._context = context
        self._cluster = context.wait(ClusterInfo)
        self._unpacker: Unpacker | None = None
        self._whole: FileSink | None = None
        self._progress_bytes = 0
        self._ended = False
        self._damage = DamageLog(context, allows_damage=self.allows_damage)
        decoder = reply.ReplyDecoder(self._cluster.major)
        try:
            for slot in Inbox([self.ring], context).slots(self._files.pause):
                data = slot.data
                context.meter.add_bytes(len(data))
                for event in decoder.feed(data):
                    self._handle(event)
        except FormatError as error:
            raise DamageError(f"the server's reply is damaged: {error}", IN_FLIGHT_HINT) from None

    def _handle(self, event: reply.Event) -> None:
        match event:
            case Data(pieces):
                if self._unpacker:
                    self._unpacker.feed(pieces)
                if self._whole:
                    self._whole.write(pieces)
            case reply.Started():
                self._start(event)
            case reply.ArchiveBegins():
                self._begin_archive(event)
            case reply.ManifestBegins() if self.gets_data:
                self._end_stream()
                self._open_whole(self._files, MANIFEST, MANIFEST_NAME)
            case reply.ArchiveProgress(archive_bytes) if not self.gets_data:
                self._context.meter.add_payload_bytes(archive_bytes - self._progress_bytes)
                self._progress_bytes = archive_bytes
            case reply.Ended(lsn, timeline):
                self._end_stream()
                self._ended = True
                self._context.post(BackupEnded(lsn, timeline))
            case reply.Succeeded():
                self._finish()
            case ServerReport(is_error=False):
                self._heed(event)
            case ServerReport():
                self._fail(event)

    def _heed(self, notice: ServerReport) -> None:
        relay(notice, self._context)
        if may_be_about_pages(notice):
            self._files.tell(Distrust())
            if page := damaged_page(notice):
                self._damage.note(*page)
        elif path := skipped_path(notice):
            judge_skipped(path, self._context.warn)

    def _start(self, started: reply.Started) -> None:
        *spaces, main = started.archives
        for space in spaces:
            if not space.location.startswith((b"/", b"pg_tblspc/")):
                # The server would look for it from the wrong folder, and send an empty archive.
                raise RunError(
                    f"the link pg_tblspc/{space.oid} on the source is relative, so the copy would lack that tablespace",
                    "stop the server, and give the link an absolute path",
                )
        tablespaces = [Tablespace(space.oid, space.location, space.estimated_bytes) for space in spaces]
        mode = self._cluster.directory_mode
        self._context.post(BackupStarted(started.lsn, started.timeline, tablespaces, main.estimated_bytes, mode))
        self._context.post(Phase(Step.COPYING))

    def _begin_archive(self, archive: reply.ArchiveBegins) -> None:
        self._end_stream()
        self._context.post(ArchiveStarted(archive.oid))
        if self.gets_data:
            compression = next((name for name, suffix in SUFFIXES.items() if suffix == archive.suffix), None)
            self._unpacker = Unpacker(archive.oid, compression, self._files, self._context.meter.add_payload_bytes)
            if self.stores_compressed:
                self._open_whole(self._target, STORED, archive_name(archive.oid) + archive.suffix.encode())

    def _open_whole(self, sink: FileSink, archive: int, name: bytes) -> None:
        sink.open(Entry(archive, Kind.FILE, name, UNKNOWN_SIZE, self._cluster.file_mode))
        self._whole = sink

    def _end_stream(self) -> None:
        if self._unpacker:
            self._unpacker.finish()
        if self._whole:
            self._whole.close()
        self._unpacker = self._whole = None

    def _fail(self, report: ServerReport) -> None:
        if report.sqlstate != DATA_CORRUPTED:
            has_started = self._context.latest(BackupStarted) or self._unpacker
            raise server_error("backup failed" if has_started else "could not initiate base backup", report)
        message = f"the source has damaged pages, which the warnings above name: {report.message}"
        if not self._ended:
            raise DamagedPagesError(message, "repair the source, or copy from another server")
        self._damage.spoil(message)
        self._finish()

    def _finish(self) -> None:
        self._context.post(ReplyEnded())
        self._context.post(Phase(Step.FINISHING))
        self._files.finish()
