"""The filter that divides a tar backup into ranges, and hashes those that a directory may hold already."""

from bbpipe.contracts.directives import RangeEnds, Turn
from bbpipe.contracts.sink import FileSink, Filter, write_split
from bbpipe.formats.frames import SPAN_BYTES
from bbpipe.formats.ranges import SLICE_BYTES, Range, RangeHash
from bbpipe.pgformats.archives import MANIFEST, STORED, Entry
from bbpipe.pgformats.layout import is_paged
from bbpipe.pgformats.relations import PAGE_BYTES, is_incremental
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.quantities import MIB

RUN_BYTES, RUN_FILES = 2 * MIB, 1024
"""A run of small files ends at this size or number. A larger file has slices of its own."""


class HashRanges(Filter):
    """Comes just before `Pack`. It passes everything on, and says where each range ends."""

    def __init__(self, onward: FileSink, context: Context) -> None:
        super().__init__(onward, context)
        self._hash = RangeHash()
        self._range: Range | None = None
        self._is_hashed = self._is_sliced = False
        self._has_runs = True
        """Whether small files are hashed. In an incremental backup, a hash would cost more than its few tiny files."""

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
        if not (current := self._range) or not self._is_hashed:
            self.onward.write(pieces)
            return
        count, room = sum(map(len, pieces)), SLICE_BYTES - current.content_bytes
        if self._is_sliced and count > room:
            write_split(pieces, room, self.write, self._begin_slice)
            return
        self._hash.update(pieces)
        current.content_bytes += count
        self.onward.write(pieces)

    def turn(self, turn: Turn) -> None:
        self._end_range()
        self.onward.turn(turn)

    def finish(self) -> None:
        self._end_range()
        self.onward.finish()

    def _begin_file(self, entry: Entry) -> None:
        path, part = entry.manifest_path, entry.part or range(entry.size)
        is_sliced = entry.part is not None or entry.size > RUN_BYTES
        self._has_runs = self._has_runs and not is_incremental(path)
        is_hashed = (is_sliced or self._has_runs) and is_paged(path) and not entry.size % PAGE_BYTES
        if is_sliced:
            self._end_range()
        current = self._enter(entry, is_hashed=is_hashed)
        if is_sliced:
            current.offset, self._is_sliced = part.start, True
        if is_hashed:
            if not is_sliced:
                current.files += 1
            current.path = current.path or path
            self._hash.begin_file(path, entry.size, part.start)
        else:
            current.content_bytes += len(part)

    def _enter(self, entry: Entry, *, is_hashed: bool) -> Range:
        """Return the range that the entry belongs to, after ending the present one if the entry cannot join it."""
        if current := self._range:
            is_full = current.content_bytes >= (RUN_BYTES if is_hashed else SPAN_BYTES) or current.files == RUN_FILES
            if is_full or self._is_sliced or is_hashed != self._is_hashed or entry.archive != current.archive:
                self._end_range()
        self._range = self._range or Range(entry.archive, b"", 0, 0, 0)
        self._is_hashed = is_hashed
        return self._range

    def _begin_slice(self) -> None:
        full = self._range
        assert full
        self._end_range()
        self._range, self._is_sliced = Range(full.archive, full.path, 0, full.offset + SLICE_BYTES, 0), True

    def _end_range(self) -> None:
        ended, self._range, self._is_sliced = self._range, None, False
        if ended:
            ended.digest = self._hash.take() if self._is_hashed else b""
            self.onward.end_range(RangeEnds(ended))
