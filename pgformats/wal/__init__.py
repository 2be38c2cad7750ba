"""The names of WAL files, timeline histories, and the messages of a WAL stream."""

import re
import struct
from collections.abc import Iterator, Sequence
from itertools import pairwise, zip_longest

import msgspec

from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.lsn import WalPoint, WalRange, parse_lsn

POSTGRES_EPOCH_SECONDS = 946_684_800
NO_END = 1 << 64
SEGMENT_SIZES = [1 << bits for bits in range(20, 31)]

_SEGMENT_SIZE = re.compile(r"([0-9]{1,4})(MB|GB)")
_UNIT_BYTES = {"MB": 1 << 20, "GB": 1 << 30}
_DATA_HEADER = struct.Struct(">cQQq")
_KEEPALIVE = struct.Struct(">cQq?")
_STATUS = struct.Struct(">cQQQq?")


def segment_name(timeline: int, lsn: int, segment_bytes: int) -> str:
    """The name of the segment that holds the byte at `lsn`."""
    return f"{timeline:08X}{lsn >> 32:08X}{(lsn & 0xFFFFFFFF) // segment_bytes:08X}"


def parse_segment_name(name: str, segment_bytes: int) -> WalPoint:
    """The point at which the segment starts. The name must be 24 hex digits."""
    return WalPoint(int(name[:8], 16), (int(name[8:16], 16) << 32) + int(name[16:], 16) * segment_bytes)


def segment_after(name: str, segment_bytes: int, count: int = 1) -> str:
    """The segment that comes so many later on that timeline. A negative count goes back, at most to the first."""
    start = parse_segment_name(name, segment_bytes)
    return segment_name(start.timeline, max(0, start.lsn + count * segment_bytes), segment_bytes)


def segment_start(lsn: int, segment_bytes: int) -> int:
    return lsn - lsn % segment_bytes


def history_name(timeline: int) -> str:
    return f"{timeline:08X}.history"


def segments_of(ranges: Sequence[WalRange], segment_bytes: int) -> Iterator[str]:
    """Yield the names of the segments that hold these ranges of WAL, in order.

    Where a timeline begins inside a segment, only the new timeline's file is named, since it holds the old timeline's
    part of the segment too.
    """
    spans = sorted(ranges, key=lambda each: each.timeline)
    for span, later in zip_longest(spans, spans[1:]):
        end_lsn = segment_start(later.start_lsn, segment_bytes) if later else span.end_lsn
        for lsn in range(segment_start(span.start_lsn, segment_bytes), end_lsn, segment_bytes):
            yield segment_name(span.timeline, lsn, segment_bytes)


class History(msgspec.Struct, frozen=True):
    """A server's timelines."""

    ends: dict[int, int]
    """Each timeline, oldest first, with the LSN at which the next branched off. The current one ends at `NO_END`."""

    @classmethod
    def parse(cls, timeline: int, content: bytes) -> "History":
        rows = [line.split() for line in content.decode(errors="replace").splitlines()]
        rows = [row for row in rows if row and not row[0].startswith("#")]
        if not all(len(row) >= 2 and re.fullmatch(r"[0-9]{1,10}", row[0]) for row in rows):
            raise FormatError("a line of the timeline history is not a timeline and an LSN")
        ends = {**dict(sorted((int(row[0]), parse_lsn(row[1])) for row in rows)), timeline: NO_END}
        # A recovery names the timeline that it aimed for as its parent, even if it stopped before that one began. Such
        # a timeline is no ancestor, and the one on which it did stop ends there.
        for earlier, later in reversed(list(pairwise(ends))):
            if ends[later] < ends[earlier]:
                ends[earlier] = ends.pop(later)
        return cls(ends)

    def holds(self, point: WalPoint) -> bool:
        """Whether all the WAL that led up to `point` is part of this history."""
        return point.lsn <= self.ends.get(point.timeline, -1)

    @property
    def timeline(self) -> int:
        """The newest timeline, whose history this is."""
        return next(reversed(self.ends))

    def start_of(self, timeline: int) -> int:
        """The LSN at which a timeline branched off, or 0 for the oldest."""
        return max((end for earlier, end in self.ends.items() if earlier < timeline), default=0)

    def timeline_at(self, lsn: int) -> int:
        return next(timeline for timeline, end in self.ends.items() if lsn < end)

    def ranges(self, start: WalPoint, end_lsn: int) -> list[WalRange]:
        """The WAL from `start` to `end_lsn`, as one range for each timeline, oldest first.

        If the timeline of `start` is in this history, there is at least one range, though it may be empty.
        """
        ranges, low = [], start.lsn
        for timeline, end in self.ends.items():
            if timeline == start.timeline or (timeline > start.timeline and low < end_lsn):
                ranges.append(WalRange(timeline, low, max(low, min(end, end_lsn))))
                low = ranges[-1].end_lsn
        return ranges


def done_marker(name: str) -> str:
    """The path, below pg_wal, of the empty file that tells a server not to archive `name` again."""
    return f"archive_status/{name}.done"


def parse_segment_size(text: str) -> int:
    """Convert the answer to SHOW wal_segment_size into bytes."""
    match = _SEGMENT_SIZE.fullmatch(text)
    size = int(match[1]) * _UNIT_BYTES[match[2]] if match else 0
    if size not in SEGMENT_SIZES:
        raise FormatError(f"{text[:40]!r} is not a WAL segment size")
    return size


class WalData(msgspec.Struct, frozen=True):
    lsn: int
    """The position of the first byte of `data`."""
    data: memoryview


class Keepalive(msgspec.Struct, frozen=True):
    wants_reply: bool


def parse_stream_message(payload: memoryview) -> WalData | Keepalive:
    """Read the copy data that a WAL sender sent."""
    kind = bytes(payload[:1])
    if kind == b"w" and len(payload) >= _DATA_HEADER.size:
        return WalData(_DATA_HEADER.unpack_from(payload)[1], payload[_DATA_HEADER.size :])
    if kind == b"k" and len(payload) >= _KEEPALIVE.size:
        return Keepalive(_KEEPALIVE.unpack_from(payload)[3])
    raise FormatError(f"a WAL stream message of type {kind!r} and {len(payload)} bytes is malformed")


def status_message(written_lsn: int, flushed_lsn: int, unix_seconds: float, *, wants_reply: bool) -> bytes:
    """The copy data that tells a WAL sender how far we are. The flushed LSN advances the replication slot."""
    microseconds = int((unix_seconds - POSTGRES_EPOCH_SECONDS) * 1e6)
    return _STATUS.pack(b"r", written_lsn, flushed_lsn, 0, microseconds, wants_reply)
