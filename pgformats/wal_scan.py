"""Checks the pages and records of one WAL segment. It needs no other, so any reader can take any segment."""

import struct

import msgspec
from fastcrc import crc32

from bbpipe.pipeline._native import skip_wal_records

MAX_FAULTS = 16
"""Further ones merge with the last."""

_MAGICS = (0xD106, 0xD10D, 0xD110, 0xD113, 0xD116, 0xD118)
"""Of PostgreSQL 13 to 18."""
_PAGE_HEADER, _LONG_HEADER = struct.Struct("<HHIQI4x"), struct.Struct("<H22xQII")
_CONTINUES, _IS_LONG, _IS_REMOVABLE, _OVERWRITES = 1, 2, 4, 8
_PAGE_SIZES = [1 << bits for bits in range(10, 17)]
_RECORD_HEADER_BYTES, _CHECKSUM_AT = 24, 20
_SWITCH = 0x40
_ZEROS_BYTES = 1 << 20


class Part(msgspec.Struct, gc=False):
    """Some of a record, in a fixed size."""

    lsn: int
    missing_bytes: int
    head: bytes = b""
    """As much as a record's header takes."""
    crc: int = 0
    """Of the rest."""
    length: int = 0

    def add(self, view: bytes | memoryview) -> None:
        self.length += len(view)
        self.missing_bytes -= len(view)
        if room := _RECORD_HEADER_BYTES - len(self.head):
            self.head, view = self.head + view[:room], view[room:]
        self.crc = crc32.iscsi(view, self.crc)

    def joined(self, later: "Part") -> "Part":
        whole = msgspec.structs.replace(self)
        count, blank = later.length - len(later.head), 0
        whole.add(later.head)
        # A CRC is linear, so zeros can stand in for bytes whose own CRC is known.
        for done in range(0, count, _ZEROS_BYTES):
            whole.add(zeros := bytes(min(_ZEROS_BYTES, count - done)))
            blank = crc32.iscsi(zeros, blank)
        whole.crc ^= blank ^ later.crc
        return whole

    def is_intact(self) -> bool:
        return crc32.iscsi(self.head[:_CHECKSUM_AT], self.crc) == int.from_bytes(self.head[_CHECKSUM_AT:], "little")

    def is_switch(self) -> bool:
        """After such a record, the rest of the segment is padding."""
        return self.length == _RECORD_HEADER_BYTES and self.head[16] & 0xF0 == _SWITCH and not self.head[17]


class SegmentScan(msgspec.Struct, omit_defaults=True):
    size: int
    system_id: int | None = None
    faults: list[tuple[int, int]] = []
    """Ranges of LSNs that are not valid WAL. So is all that lies past the end of the WAL."""
    overwrites: bool = False
    """The record that the segment before left open was lost in a crash."""
    lead: Part | None = None
    """Its share of a record that began before it."""
    tail: Part | None = None
    """A record that begins in it, and goes on after it."""


class Scanner:
    """Takes the segment split anywhere. After a fault it goes on at the next page.

    A server reads nothing of a segment whose first page has a bad header, so that fault covers all of it.
    """

    def __init__(self, timeline: int, lsn: int, size: int) -> None:
        self._scan = SegmentScan(size)
        self._timeline = timeline
        self._first_lsn = self._lsn = lsn
        self._least_timeline = 1
        self._magic = 0
        self._page_bytes = _LONG_HEADER.size
        self._held = b""
        self._record: Part | None = None
        self._is_done = False

    def feed(self, view: memoryview) -> None:
        while view and not self._is_done:
            count = self._page_bytes - len(self._held)
            piece, view = view[:count], view[count:]
            if len(piece) < count:
                self._held += piece
            elif not self._magic:
                self._held += piece
                self._begin()
            else:
                self._take_page(memoryview(self._held + piece) if self._held else piece)
                self._held = b""

    def finish(self) -> SegmentScan:
        self._scan.tail = None if self._record is self._scan.lead else self._record
        return self._scan

    def _begin(self) -> None:
        self._magic, system_id, size, self._page_bytes = _LONG_HEADER.unpack(self._held)
        if self._magic in _MAGICS and size == self._scan.size and self._page_bytes in _PAGE_SIZES:
            self._scan.system_id = system_id
        else:
            self._fault(self._lsn, self._lsn + self._scan.size)
            self._is_done = True

    def _take_page(self, page: memoryview) -> None:
        lsn, self._lsn = self._lsn, self._lsn + len(page)
        is_first = lsn == self._first_lsn
        magic, flags, timeline, address, owed_bytes = _PAGE_HEADER.unpack_from(page)
        kind = flags & ~_IS_REMOVABLE
        if is_first:
            # Only the first page has a long header. If the flag is wrong for the page, it ends up set in `kind`.
            kind ^= _IS_LONG
        if not (
            (magic, address) == (self._magic, lsn)
            and self._least_timeline <= timeline <= self._timeline
            and (kind in (0, _OVERWRITES) or (kind == _CONTINUES and owed_bytes))
        ):
            self._give_up_record()
            self._fault(lsn, lsn + self._scan.size if is_first else self._lsn)
            self._is_done = is_first
            return
        self._least_timeline = timeline
        if kind != _CONTINUES:
            owed_bytes = 0
        if kind == _OVERWRITES:
            # The open record was lost in a crash. The scan reports that if the record began in an earlier segment.
            if self._record is self._scan.lead and (is_first or self._record):
                self._scan.overwrites = True
            self._record = None
        elif is_first and owed_bytes:
            self._record = self._scan.lead = Part(lsn, owed_bytes)
        elif self._record and self._record.missing_bytes != owed_bytes:
            self._give_up_record()
        self._take_records(page, lsn, (_LONG_HEADER if is_first else _PAGE_HEADER).size, owed_bytes)

    def _take_records(self, page: memoryview, lsn: int, offset: int, count: int) -> None:
        """The page starts with the last `count` bytes of a record."""
        while True:
            if record := self._record:
                record.add(page[offset : offset + count])
                if record.missing_bytes:
                    return None
                if record is not self._scan.lead:
                    if not record.is_intact():
                        return self._give_up_record()
                    self._is_done = record.is_switch()
                self._record = None
            offset = skip_wal_records(page, offset + count + -count % 8)
            if offset >= len(page) or self._is_done:
                return None
            count = int.from_bytes(page[offset : offset + 4], "little")
            self._record = Part(lsn + offset, count)
            if count < _RECORD_HEADER_BYTES:
                return self._give_up_record()

    def _give_up_record(self) -> None:
        if record := self._record:
            self._record = None
            self._fault(record.lsn, record.lsn + 1)

    def _fault(self, low: int, high: int) -> None:
        faults = self._scan.faults
        if faults and (faults[-1][1] == low or len(faults) == MAX_FAULTS):
            low = faults.pop()[0]
        faults.append((low, high))
