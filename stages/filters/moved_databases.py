"""Looks in a backup's WAL for databases that recovery would rebuild from files which the backup may lack."""

from collections.abc import Iterator, Mapping, Sequence

from bbpipe.pgformats.lsn import WalRange
from bbpipe.pgformats.wal import segments_of
from bbpipe.pgformats.wal.database_copies import unrecoverable_databases
from bbpipe.pgformats.wal.records import WalRecord
from bbpipe.pgformats.wal.scan import SegmentScan
from bbpipe.pipeline.errors import TransientError


def moved_database(
    ranges: Sequence[WalRange], segment_bytes: int, major: int, scans: Mapping[str, SegmentScan]
) -> str | None:
    """Describe the first such database, given the scan of each segment of `ranges`, which must all be sound."""
    if not (ranges and (lost := unrecoverable_databases(_database_records(ranges, segment_bytes, scans), major))):
        return None
    return (
        f"the database with OID {lost[0]} was moved to another tablespace during the backup, or copied from "
        "one that was then dropped, so recovery may not be able to rebuild it"
    )


def require_no_moved_database(
    ranges: Sequence[WalRange], segment_bytes: int, major: int, scans: Mapping[str, SegmentScan]
) -> None:
    """For the backup of a running server, which can simply be taken again."""
    if message := moved_database(ranges, segment_bytes, major, scans):
        raise TransientError(message, "run again")


def _database_records(
    ranges: Sequence[WalRange], segment_bytes: int, scans: Mapping[str, SegmentScan]
) -> Iterator[WalRecord]:
    """The records that make or drop a database's folder, in WAL that has no findings."""
    start, end = min(span.start_lsn for span in ranges), max(span.end_lsn for span in ranges)
    scan = None
    for name in segments_of(ranges, segment_bytes):
        scan = scans[name].after(scan)
        yield from (record for record in scan.database_records if start <= record.lsn < end)
