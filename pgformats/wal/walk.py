"""Checks a WAL segment that is in memory, and outlines it: how it joins its neighbours, and where recovery can stop.

`wal_scan` serves WAL that streams past and may be damaged anywhere. A walk ends at the first fault, as recovery does.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace
from xxhash import xxh3_128_hexdigest

from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.lsn import format_lsn
from bbpipe.pgformats.versions import KNOWN_RANGE, MAJORS_BY_WAL_MAGIC, NEWEST
from bbpipe.pgformats.wal import NO_END, SEGMENT_SIZES, parse_segment_name, segment_name
from bbpipe.pgformats.wal.events import (
    EPOCH_MICROSECONDS,
    BackupEnd,
    Checkpoint,
    Commit,
    DatabaseDrop,
    Event,
    NewTablespace,
    ParameterChange,
    Promotion,
    RestorePoint,
    events_of,
    may_hold_event,
)
from bbpipe.pgformats.wal.scan import PAGE_SIZES, Part
from bbpipe.pipeline._native import walk_wal

Kind = TypeVar("Kind")

_HEADER = struct.Struct("<HHIQI4xQII")
HEADER_BYTES, _PAGE_HEADER_BYTES = _HEADER.size, 24
_CONTINUES = 1
_RAN_OUT, _SWITCHED = 0, 1
"""Two of the reasons that `walk_wal` gives for stopping."""
WITHHELD = b"(encrypted)"
"""Takes the place of a name or a path in the readable outline of an encrypted segment."""


class Commits(msgspec.Struct, frozen=True, array_like=True):
    """The bounds of the commits that end in a segment."""

    earliest_microseconds: int
    latest_microseconds: int
    lowest_xid: int
    highest_xid: int
    last_lsn: int

    def spans(self, other: "Commits") -> bool:
        return (
            self.earliest_microseconds <= other.earliest_microseconds
            and other.latest_microseconds <= self.latest_microseconds
            and other.last_lsn <= self.last_lsn
        )


class Outline(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What is known of a segment without reading it again."""

    timeline: int
    lsn: int
    segment_bytes: int
    length: int
    """How many of its bytes are WAL. Only in an unfinished segment is this less than `segment_bytes`."""
    records: int
    """How many records lie wholly in it."""
    digest: str
    """A digest of those records. Unlike the segment's other bytes, they are the same on a primary and its standbys."""
    edges: str
    """A digest of this segment's parts of the records that cross into and out of it."""
    owed_bytes: int | None = 0
    """How many bytes the previous segment's last record still lacked, or None if a crash has lost that record."""
    owes_bytes: int = 0
    """How many bytes this segment's last record still lacks."""
    tail: Part | None = None
    """The record that goes on in the next segment. Only its header is kept, unless it may be an event."""
    previous_lsn: int | None = None
    """The start of the record that precedes the segment's first whole record."""
    last_lsn: int | None = None
    """The start of the last record that ends in the segment."""
    last_end_lsn: int | None = None
    is_foreign: bool = False
    """Whether the segment was found not to continue the one that the archive has before it."""
    commits: Commits | None = None
    restore_points: list[RestorePoint] = []
    checkpoints: list[Checkpoint] = []
    backup_ends: list[BackupEnd] = []
    parameter_changes: list[ParameterChange] = []
    database_drops: list[DatabaseDrop] = []
    new_tablespaces: list[NewTablespace] = []
    promoted_microseconds: int | None = None
    """When its timeline began, if that was in this segment."""
    withholds_tail: bool = False
    """Whether `tail` may be an event, but has only its header, since the rest of it is encrypted."""
    has_unread_event: bool = False
    """Whether the segment before withheld its tail, so that this outline may lack the event which crosses over."""
    is_locked: bool = False
    """Whether its reader has no key to the segment. It then lacks the names of restore points and tablespaces."""
    is_refused: bool = False
    """Whether the segment is in plain text, and its reader takes only what is encrypted."""

    @property
    def name(self) -> str:
        return segment_name(self.timeline, self.lsn, self.segment_bytes)

    @property
    def end_lsn(self) -> int:
        return self.lsn + self.length

    @property
    def is_complete(self) -> bool:
        return self.length == self.segment_bytes

    @property
    def minimal_lsns(self) -> list[int]:
        """Where wal_level was set to minimal. No recovery may pass there."""
        return [change.lsn for change in self.parameter_changes if change.is_minimal]

    @property
    def needs_mark(self) -> bool:
        return bool(self.restore_points or self.minimal_lsns or self.has_unread_event)

    def without_content(self) -> "Outline":
        """The outline with no text, and of the record that crosses into the next segment only the header."""
        tail = self.tail
        return replace(
            self,
            tail=tail and replace(tail, start=tail.head),
            withholds_tail=self.withholds_tail or (tail is not None and tail.start != tail.head),
            restore_points=[replace(each, name=WITHHELD) for each in self.restore_points],
            new_tablespaces=[replace(each, path=WITHHELD) for each in self.new_tablespaces],
        )

    def may_hold(self, earlier: "Outline") -> bool:
        """Whether this copy may have all the records of an earlier, unfinished one. Only `Walk.holds` can be sure."""
        if earlier.records > self.records or not set(earlier.checkpoints) <= set(self.checkpoints):
            return False
        if not {each.lsn for each in earlier.restore_points} <= {each.lsn for each in self.restore_points}:
            return False
        return not earlier.commits or (self.commits is not None and self.commits.spans(earlier.commits))

    def follows(self, before: "Outline") -> bool:
        """Whether the records go on from those of the segment before, as far as their positions show."""
        if self.is_foreign:
            return False
        if self.owed_bytes is None:
            return before.owes_bytes > 0
        if self.owed_bytes != before.owes_bytes:
            return False
        expected_lsn = before.last_lsn
        if before.owes_bytes:
            expected_lsn = before.tail.lsn if before.tail else None
        return expected_lsn is None or self.previous_lsn is None or self.previous_lsn == expected_lsn


class _WholeRecords(NamedTuple):
    """Where the records lie that are wholly in a segment. The fields are those of `Outline`."""

    previous_lsn: int
    last_lsn: int
    last_end_lsn: int


class Walk:
    """The records of a segment, or of its start. It keeps no reference to the segment's bytes.

    The constructor raises FormatError unless the header is that of the named segment.
    """

    def __init__(self, name: str, data: memoryview) -> None:
        if len(data) < HEADER_BYTES:
            raise FormatError(f"it has only {len(data)} bytes")
        magic, flags, self.first_timeline, lsn, owed_bytes, system_id, size, page_bytes = _HEADER.unpack_from(data)
        has_sizes = size in SEGMENT_SIZES and page_bytes in PAGE_SIZES and lsn + size < NO_END
        if has_sizes and magic > NEWEST.wal_magic and magic >> 8 == NEWEST.wal_magic >> 8:
            raise FormatError(f"it seems to be of a PostgreSQL newer than {NEWEST.major}, which needs a later bbpipe")
        if not (has_sizes and magic in MAJORS_BY_WAL_MAGIC):
            raise FormatError(f"it does not start with the header of a WAL segment of {KNOWN_RANGE}")
        self.start = parse_segment_name(name, size)
        if lsn != self.start.lsn or name != segment_name(self.start.timeline, lsn, size) or len(data) > size:
            raise FormatError(f"its header is that of a segment of {size} bytes at {format_lsn(lsn)}")
        self.system_id: int = system_id
        self.segment_bytes: int = size
        self._major, self._page_bytes = MAJORS_BY_WAL_MAGIC[magic], page_bytes
        ending, lead_end, last, end, unfinished, previous_lsn, self._checksums, commits, others = walk_wal(
            data, self.start.timeline, lsn, page_bytes
        )
        if not end:
            raise FormatError("the header of its first page is damaged")
        self._owed_bytes: int | None = owed_bytes if flags & _CONTINUES else 0
        if lead_end < 0:
            # A crash has lost the record that began in the segment before.
            self._owed_bytes = None
        self._lead = self._part(data, HEADER_BYTES, lead_end, owed_bytes) if self._owed_bytes else None
        self._lead_end_lsn = lsn + _aligned(lead_end)
        self._tail = None
        if unfinished >= 0:
            length = int.from_bytes(data[unfinished : unfinished + 4], "little")
            self._tail = self._part(data, unfinished, len(data), length)
        self._whole = _WholeRecords(previous_lsn, lsn + last, lsn + end) if last >= 0 else None
        self._commits = memoryview(commits).cast("q")
        """Three numbers for each plain commit or abort: its offset, its time and its transaction id."""
        self._events: list[Event] = []
        for low, high in struct.iter_unpack("qq", others):
            record = b"".join(self._pieces(data, low, high))
            self._events += events_of(record, lsn + low, lsn + _aligned(high), self._major)
        self.wal_bytes: int = len(data) if ending == _RAN_OUT else end
        """Where the valid WAL ends. Whatever follows is padding or rubbish."""
        self.is_complete = ending == _SWITCHED or self.wal_bytes == size or (last < 0 and self._ends_with_switch(data))

    def digest(self, records: int) -> str:
        """The digest of the segment's first `records` records."""
        return xxh3_128_hexdigest(self._checksums[: 4 * records])

    @property
    def edges(self) -> str:
        """A digest of its parts of the records that cross into and out of it."""
        return xxh3_128_hexdigest(msgspec.msgpack.encode([self._lead, self._tail]))

    @property
    def records(self) -> int:
        return len(self._checksums) // 4

    @property
    def is_reset(self) -> bool:
        """Whether the WAL begins here, as after initdb or pg_resetwal."""
        return self._whole is not None and not self._whole.previous_lsn

    def holds(self, other: Outline) -> bool:
        """Whether this copy of the segment has all the records of another, which may be unfinished."""
        if other.is_complete and (other.records, other.edges) != (self.records, self.edges):
            return False
        return other.records <= self.records and other.digest == self.digest(other.records)

    def outline(self, before: Outline | None, *, is_foreign: bool = False) -> Outline:
        """Outline the segment. Without the one `before` it, nothing is known of the record that crosses over."""
        crossing = self._crossing(before)
        events = [*self._crossing_events(before), *self._events]
        is_unread = crossing is not None and before is not None and before.withholds_tail
        previous_lsn, last_lsn, last_end_lsn = self._whole or (None, None, None)
        if not self._whole and crossing and not crossing.missing_bytes:
            last_lsn, last_end_lsn = crossing.lsn, self._lead_end_lsn
        tail = self._tail or (crossing if crossing and crossing.missing_bytes else None)
        if tail and not may_hold_event(tail.head):
            tail = replace(tail, start=tail.head)
        promotions = [each for each in _of_kind(events, Promotion) if each.timeline == self.start.timeline]
        outline = Outline(
            timeline=self.start.timeline,
            lsn=self.start.lsn,
            segment_bytes=self.segment_bytes,
            length=self.segment_bytes if self.is_complete else self.wal_bytes,
            records=self.records,
            digest=self.digest(self.records),
            edges=self.edges,
            owed_bytes=self._owed_bytes,
            owes_bytes=next((part.missing_bytes for part in (self._tail, self._lead) if part), 0),
            tail=tail,
            previous_lsn=previous_lsn,
            last_lsn=last_lsn,
            last_end_lsn=last_end_lsn,
            commits=self._bounds(_of_kind(events, Commit)),
            restore_points=_of_kind(events, RestorePoint),
            checkpoints=_of_kind(events, Checkpoint),
            backup_ends=_of_kind(events, BackupEnd),
            parameter_changes=_of_kind(events, ParameterChange),
            database_drops=_of_kind(events, DatabaseDrop),
            new_tablespaces=_of_kind(events, NewTablespace),
            promoted_microseconds=promotions[0].microseconds if promotions else None,
            withholds_tail=is_unread and tail is crossing,
            has_unread_event=is_unread,
        )
        is_broken = crossing is not None and not crossing.missing_bytes and not crossing.is_intact()
        return replace(outline, is_foreign=is_foreign or is_broken or bool(before and not outline.follows(before)))

    def commits(self, before: Outline | None) -> list[Commit]:
        """All the commits that end in the segment, in the order of the WAL."""
        numbers = self._commits
        plain = [
            Commit(self.start.lsn + offset, time + EPOCH_MICROSECONDS, xid)
            for offset, time, xid in zip(numbers[0::3], numbers[1::3], numbers[2::3], strict=True)
        ]
        others = _of_kind([*self._crossing_events(before), *self._events], Commit)
        return sorted([*plain, *others], key=lambda commit: commit.lsn)

    def _crossing(self, before: Outline | None) -> Part | None:
        """The record that began in an earlier segment, as far as it has come by the end of this one."""
        if before and before.tail and self._lead and before.tail.missing_bytes == self._owed_bytes:
            return before.tail.joined(self._lead)
        return None

    def _crossing_events(self, before: Outline | None) -> list[Event]:
        crossing = self._crossing(before) if before and not before.withholds_tail else None
        if not crossing or crossing.missing_bytes or not crossing.is_intact():
            return []
        return events_of(crossing.start, crossing.lsn, self._lead_end_lsn, self._major)

    def _bounds(self, others: list[Commit]) -> Commits | None:
        times = [commit.microseconds for commit in others]
        xids, lsns = [commit.xid for commit in others], [commit.lsn for commit in others]
        if numbers := self._commits:
            times += [bound(numbers[1::3]) + EPOCH_MICROSECONDS for bound in (min, max)]
            xids += [min(numbers[2::3]), max(numbers[2::3])]
            lsns.append(self.start.lsn + numbers[-3])
        return Commits(min(times), max(times), min(xids), max(xids), max(lsns)) if times else None

    def _ends_with_switch(self, data: memoryview) -> bool:
        """Whether all that the segment holds is the last 8 or 16 bytes of a WAL switch record, which has 24."""
        lead = self._lead
        if not lead or lead.missing_bytes or lead.length not in (8, 16):
            return False
        # These two bytes of a record's header are its kind and its resource manager.
        return lead.start[-8:-6] == b"\x40\0" and data[self.wal_bytes : self.wal_bytes + 8] == bytes(8)

    def _part(self, data: memoryview, low: int, high: int, length: int) -> Part:
        part = Part(self.start.lsn + low, length)
        for piece in self._pieces(data, low, high):
            part.add(piece[: part.missing_bytes])
        return part

    def _pieces(self, data: memoryview, low: int, high: int) -> Iterator[memoryview]:
        """The bytes between two offsets, without the headers of the pages."""
        while low < high:
            page_end = low - low % self._page_bytes + self._page_bytes
            yield data[low : min(high, page_end)]
            low = page_end + _PAGE_HEADER_BYTES


def _aligned(offset: int) -> int:
    """Records start at multiples of 8 bytes."""
    return offset + -offset % 8


def _of_kind(events: list[Event], kind: type[Kind]) -> list[Kind]:
    return [event for event in events if isinstance(event, kind)]
