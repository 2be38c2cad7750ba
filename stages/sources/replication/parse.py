"""The stage that turns the server's reply into files."""

from collections.abc import Callable
from dataclasses import dataclass, field

from bbpipe.pgformats import backup_reply as reply
from bbpipe.pgformats.archives import MANIFEST, MANIFEST_NAME, STORED, UNKNOWN_SIZE, Entry, archive_name
from bbpipe.pgformats.backup_warnings import may_be_about_pages, skipped_path
from bbpipe.pgformats.checksums import Algorithm
from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.frames import SUFFIXES
from bbpipe.pgformats.lsn import WalPoint
from bbpipe.pgformats.manifest import ManifestSummary
from bbpipe.pgformats.tar import Kind
from bbpipe.pgformats.unpack import Unpacker
from bbpipe.pgformats.wire import Data, ServerReport
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import DamageError
from bbpipe.pipeline.messages import Phase
from bbpipe.pipeline.ring import Inbox, Ring
from bbpipe.pipeline.stage import Stage
from bbpipe.stages.facts import ArchiveStarted, BackupEnded, BackupStarted, ClusterInfo, ReplyEnded, Tablespace
from bbpipe.stages.filters.configuration import WatchConfiguration
from bbpipe.stages.filters.control import RequireWholeControl
from bbpipe.stages.filters.verify import Verify
from bbpipe.stages.filters.wal_check import WatchWal
from bbpipe.stages.server.connection import relay
from bbpipe.stages.server.errors import DATA_CORRUPTED, server_error
from bbpipe.stages.sink import FileSink, Select, SinkFactory
from bbpipe.stages.skipped import judge_skipped

_IN_FLIGHT_HINT = "the data changed on its way; suspect the network, a proxy or memory, and run again"


@dataclass(kw_only=True)
class Parse(Stage):
    """Takes a bytes ring, and gives its sink each file, checked against the server's manifest."""

    ring: Ring
    sink: SinkFactory
    checksums: Algorithm | None
    """None if no manifest is to come."""
    gets_data: bool
    """False if the server keeps the backup."""
    stores_compressed: bool
    """Pass on the archives as the server compressed them, and unpack them only to check them."""
    verifies_wal: bool
    """The WAL is to come in the main archive, and is to be checked against the manifest's ranges."""
    amends: list[Callable[[FileSink, Context], FileSink]] = field(default_factory=list)
    """Each wraps the sink while the stage prepares, for changes to the files after they have been checked."""
    name: str = "parse"

    def prepare(self, context: Context) -> None:
        self._target = self.sink(context)
        self._files = self._target
        if self.stores_compressed:
            self._files = Select(self._target, lambda entry: entry.archive == MANIFEST)
            self._files = WatchConfiguration(self._files, context)
        for amend in self.amends:
            self._files = amend(self._files, context)
        self._files = RequireWholeControl(self._files)
        self._verify: Verify | None = None
        if self.checksums and self.gets_data:
            self._files = self._verify = Verify(self._files, self.checksums, context, _IN_FLIGHT_HINT)
            if self.verifies_wal:
                self._files = WatchWal(self._files, verifies=True)

    def run(self, context: Context) -> None:
        self._context = context
        self._cluster = context.wait(ClusterInfo)
        self._unpacker: Unpacker | None = None
        self._whole: FileSink | None = None
        self._progress_bytes = 0
        self._ended = False
        decoder = reply.ReplyDecoder(self._cluster.major)
        try:
            for slot in Inbox([self.ring], context).slots(self._files.pause):
                data = slot.data
                context.meter.add_bytes(len(data))
                for event in decoder.feed(data):
                    self._handle(event)
        except FormatError as error:
            raise DamageError(f"the server's reply is damaged: {error}", _IN_FLIGHT_HINT) from None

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
            self._files.distrust()
        elif path := skipped_path(notice):
            judge_skipped(path, self._context.warn)

    def _start(self, started: reply.Started) -> None:
        *spaces, main = started.archives
        tablespaces = [Tablespace(space.oid, space.location, space.estimated_bytes) for space in spaces]
        mode = self._cluster.directory_mode
        self._context.post(BackupStarted(started.lsn, started.timeline, tablespaces, main.estimated_bytes, mode))
        self._context.post(Phase("copying"))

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
        error = DamageError(
            f"the source has damaged pages: {report.message}",
            "the warnings above name them; repair the source, or copy from another server",
        )
        if not self._ended:
            raise error
        self._context.spoil(error)
        self._finish()

    def _finish(self) -> None:
        self._context.post(ReplyEnded())
        self._context.post(Phase("finishing"))
        if self._verify and self._verify.summary:
            self._check_wal(self._verify.summary)
        self._files.finish()

    def _check_wal(self, summary: ManifestSummary) -> None:
        """The reply's own start and end decide which WAL is streamed, and have no checksum."""
        start, end = (
            WalPoint(fact.timeline, fact.lsn)
            for fact in (self._context.wait(BackupStarted), self._context.wait(BackupEnded))
        )
        if (start, end) != (summary.start, summary.end):
            raise DamageError("the server's reply and its manifest name different WAL", _IN_FLIGHT_HINT)
        if isinstance(self._files, WatchWal):
            self._files.require(summary.wal_ranges, self._cluster.wal_segment_bytes, self._cluster.system_id)
