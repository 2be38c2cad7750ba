"""The one reader of WAL. Whoever wants pages or records checked, or records found, feeds it.

It checks each page's magic, flags, timeline and address, that a record goes on as its pages say, and each record's CRC
and its link to the record before. The loop over the bytes is in C.
"""

import struct
from collections.abc import Iterable, Iterator
from enum import IntEnum
from typing import NamedTuple

from bbpipe.pgformats._native import WalLoop
from bbpipe.pgformats.versions import VERSIONS
from bbpipe.pgformats.wal import SEGMENT_SIZES
from bbpipe.pgformats.wal.edges import Edges, Part
from bbpipe.pgformats.wal.records import KIND_COUNT, WalRecord

WAL_PAGE_BYTES = 8192
_SEGMENT_HEADER = struct.Struct("<H2xIQ8xQI4x")
HEADER_BYTES = _SEGMENT_HEADER.size
"""The size of the header of a segment's first page. The other pages have a shorter one."""

_KEPT_RECORD = struct.Struct("=QQQ")
_KEEP, _TIME = 1, 2
_IN_RECORD = 0
"""One of the loop's states. Else it is in the rest of a record, between two, or adrift: in search of a page."""


class Stop(IntEnum):
    """Why a stretch ends."""

    RAN_OUT = 0
    PASSED_REST = 1
    """The reader has passed what was left of a record whose start it did not see. That may be nothing."""
    OVERWRITTEN = 2
    """A crash has lost the record whose start the reader did not see, and the server wrote over its rest."""
    SWITCHED = 3
    """At a WAL switch. The reader goes on at the next segment."""
    FAULT = 4
    """At something that is not valid WAL, such as its end. The reader goes on at the next page."""


class WalStretch(NamedTuple):
    """What a reader has found since the stretch before."""

    stop: Stop
    checksums: bytes
    """The four bytes of each record's CRC."""
    commits: bytes
    """Three numbers of 64 bits for each timed record: its LSN, its time and its transaction id."""
    records: list[WalRecord]


class SegmentHeader(NamedTuple):
    magic: int
    timeline: int
    lsn: int
    """Where the content belongs. A recycled segment has a new name, and still its old content."""
    system_id: int
    segment_bytes: int


def fates(kept: Iterable[int], timed: Iterable[int] = ()) -> bytes:
    """The table that tells a reader which kinds of record to give. It only checks the others.

    A `timed` kind has data that starts with a time. Such records are many, so they are given as numbers where they can.
    """
    return _table(KIND_COUNT, dict.fromkeys(kept, _KEEP) | dict.fromkeys(timed, _TIME))


def _table(size: int, entries: dict[int, int]) -> bytes:
    table = bytearray(size)
    for index, value in entries.items():
        table[index] = value
    return bytes(table)


_ALL_KEPT = bytes([_KEEP]) * KIND_COUNT
_OVERWRITE_FLAGS = _table(1 << 16, {version.wal_magic: version.wal_overwrite_flag for version in VERSIONS.values()})
"""For each magic the flag of its version, or 0 if no version has that magic."""


class Reader:
    """Reads WAL from the page at `lsn` on. It may be fed pieces that are split anywhere, of any number of segments.

    No page may be of a later timeline than `timeline`. Without `segment_bytes`, the first segment's header says it.
    """

    def __init__(self, lsn: int, fates: bytes = _ALL_KEPT, timeline: int = 1 << 32, segment_bytes: int = 0) -> None:
        self.loop = WalLoop(lsn, timeline, segment_bytes)
        self._fates = fates
        self._fed_lsn = lsn
        self._held = b""
        """The start of a page's header or of a record's length, which the loop takes only whole."""
        self._opening: Edges | None = None

    def feed(self, view: bytes | memoryview) -> Iterator[WalStretch]:
        """While the caller has a stretch, `loop` and `edges` tell of the point at which that stretch ends."""
        while self._held and view:
            piece, view = view[:HEADER_BYTES], view[HEADER_BYTES:]
            yield from self._read(self._held + piece)
        if view:
            yield from self._read(view)

    @property
    def edges(self) -> Edges:
        """How the WAL that has been read joins what comes before and after it."""
        loop = self.loop
        edges = self._opening or self._lead_edges(is_lost=False)
        return edges._replace(
            tail=Part(*loop.part()) if loop.state == _IN_RECORD else None,
            previous_lsn=loop.previous_lsn if loop.count else None,
            last_lsn=loop.last_lsn or None,
            last_end_lsn=min(loop.end_lsn, self._fed_lsn) if loop.last_lsn else None,
        )

    def _read(self, data: bytes | memoryview) -> Iterator[WalStretch]:
        lsn, stop = self._fed_lsn - len(self._held), None
        self._fed_lsn = lsn + len(data)
        while stop != Stop.RAN_OUT:
            stop, checksums, commits, kept = self.loop.read(data, lsn, self._fates, _OVERWRITE_FLAGS)
            if not self._opening and stop != Stop.RAN_OUT:
                self._opening = self._lead_edges(is_lost=stop == Stop.OVERWRITTEN)
            yield WalStretch(Stop(stop), checksums, commits, _records_in(kept))
        self._held = bytes(data[self.loop.lsn - lsn :])

    def _lead_edges(self, *, is_lost: bool) -> Edges:
        lead = Part(*self.loop.part())
        owed_bytes = lead.length + lead.missing_bytes
        if is_lost:
            return Edges(owed_bytes=None, lost_bytes=owed_bytes)
        return Edges(owed_bytes, lead if owed_bytes else None, self.loop.end_lsn)


def _records_in(kept: bytes) -> list[WalRecord]:
    records, offset = [], 0
    while offset < len(kept):
        lsn, end_lsn, length = _KEPT_RECORD.unpack_from(kept, offset)
        offset += _KEPT_RECORD.size + length
        records.append(WalRecord(lsn, end_lsn, kept[offset - length : offset]))
    return records


def read_records(data: bytes, lsn: int) -> Iterator[WalRecord]:
    """Yield the whole, intact records in `data`, which starts at the page boundary `lsn`. Anything else is skipped."""
    for stretch in Reader(lsn).feed(data):
        yield from stretch.records


def is_page_at(data: bytes, lsn: int) -> bool:
    """Whether `data` starts with a valid header of the WAL page at that LSN."""
    reader = Reader(lsn)
    next(reader.feed(data[:HEADER_BYTES]), None)
    return reader.loop.end_lsn > 0


def read_segment_header(data: bytes | memoryview) -> SegmentHeader | None:
    """What the first bytes of a segment say, or None if they are no header. It may be of an unknown version."""
    if len(data) < HEADER_BYTES:
        return None
    header = SegmentHeader(*_SEGMENT_HEADER.unpack_from(data))
    return header if header.segment_bytes in SEGMENT_SIZES and not header.lsn % header.segment_bytes else None
