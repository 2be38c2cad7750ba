"""The filter that divides a tar backup into ranges, and hashes those that a directory may hold already."""

from bbpipe.pgformats.archives import MANIFEST, STORED, Entry
from bbpipe.pgformats.frames import SPAN_BYTES
from bbpipe.pgformats.layout import is_paged
from bbpipe.pgformats.ranges import SLICE_BYTES, Range, RangeHash
from bbpipe.pgformats.relations import PAGE_BYTES
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.quantities import MIB
from bbpipe.stages.records import RangeEnds, Turn
from bbpipe.stages.sink import FileSink, Filter

RUN_BYTES, RUN_FILES = 2 * MIB, 1024
"""A run of small files ends at this size or number. A larger file has slices of its own."""


class HashRanges(Filter):
    """Comes just before `Pack`. It passes everything on, and says where each range ends."""

    def __init__(self, onward: FileSink, context: Context) -> None:
        super().__init__(onward, context)
        self._hash = RangeHash()
        self._range: Range | None = None
        self._is_hashed = self._is_sliced = False

    def add(self, entry: Entry) -> None:
        self._enter(entry, is_hashed=False)
        self.onward.add(entry)

    def open(self, entry: Entry) -> None:
        if entry.archive in (MANIFEST, STORED):
            self._end_range()
        else:
            self._begin_file(entry)
        self.onward.open(entry)

    def write(self, pieces: list[memoryview]) -> None:
        if not (self._range and self._is_hashed):
            self.onward.write(pieces)
        elif self._is_sliced and self._range.content_bytes + sum(map(len, pieces)) > SLICE_BYTES:
            for view in pieces:
                self._write_across_slices(view)
        else:
            self._write_hashed(pieces)

    def turn(self, turn: Turn) -> None:
        self._end_range()
        self.onward.turn(turn)

    def finish(self) -> None:
        self._end_range()
        self.onward.finish()

    def _begin_file(self, entry: Entry) -> None:
        path, part = entry.manifest_path, entry.part or range(entry.size)
        is_sliced = entry.part is not None or entry.size > RUN_BYTES
        is_hashed = is_paged(path) and not entry.size % PAGE_BYTES
        if is_sliced:
            self._end_range()
        current = self._enter(entry, is_hashed=is_hashed)
        if is_sliced:
            current.offset, self._is_sliced = part.start, True
        if is_hashed:
            current.files += not is_sliced
            current.path = current.path or path
            self._hash.begin_file(path, entry.size, part.start)
        else:
            current.content_bytes += len(part)

    def _enter(self, entry: Entry, *, is_hashed: bool) -> Range:
        """The range that the entry belongs to."""
        if current := self._range:
            is_full = current.content_bytes >= (RUN_BYTES if is_hashed else SPAN_BYTES) or current.files == RUN_FILES
            if is_full or self._is_sliced or is_hashed != self._is_hashed or entry.archive != current.archive:
                self._end_range()
        self._range = self._range or Range(entry.archive, b"", 0, 0, 0)
        self._is_hashed = is_hashed
        return self._range

    def _write_hashed(self, pieces: list[memoryview]) -> None:
        assert self._range
        for view in pieces:
            self._hash.update(view)
            self._range.content_bytes += len(view)
        self.onward.write(pieces)

    def _write_across_slices(self, view: memoryview) -> None:
        while (full := self._range) and len(view) > (room := SLICE_BYTES - full.content_bytes):
            self._write_hashed([view[:room]])
            self._end_range()
            self._range, self._is_sliced = Range(full.archive, full.path, 0, full.offset + SLICE_BYTES, 0), True
            view = view[room:]
        self._write_hashed([view])

    def _end_range(self) -> None:
        ended, self._range, self._is_sliced = self._range, None, False
        if ended:
            ended.digest = self._hash.take() if self._is_hashed else b""
            self.onward.end_range(RangeEnds(ended))
