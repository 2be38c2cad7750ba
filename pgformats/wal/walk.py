"""Checks a WAL segment that is in memory, and outlines it: how it joins its neighbours, and where recovery can stop.

`scan` serves WAL that streams past and may be damaged anywhere. A walk ends at the first fault, as recovery does.
"""

import struct
from typing import TypeVar

import msgspec
from msgspec.structs import replace
from xxhash import xxh3_128_hexdigest

from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.lsn import format_lsn
from bbpipe.pgformats.versions import KNOWN_RANGE, MAJORS_BY_WAL_MAGIC, NEWEST
from bbpipe.pgformats.wal import NO_END, parse_segment_name, segment_name
from bbpipe.pgformats.wal.edges import Edges, Part, goes_on_from
from bbpipe.pgformats.wal.events import (
    EPOCH_MICROSECONDS,
    EVENT_KINDS,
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
from bbpipe.pgformats.wal.reader import HEADER_BYTES, Reader, Stop, fates, read_segment_header
from bbpipe.pgformats.wal.records import ABORTS, COMMITS, WalRecord

Kind = TypeVar("Kind")

_FATES = fates(EVENT_KINDS, timed=(*COMMITS, *ABORTS))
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
        return not self.is_foreign and goes_on_from(before, self.owed_bytes, self.previous_lsn)


class Walk:
    """The records of a segment, or of its start. It keeps no reference to the segment's bytes.

    The constructor raises FormatError unless the header is that of the named segment.
    """

    def __init__(self, name: str, data: memoryview) -> None:
        if len(data) < HEADER_BYTES:
            raise FormatError(f"it has only {len(data)} bytes")
        header = read_segment_header(data)
        if header and header.magic > NEWEST.wal_magic and header.magic >> 8 == NEWEST.wal_magic >> 8:
            raise FormatError(f"it seems to be of a PostgreSQL newer than {NEWEST.major}, which needs a later bbpipe")
        if not header or header.magic not in MAJORS_BY_WAL_MAGIC or header.lsn + header.segment_bytes >= NO_END:
            raise FormatError(f"it does not start with the header of a WAL segment of {KNOWN_RANGE}")
        magic, self.first_timeline, lsn, self.system_id, size = header
        self.start, self.segment_bytes, self._major = parse_segment_name(name, size), size, MAJORS_BY_WAL_MAGIC[magic]
        if lsn != self.start.lsn or name != segment_name(self.start.timeline, lsn, size) or len(data) > size:
            raise FormatError(f"its header is that of a segment of {size} bytes at {format_lsn(lsn)}")
        reader = Reader(lsn, _FATES, self.start.timeline, size)
        stretches = reader.feed(data)
        # The first stretch is the rest of a record that began earlier. A walk has at most one more.
        stretch = next(stretches)
        if stretch.stop in (Stop.PASSED_REST, Stop.OVERWRITTEN):
            stretch = next(stretches)
        if not reader.loop.end_lsn:
            raise FormatError("the header of its first page is damaged")
        self._edges, self._checksums = reader.edges, stretch.checksums
        self._commits = memoryview(stretch.commits)
        self._events = [event for record in stretch.records for event in events_of(record, self._major)]
        self.wal_bytes = len(data) if stretch.stop == Stop.RAN_OUT else min(len(data), reader.loop.end_lsn - lsn)
        """Where the valid WAL ends. Whatever follows is padding or rubbish."""
        self.is_complete = stretch.stop == Stop.SWITCHED or self.wal_bytes == size or self._ends_with_switch(data)

    def digest(self, records: int) -> str:
        """The digest of the segment's first `records` records."""
        return xxh3_128_hexdigest(self._checksums[: 4 * records])

    @property
    def edges(self) -> str:
        """A digest of its parts of the records that cross into and out of it."""
        return xxh3_128_hexdigest(msgspec.msgpack.encode([self._edges.lead, self._edges.tail]))

    @property
    def records(self) -> int:
        return len(self._checksums) // 4

    @property
    def is_reset(self) -> bool:
        """Whether the WAL begins here, as after initdb or pg_resetwal."""
        return self._edges.previous_lsn == 0

    def holds(self, other: Outline) -> bool:
        """Whether this copy of the segment has all the records of another, which may be unfinished."""
        if other.is_complete and (other.records, other.edges) != (self.records, self.edges):
            return False
        return other.records <= self.records and other.digest == self.digest(other.records)

    def outline(self, before: Outline | None, *, is_foreign: bool = False) -> Outline:
        """Outline the segment. Without the one `before` it, nothing is known of the record that crosses over."""
        edges = self._edges.after(before)
        events = self._events_after(before, edges)
        is_unread = before is not None and before.withholds_tail and before.owes_bytes == edges.owed_bytes
        tail = edges.tail
        if tail and not may_hold_event(tail.head):
            tail = replace(tail, start=tail.head)
        promotions = [each for each in _of_kind(events, Promotion) if each.timeline == self.start.timeline]
        return Outline(
            timeline=self.start.timeline,
            lsn=self.start.lsn,
            segment_bytes=self.segment_bytes,
            length=self.segment_bytes if self.is_complete else self.wal_bytes,
            records=self.records,
            digest=self.digest(self.records),
            edges=self.edges,
            owed_bytes=edges.owed_bytes,
            owes_bytes=edges.owes_bytes,
            tail=tail,
            previous_lsn=edges.previous_lsn,
            last_lsn=edges.last_lsn,
            last_end_lsn=edges.last_end_lsn,
            is_foreign=is_foreign or edges.is_broken,
            commits=self._bounds(_of_kind(events, Commit)),
            restore_points=_of_kind(events, RestorePoint),
            checkpoints=_of_kind(events, Checkpoint),
            backup_ends=_of_kind(events, BackupEnd),
            parameter_changes=_of_kind(events, ParameterChange),
            database_drops=_of_kind(events, DatabaseDrop),
            new_tablespaces=_of_kind(events, NewTablespace),
            promoted_microseconds=promotions[0].microseconds if promotions else None,
            withholds_tail=is_unread and tail is not None and not self._edges.tail,
            has_unread_event=is_unread,
        )

    def commits(self, before: Outline | None) -> list[Commit]:
        """All the commits that end in the segment, in the order of the WAL."""
        plain = [
            Commit(lsn, time + EPOCH_MICROSECONDS, xid) for lsn, time, xid in struct.iter_unpack("Qqq", self._commits)
        ]
        others = _of_kind(self._events_after(before, self._edges.after(before)), Commit)
        return sorted([*plain, *others], key=lambda commit: commit.lsn)

    def _events_after(self, before: Outline | None, edges: Edges) -> list[Event]:
        """The events that end in the segment, with the one that crosses over if `before` has its start."""
        if not (edges.crossed and before) or before.withholds_tail:
            return self._events
        crossed = WalRecord(edges.crossed.lsn, edges.lead_end_lsn, edges.crossed.start)
        return [*events_of(crossed, self._major), *self._events]

    def _bounds(self, others: list[Commit]) -> Commits | None:
        times = [commit.microseconds for commit in others]
        xids, lsns = [commit.xid for commit in others], [commit.lsn for commit in others]
        if numbers := self._commits.cast("q"):
            times += [bound(numbers[1::3]) + EPOCH_MICROSECONDS for bound in (min, max)]
            xids += [min(numbers[2::3]), max(numbers[2::3])]
            lsns.append(numbers[-3] % NO_END)
        return Commits(min(times), max(times), min(xids), max(xids), max(lsns)) if times else None

    def _ends_with_switch(self, data: memoryview) -> bool:
        """Whether all that the segment holds is the last 8 or 16 bytes of a WAL switch record, which has 24."""
        lead = self._edges.lead
        if self.records or not lead or lead.missing_bytes or lead.length not in (8, 16):
            return False
        # These two bytes of a record's header are its kind and its resource manager.
        return lead.start[-8:-6] == b"\x40\0" and data[self.wal_bytes : self.wal_bytes + 8] == bytes(8)


def _of_kind(events: list[Event], kind: type[Kind]) -> list[Kind]:
    return [event for event in events if isinstance(event, kind)]
