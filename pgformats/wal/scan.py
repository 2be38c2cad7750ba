"""Checks a WAL segment that streams past, and may be damaged anywhere.

A scan needs no other segment, so any process can take any segment. `SegmentScan.after` joins the scans later.
"""

import msgspec

from bbpipe.pgformats.wal.edges import Edges
from bbpipe.pgformats.wal.reader import Reader, Stop, fates
from bbpipe.pgformats.wal.records import DATABASE_KINDS, SWITCH, WalRecord, kind_of

MAX_FAULTS = 16
"""The most faults that a scan lists. Any further fault widens the last one."""

_FATES = fates(DATABASE_KINDS)


class SegmentScan(msgspec.Struct, omit_defaults=True):
    size: int
    system_id: int | None = None
    faults: list[tuple[int, int]] = []
    """The ranges of LSNs that are not valid WAL. Whatever lies past the end of the WAL shows up here too."""
    edges: Edges = Edges()
    database_records: list[WalRecord] = []

    def after(self, before: "SegmentScan | None") -> "SegmentScan":
        """This scan, with what the record shows that crosses over from the segment `before`."""
        edges = self.edges.after(before.edges if before else None)
        scan = msgspec.structs.replace(self, edges=edges)
        if (record := edges.crossed) and kind_of(record.head) == SWITCH:
            # The rest of a segment after a switch record is not WAL.
            scan.faults = []
        elif record and kind_of(record.head) in DATABASE_KINDS:
            scan.database_records = [WalRecord(record.lsn, edges.lead_end_lsn, record.start), *self.database_records]
        return scan


class Scanner:
    """Scans one segment, which may be split anywhere. After a fault it goes on at the next page."""

    def __init__(self, timeline: int, lsn: int, size: int) -> None:
        self._scan = SegmentScan(size)
        self._lsn = lsn
        self._reader = Reader(lsn, _FATES, timeline, size)

    def feed(self, view: memoryview) -> None:
        if self._reader.loop.lsn == self._lsn + self._scan.size:
            return  # This is the padding after a WAL switch.
        for stretch in self._reader.feed(view):
            self._scan.database_records += stretch.records
            if stretch.stop == Stop.FAULT:
                self._add_fault(self._reader.loop.fault_lsn, self._reader.loop.fault_end_lsn)

    def finish(self) -> SegmentScan:
        scan = self._scan
        if scan.faults and scan.faults[0][0] == self._lsn:
            # A server reads nothing of a segment whose first page has a bad header.
            return SegmentScan(scan.size, faults=[(self._lsn, self._lsn + scan.size)])
        scan.system_id, scan.edges = self._reader.loop.system_id, self._reader.edges
        return scan

    def _add_fault(self, low: int, high: int) -> None:
        faults = self._scan.faults
        if faults and (faults[-1][1] == low or len(faults) == MAX_FAULTS):
            low = faults.pop()[0]
        faults.append((low, high))
