"""Checks that a backup holds the WAL that its recovery needs. No manifest covers that, but each record has a CRC."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

from bbpipe.contracts.facts import ClusterInfo
from bbpipe.contracts.news import NeededWal, News
from bbpipe.contracts.sink import FileSink, Filter
from bbpipe.pgformats.archives import Entry
from bbpipe.pgformats.lsn import WalRange, format_lsn
from bbpipe.pgformats.wal import NO_END, SEGMENT_SIZES, parse_segment_name, segments_of
from bbpipe.pgformats.wal.scan import Scanner, SegmentScan
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import DamageError
from bbpipe.stages.filters.moved_databases import require_no_moved_database

MAX_LISTED_SEGMENTS = 20
SOURCE_HINT = (
    "suspect the network, memory or the source's pg_wal, and run again; for encrypted WAL, set wal.verify = false"
)

_SEGMENT_PATH = re.compile(rb"pg_wal/([0-9A-F]{24})")


class WatchWal(Filter):
    """Notes the size of each segment that passes. If it `verifies`, it also checks the segment's records."""

    def __init__(self, onward: FileSink, context: Context, *, verifies: bool) -> None:
        super().__init__(onward, context)
        self.scans: dict[str, SegmentScan] = {}
        self.ranges: Sequence[WalRange] = ()
        """The WAL that is needed, as far as the source has said."""
        self._verifies = verifies
        self._name = ""
        self._scanner: Scanner | None = None

    def open(self, entry: Entry) -> None:
        if match := _SEGMENT_PATH.fullmatch(entry.manifest_path):
            self._name = match[1].decode()
            self.scans[self._name] = SegmentScan(entry.size)
            start = parse_segment_name(self._name, entry.size)
            if self._verifies and entry.size in SEGMENT_SIZES and start.lsn + entry.size < NO_END:
                self._scanner = Scanner(start.timeline, start.lsn, entry.size)
        self.onward.open(entry)

    def write(self, pieces: list[memoryview]) -> None:
        if self._scanner:
            for piece in pieces:
                self._scanner.feed(piece)
        self.onward.write(pieces)

    def close(self) -> None:
        if self._scanner:
            self.scans[self._name], self._scanner = self._scanner.finish(), None
        self.onward.close()

    def tell(self, news: News) -> None:
        if isinstance(news, NeededWal):
            self.ranges = news.ranges
        self.onward.tell(news)


class RequireWal(WatchWal):
    """Fails the backup of a running server, when it finishes, unless all of the `NeededWal` has passed intact.

    It also fails if that WAL copies a database's folder which the backup may lack.
    """

    def finish(self) -> None:
        assert self.ranges, "the source must say which WAL is needed"
        cluster = self.context.wait(ClusterInfo)
        if findings := wal_findings(self.ranges, cluster.wal_segment_bytes, cluster.system_id, self.scans):
            raise DamageError(findings[0], SOURCE_HINT)
        require_no_moved_database(self.ranges, cluster.wal_segment_bytes, cluster.major, self.scans)
        self.onward.finish()


def wal_findings(
    ranges: Sequence[WalRange], segment_bytes: int, system_id: int, scans: Mapping[str, SegmentScan]
) -> list[str]:
    """What is missing or damaged in the WAL of `ranges`, given the scan of each segment by its name."""
    if not ranges:
        return []
    troubles = _troubles(ranges, segment_bytes, system_id, scans)
    findings = [f"WAL segment {name} {trouble}" for name, trouble in islice(troubles, MAX_LISTED_SEGMENTS)]
    if any(troubles):
        findings.append("and there is more wrong with the WAL")
    return findings


def _troubles(
    ranges: Sequence[WalRange], segment_bytes: int, system_id: int, scans: Mapping[str, SegmentScan]
) -> Iterator[tuple[str, str]]:
    """Yield each faulty segment's name, and what is wrong. A record that crosses segments is joined and checked."""
    start, end = min(span.start_lsn for span in ranges), max(span.end_lsn for span in ranges)
    # The segment before, if the backup needs the record with which it ends, and where that record begins.
    before: SegmentScan | None = None
    home, last_lsn = "", 0
    for name in segments_of(ranges, segment_bytes):
        scan = scans.get(name)
        if not scan or scan.size != segment_bytes or scan.system_id not in (None, system_id):
            before = None
            if not scan:
                yield name, "is missing"
            elif scan.size != segment_bytes:
                yield name, "has the wrong size"
            else:
                yield name, "is of another cluster"
            continue
        scan = scan.after(before)
        if faults := [max(low, start) for low, high in scan.faults if low < end and high > start]:
            yield name, _damaged(faults[0])
        elif scan.edges.is_broken:
            yield home, _damaged(last_lsn)
        ending_lsn = scan.edges.tail.lsn if scan.edges.tail else scan.edges.last_lsn or 0
        if ending_lsn != last_lsn:
            home, last_lsn = name, ending_lsn
        before = scan if not faults and start <= last_lsn < end else None
    if before and before.edges.tail:
        yield home, _damaged(last_lsn)


def _damaged(lsn: int) -> str:
    return f"is damaged at or soon after {format_lsn(lsn)}"
