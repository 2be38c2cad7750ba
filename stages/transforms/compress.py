"""The stage that compresses archives as independent frames, on several threads."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

from bbpipe.pgformats.archives import MAIN, MANIFEST_NAME, UNKNOWN_SIZE, Entry
from bbpipe.pgformats.compression import compress_frame, crc32
from bbpipe.pgformats.frames import GZIP_HEADER, SUFFIXES, Method, Span, encode_ending
from bbpipe.pgformats.tar import Kind
from bbpipe.pipeline.context import TICK_SECONDS, Context
from bbpipe.pipeline.ring import Inbox, Ring, Slot
from bbpipe.pipeline.stage import Stage
from bbpipe.stages.chain import Chain
from bbpipe.stages.records import Extent, Mark, Record, decode_records
from bbpipe.stages.sink import FileSink


@dataclass(kw_only=True)
class Compress(Stage):
    """Takes what `Pack` made, in spans. Each extent becomes one frame. The libraries release the GIL."""

    ring: Ring
    method: Method
    threads: int
    sink: Chain

    def run(self, context: Context) -> None:
        inbox, archives = Inbox([self.ring], context), _Archives(self.sink.build(context), self.method)
        pool = ThreadPoolExecutor(self.threads, "compress")
        held: deque[tuple[Slot, list[Record], Future[list[bytes]]]] = deque()
        while not inbox.ended or held:
            while slot := inbox.take(0 if held else TICK_SECONDS):
                records = decode_records(slot.records)
                held.append((slot, records, pool.submit(self._frames, slot, records)))
            if held and wait([held[0][2]], TICK_SECONDS).done:
                slot, records, frames = held.popleft()
                for record, frame in zip(records, frames.result(), strict=True):
                    archives.take(record, slot, frame)
                context.meter.add_bytes(len(slot.data))
                inbox.release(slot)
        archives.finish()

    def _frames(self, slot: Slot, records: list[Record]) -> list[bytes]:
        return [
            compress_frame(self.method, _data_of(record, slot))
            if isinstance(record, Extent) and record.length and record.path != MANIFEST_NAME
            else b""
            for record in records
        ]


def _data_of(extent: Extent, slot: Slot) -> memoryview:
    return slot.area[extent.start : extent.start + extent.length]


class _Archives:
    """Strings the frames together, and ends each archive with its index."""

    def __init__(self, sink: FileSink, method: Method) -> None:
        self._sink = sink
        self._compression = method.compression
        self._name = b""
        self._spans: list[Span] = []
        self._stored_bytes = self._crc32 = 0

    def take(self, record: Record, slot: Slot, frame: bytes) -> None:
        if isinstance(record, Mark):
            self._sink.mark(record)
        if not isinstance(record, Extent):
            return
        if record.path != self._name:
            self._end()
            self._begin(record)
        if self._name == MANIFEST_NAME:
            self._sink.write([_data_of(record, slot)])
            return
        self._sink.write([memoryview(frame)])
        self._stored_bytes += len(frame)
        if self._compression == "gzip":
            self._crc32 = crc32(_data_of(record, slot), self._crc32)
        if record.closes:
            self._spans.append(Span(0, self._stored_bytes, record.size))
            self._stored_bytes = 0

    def finish(self) -> None:
        self._end()
        self._sink.finish()

    def _begin(self, extent: Extent) -> None:
        self._name, self._spans, self._crc32 = extent.path, [], 0
        suffix = b"" if extent.path == MANIFEST_NAME else SUFFIXES[self._compression].encode()
        self._sink.open(Entry(MAIN, Kind.FILE, extent.path + suffix, UNKNOWN_SIZE, extent.mode))
        if suffix and self._compression == "gzip":
            self._sink.write([memoryview(GZIP_HEADER)])

    def _end(self) -> None:
        if self._spans:
            self._sink.write([memoryview(encode_ending(self._compression, self._spans, self._crc32))])
        if self._name:
            self._sink.close()
