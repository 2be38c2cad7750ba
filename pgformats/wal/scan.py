"""Checks the pages and records of one WAL segment.

A scan needs no other segment, so any reader can take any segment. A record that crosses segments is reported in parts,
which the caller joins and checks.
"""

import struct

import msgspec
from fastcrc import crc32

from bbpipe.pgformats.versions import MAJORS_BY_WAL_MAGIC
from bbpipe.pgformats.wal.database_copies import DATABASE_MANAGER, RECORD_START_BYTES
from bbpipe.pgformats.wal.records import CHECKSUM_AT, INFO_AT, MANAGER_AT, RECORD_HEADER_BYTES
from bbpipe.pipeline._native import skip_wal_records

MAX_FAULTS = 16
"""The most faults that a scan lists. Any further fault widens the last one."""

_PAGE_HEADER, _LONG_HEADER = struct.Struct("<HHIQI4x"), struct.Struct("<H22xQII")
_CONTINUES, _IS_LONG, _IS_REMOVABLE, _OVERWRITES = 1, 2, 4, 8
PAGE_SIZES = [1 << bits for bits in range(10, 17)]
_SWITCH = 0x40
_ZEROS_BYTES = 1 << 20


class Part(msgspec.Struct, gc=False):
    """A stretch of one WAL record. It keeps only its first bytes and a running CRC, so its size is fixed."""

    lsn: int
    missing_bytes: int
    """How many bytes of the record come after this part."""
    start: bytes = b""
    """The first bytes of the part, up to `RECORD_START_BYTES`."""
    crc: int = 0
    """The CRC of the bytes after `head`."""
    length: int = 0

    @property
    def head(self) -> bytes:
        """The first bytes of the part, up to the size of a record's header."""
        return self.start[:RECORD_HEADER_BYTES]

    def add(self, view: bytes | memoryview) -> None:
        if self.length < RECORD_START_BYTES:
            self.start += view[: RECORD_START_BYTES - self.length]
        self.crc = crc32.iscsi(view[max(0, RECORD_HEADER_BYTES - self.length) :], self.crc)
        self.length += len(view)
        self.missing_bytes -= len(view)

    def joined(self, later: "Part") -> "Part":
        """A new part that consists of this one and then `later`."""
        whole = msgspec.structs.replace(self)
        count, blank = later.length - len(later.head), 0
        whole.add(later.head)
        # The bytes of `later` after its head are gone, and only their CRC is left. But a CRC is linear: add zeros in
        # their place, and then XOR the CRC of those zeros out and the CRC of the real bytes in.
        for done in range(0, count, _ZEROS_BYTES):
            whole.add(zeros := bytes(min(_ZEROS_BYTES, count - done)))
            blank = crc32.iscsi(zeros, blank)
        whole.crc ^= blank ^ later.crc
        whole.start = (self.start + later.start)[:RECORD_START_BYTES]
        return whole

    def is_intact(self) -> bool:
        return crc32.iscsi(self.head[:CHECKSUM_AT], self.crc) == int.from_bytes(self.head[CHECKSUM_AT:], "little")

    def is_about_database(self) -> bool:
        return self.head[MANAGER_AT] == DATABASE_MANAGER

    def is_switch(self) -> bool:
        """Whether this is a WAL switch record, after which the rest of the segment is padding."""
        return self.length == RECORD_HEADER_BYTES and self.head[INFO_AT] & 0xF0 == _SWITCH and not self.head[MANAGER_AT]


class SegmentScan(msgspec.Struct, omit_defaults=True):
    size: int
    system_id: int | None = None
    faults: list[tuple[int, int]] = []
    """The ranges of LSNs that are not valid WAL. Whatever lies past the end of the WAL shows up here too."""
    overwrites: bool = False
    """The record that the previous segment left unfinished was lost in a crash, and the server wrote over its rest."""
    lead: Part | None = None
    """This segment's part of a record that began in an earlier segment."""
    tail: Part | None = None
    """This segment's part of a record that begins here and continues in the next segment."""
    database_records: list[Part] = []


class Scanner:
    """Scans one segment, which may be split anywhere. After a fault it goes on at the next page.

    A server reads nothing of a segment whose first page has a bad header, so that fault covers the whole segment.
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
        """Check the long header of the first page, and learn the size of the pages from it."""
        self._magic, system_id, size, self._page_bytes = _LONG_HEADER.unpack(self._held)
        if self._magic in MAJORS_BY_WAL_MAGIC and size == self._scan.size and self._page_bytes in PAGE_SIZES:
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
        """Check the records on a page. The data at `offset` is the last `count` bytes of a record that began earlier.

        `count` may be 0, and may reach past the end of the page.
        """
        while True:
            if record := self._record:
                record.add(page[offset : offset + count])
                if record.missing_bytes:
                    return None
                if record is not self._scan.lead:
                    if not record.is_intact():
                        return self._give_up_record()
                    self._is_done = record.is_switch()
                    if record.is_about_database():
                        self._scan.database_records.append(record)
                self._record = None
            offset = skip_wal_records(page, offset + count + -count % 8)
            if offset >= len(page) or self._is_done:
                return None
            count = int.from_bytes(page[offset : offset + 4], "little")
            self._record = Part(lsn + offset, count)
            if count < RECORD_HEADER_BYTES:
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
