"""Looks for moved databases in the archived WAL of a backup that has no WAL of its own."""

from collections.abc import Collection
from itertools import takewhile

from bbpipe.pgformats.lsn import WalRange
from bbpipe.pgformats.wal.scan import Scanner, SegmentScan
from bbpipe.pgformats.wal.walk import Outline
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import IdentityError, RunError, spell_set
from bbpipe.repository.findings import Code, Finding
from bbpipe.repository.wal.archive import WalArchive
from bbpipe.repository.wal.trail import Trail
from bbpipe.stages.filters.moved_databases import require_no_moved_database
from bbpipe.stages.verdicts.late_findings import weigh_late


def check_archived_drops(
    trail: Trail, start_lsn: int, end_lsn: int, major: int, accepted: Collection[str], context: Context
) -> None:
    """A move ends with the drop of the old folder, which outlines show. So without a drop, no segment is read."""
    outlines = list(takewhile(lambda outline: outline.lsn < end_lsn, trail.forward(start_lsn)))
    if not any(start_lsn <= drop.lsn < end_lsn for outline in outlines for drop in outline.database_drops):
        return
    scans = {}
    try:
        for outline in outlines:
            context.check()
            scans[outline.name] = _scan(trail.index.archive, outline)
    except IdentityError:
        finding = Finding(
            Code.MAY_LACK_ROWS,
            "a database was dropped or moved during the backup, and the archived WAL that says which is encrypted",
            "recovery may not be able to rebuild one that was moved; "
            f"run again, or {spell_set('wal.method', 'stream')}",
            if_accepted="finish the backup all the same",
        )
        weigh_late(finding, accepted, context)
        return
    ranges = [
        WalRange(outline.timeline, max(start_lsn, outline.lsn), min(end_lsn, outline.end_lsn)) for outline in outlines
    ]
    require_no_moved_database(ranges, trail.segment_bytes, major, scans)


def _scan(archive: WalArchive, outline: Outline) -> SegmentScan:
    def scan_object(name: str) -> SegmentScan:
        scanner = Scanner(outline.timeline, outline.lsn, outline.segment_bytes)
        for piece in archive.content(name):
            scanner.feed(memoryview(piece))
        return scanner.finish()

    if not (scan := archive.from_fullest(outline.name, scan_object)):
        raise RunError(f"{archive.location_of(outline.name)} has just been removed", "run again")
    return scan
