"""The reader finds the records that were written, however its input is split, and no check of recovery's is missing."""

import random
import struct

import pytest

from bbpipe.pgformats.checksums import digest_of
from bbpipe.pgformats.lsn import WalRange, format_lsn
from bbpipe.pgformats.wal import segment_name
from bbpipe.pgformats.wal.reader import Reader, Stop, read_records
from bbpipe.pgformats.wal.records import WalRecord
from bbpipe.pgformats.wal.scan import Scanner
from bbpipe.stages.filters.wal_check import wal_findings

PAGE, SEGMENT, SYSTEM_ID = 1024, 2048, 7
FIRST_LSN = 1 << 20
# The magic, the flag of a page that overwrites a record, and the flags that mean nothing to recovery.
OF_18, OF_19 = (0xD118, 8, 4), (0xD122, 4, 0)
SWITCH, DATABASE = (0x40, 0), (0x20, 4)


class Wal:
    """Writes WAL as a server does, but with small pages and segments."""

    def __init__(self, version=OF_18):
        self.magic, self.overwrites, self.hints = version
        self.data, self.records, self.flags = bytearray(), [], 0

    @property
    def lsn(self):
        return FIRST_LSN + len(self.data)

    def add(self, length, kind=(0, 10), previous_lsn=None, *, is_cut_off=False):
        previous_lsn = previous_lsn or (self.records[-1].lsn if self.records else 8)
        header = struct.pack("<IIQBB2x", length, 9, previous_lsn, *kind)
        body = random.Random(length).randbytes(length - 24)
        record = rest = header + digest_of("crc32c", body + header) + body
        self._begin_page(0)
        lsn = self.lsn
        while rest:
            count = -len(self.data) % PAGE
            self.data += rest[:count]
            if (rest := rest[count:]) and is_cut_off:
                self.flags = self.overwrites
                return self
            if rest:
                self._begin_page(len(rest))
        self.data += bytes(-len(self.data) % 8)
        self.records.append(WalRecord(lsn, self.lsn, record))
        return self.padded() if kind == SWITCH else self

    def leave(self, count):
        """Write one record, up to that many bytes before the end of the page."""
        self._begin_page(0)
        return self.add(-len(self.data) % PAGE - count)

    def padded(self):
        self.data += bytes(-len(self.data) % SEGMENT)
        return self

    def _begin_page(self, owed_bytes):
        if not len(self.data) % PAGE:
            is_first = not len(self.data) % SEGMENT
            flags, self.flags = self.flags | self.hints | (1 if owed_bytes else 0) | (2 if is_first else 0), 0
            self.data += struct.pack("<HHIQI4x", self.magic, flags, 2, self.lsn, owed_bytes)
            if is_first:
                self.data += struct.pack("<QII", SYSTEM_ID, SEGMENT, PAGE)


def eventful(version=OF_18):
    """It has headers that cross pages, a record that crosses segments, crashes, and a switch that crosses a segment."""
    wal = Wal(version).add(25).leave(8).add(300, DATABASE).leave(16).add(2500).add(31)
    wal.add(2000, is_cut_off=True).add(42).add(2000, is_cut_off=True).add(42)
    return wal.leave(0).leave(16).add(24, SWITCH).add(77).add(24, SWITCH).add(50).padded()


def read(*pieces):
    """The records, and where the faults begin."""
    reader, records, faults = Reader(FIRST_LSN, timeline=2), [], []
    for piece in pieces:
        for stretch in reader.feed(memoryview(piece)):
            records += stretch.records
            if stretch.stop == Stop.FAULT:
                faults.append(reader.loop.fault_lsn)
    return records, faults


def scans_of(data):
    scans = {}
    for offset in range(0, len(data), SEGMENT):
        scanner = Scanner(2, FIRST_LSN + offset, SEGMENT)
        scanner.feed(memoryview(data)[offset : offset + SEGMENT])
        scans[segment_name(2, FIRST_LSN + offset, SEGMENT)] = scanner.finish()
    return scans


def findings(wal):
    span = WalRange(2, wal.records[0].lsn, wal.records[-1].end_lsn)
    return wal_findings([span], SEGMENT, SYSTEM_ID, scans_of(wal.data))


@pytest.mark.parametrize("version", [OF_18, OF_19])
def test_native_reader_finds_the_same_wherever_the_wal_is_split(version):
    wal = eventful(version)
    data = bytes(wal.data)
    records, faults = whole = read(data)
    assert records == wal.records
    assert faults[0] == wal.records[-1].end_lsn
    assert findings(wal) == []
    assert read(*(data[offset : offset + 1] for offset in range(len(data)))) == whole
    for offset in range(len(data)):
        assert read(data[:offset], data[offset:]) == whole, offset


def test_native_reader_starts_at_any_page():
    wal = Wal().add(25)
    for length in range(100, 9000, 1700):
        wal.add(length)
    data = bytes(wal.data)
    for offset in range(0, len(data), 8192):
        expected = [record for record in wal.records if record.lsn >= FIRST_LSN + offset]
        assert list(read_records(data[offset:], FIRST_LSN + offset)) == expected


def test_native_reader_gives_no_damaged_record_and_scans_apart_notice_what_it_does():
    wal, chance = eventful(), random.Random(1)
    end_lsn = wal.records[-1].end_lsn
    # Each byte of the headers of pages and records, and a few of the others.
    starts = [*range(0, end_lsn - FIRST_LSN, PAGE), *(record.lsn - FIRST_LSN for record in wal.records)]
    for offset in [start + step for start in starts for step in (*range(40), chance.randrange(PAGE))]:
        bit = 1 << chance.randrange(8)
        wal.data[offset] ^= bit
        cut = chance.randrange(len(wal.data))
        records, faults = read(wal.data[:cut], wal.data[cut:])
        assert (records, faults) == read(wal.data), offset
        assert {record.data for record in records} <= {record.data for record in wal.records}, offset
        is_noticed = any(lsn < end_lsn for lsn in faults)
        assert is_noticed or records == wal.records, offset
        # Only the joining of scans minds a segment that claims to overwrite a record where none was open.
        assert bool(findings(wal)) == is_noticed or (bit == wal.overwrites and offset % SEGMENT == 2), offset
        wal.data[offset] ^= bit


@pytest.mark.parametrize(
    ("at", "field", "value"),
    [(0, "<H", 0xD116), (2, "<H", 1), (2, "<H", 2), (2, "<H", 16), (4, "<I", 1), (4, "<I", 3), (8, "<Q", PAGE)],
    ids=["magic", "continues nothing", "long", "unknown flag", "earlier timeline", "later timeline", "address"],
)
def test_native_reader_refuses_a_page_with_a_wrong_header(at, field, value):
    wal = Wal().leave(0).add(50)
    struct.pack_into("<I", wal.data, PAGE + 16, 8)
    assert read(wal.data) == (wal.records, [])
    struct.pack_into(field, wal.data, PAGE + at, value)
    assert read(wal.data) == (wal.records[:1], [FIRST_LSN + PAGE])


@pytest.mark.parametrize("pages", [1, 2], ids=["in a segment", "between segments"])
def test_intact_record_of_another_history_is_damage(pages):
    wal = Wal()
    for _ in range(pages):
        wal.leave(0)
    wal.add(50, previous_lsn=FIRST_LSN + 48).padded()
    assert read(wal.data)[0] == wal.records[:-1]
    [finding] = findings(wal)
    assert finding.endswith(format_lsn(wal.records[1].lsn))


@pytest.mark.parametrize(("version", "flag"), [(OF_18, 4), (OF_19, 8)])
def test_overwrite_flag_of_another_version_is_damage(version, flag):
    wal = Wal((version[0], flag, 0)).add(50).add(2000, is_cut_off=True).add(42).padded()
    assert len(findings(wal)) == 1


def test_database_record_that_crosses_segments_is_found_once():
    wal = Wal().leave(0).leave(16).add(40, DATABASE).padded()
    first, second = scans_of(wal.data).values()
    assert first.database_records == second.database_records == []
    assert second.after(first).database_records == wal.records[-1:]
