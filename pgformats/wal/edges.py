"""Joins segments that were read apart, in any order or by different processes."""

from typing import NamedTuple, Protocol

import msgspec
from fastcrc import crc32

from bbpipe.pgformats.wal.records import CHECKSUM_AT, RECORD_HEADER_BYTES

_START_BYTES = 256
"""How much of a part is kept. It has room for the drop of a database that was in over 50 tablespaces."""
_ZEROS_BYTES = 1 << 20


class Part(msgspec.Struct, frozen=True, gc=False):
    """A stretch of one WAL record. It keeps only its first bytes and a running CRC, so its size is fixed."""

    lsn: int
    missing_bytes: int
    """How many bytes of the record come after this part."""
    start: bytes = b""
    crc: int = 0
    """The CRC of the bytes after `head`."""
    length: int = 0

    @property
    def head(self) -> bytes:
        """The first bytes of the part, up to the size of a record's header."""
        return self.start[:RECORD_HEADER_BYTES]

    def joined(self, later: "Part") -> "Part":
        """A new part that consists of this one and then `later`."""
        crc = crc32.iscsi(later.head[max(0, RECORD_HEADER_BYTES - self.length) :], self.crc)
        count, blank = later.length - len(later.head), 0
        # The bytes of `later` after its head are gone, and only their CRC is left. But a CRC is linear: add zeros in
        # their place, and then XOR the CRC of those zeros out and the CRC of the real bytes in.
        for done in range(0, count, _ZEROS_BYTES):
            zeros = bytes(min(_ZEROS_BYTES, count - done))
            crc, blank = crc32.iscsi(zeros, crc), crc32.iscsi(zeros, blank)
        start = (self.start + later.start)[:_START_BYTES]
        return Part(self.lsn, later.missing_bytes, start, crc ^ blank ^ later.crc, self.length + later.length)

    def is_intact(self) -> bool:
        return crc32.iscsi(self.head[:CHECKSUM_AT], self.crc) == int.from_bytes(self.head[CHECKSUM_AT:], "little")


class SegmentEnding(Protocol):
    """How a segment ends. Its `Edges` say so, and so does its outline."""

    @property
    def owes_bytes(self) -> int: ...
    @property
    def tail(self) -> Part | None: ...
    @property
    def last_lsn(self) -> int | None: ...


def goes_on_from(before: SegmentEnding, owed_bytes: int | None, previous_lsn: int | None) -> bool:
    """Whether a segment that begins so goes on from the one before, as far as the positions of the records show."""
    is_lost = owed_bytes is None and before.owes_bytes > 0
    if not is_lost and owed_bytes != before.owes_bytes:
        return False
    expected_lsn = before.last_lsn
    if owed_bytes:
        expected_lsn = before.tail.lsn if before.tail else None
    return expected_lsn is None or previous_lsn is None or previous_lsn == expected_lsn


class Edges(NamedTuple):
    """How a segment begins and ends. The fields that `Outline` has too are described there."""

    owed_bytes: int | None = 0
    lead: Part | None = None
    """This segment's part of a record that began in an earlier segment."""
    lead_end_lsn: int = 0
    lost_bytes: int = 0
    """How many bytes the first page says are owed, if a later page overwrites that record."""
    tail: Part | None = None
    previous_lsn: int | None = None
    last_lsn: int | None = None
    last_end_lsn: int | None = None
    crossed: Part | None = None
    """The intact record that began in an earlier segment and ends in this one. Only `after` finds it."""
    is_broken: bool = False
    """Whether `after` found that the segment does not go on from the one before."""

    @property
    def owes_bytes(self) -> int:
        return next((part.missing_bytes for part in (self.tail, self.lead) if part), 0)

    def after(self, before: SegmentEnding | None) -> "Edges":
        """These edges, with what the segment `before` adds to them. Without it, the lead stays unchecked."""
        if not before:
            return self
        fits = goes_on_from(before, self.owed_bytes, self.previous_lsn) and self.lost_bytes in (0, before.owes_bytes)
        edges = self._replace(is_broken=not fits)
        if not (before.tail and self.lead and before.tail.missing_bytes == self.owed_bytes):
            return edges
        record = before.tail.joined(self.lead)
        if record.missing_bytes:
            return edges._replace(tail=self.tail or record)
        if self.last_lsn is None:
            edges = edges._replace(last_lsn=record.lsn, last_end_lsn=self.lead_end_lsn)
        return edges._replace(crossed=record) if record.is_intact() else edges._replace(is_broken=True)
