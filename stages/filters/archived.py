"""The filter that holds up a backup without WAL until the archive in its place has that WAL."""

import time
from collections.abc import Collection
from itertools import takewhile

from bbpipe.contracts.facts import BackupEnded, BackupStarted, ClusterInfo
from bbpipe.contracts.sink import FileSink
from bbpipe.pgformats.control import parse_control
from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.lsn import WalPoint, WalRange
from bbpipe.pgformats.wal.scan import Scanner, SegmentScan
from bbpipe.pgformats.wal.walk import Outline
from bbpipe.pipeline.context import TICK_SECONDS, Context
from bbpipe.pipeline.errors import DamageError, IdentityError, RunError, spell_set
from bbpipe.repository.findings import Code, Finding
from bbpipe.repository.place import Place
from bbpipe.repository.record import LastCheckpoint
from bbpipe.repository.stores.base import Store
from bbpipe.repository.wal.archive import WalArchive
from bbpipe.repository.wal.index import Index
from bbpipe.repository.wal.ownership import is_other_wal
from bbpipe.repository.wal.taken import OTHER_WAL_HINT
from bbpipe.repository.wal.trail import Trail
from bbpipe.stages.filters.control import WatchControl
from bbpipe.stages.filters.moved_databases import require_no_moved_database
from bbpipe.stages.verdicts.late_findings import weigh_late

MAX_PAUSE_SECONDS = 2.0


class AwaitArchivedWal(WatchControl):
    """At the backup's end, waits for its WAL to be in the place's archive, and checks that it is this server's.

    The server itself waits only for its archive_command, which may store elsewhere, or may not be set at all.
    """

    def __init__(
        self, onward: FileSink, context: Context, *, backup: Store, wait_seconds: float, accepted: Collection[str]
    ) -> None:
        super().__init__(onward, context)
        self._backup = backup
        self._wait_seconds = wait_seconds
        self._accepted = accepted

    def finish(self) -> None:
        # The target syncs meanwhile, but commits only once this stage has ended.
        self.onward.finish()
        context = self.context
        cluster, started, ended = context.wait(ClusterInfo), context.wait(BackupStarted), context.wait(BackupEnded)
        if not (archive := Place(self._backup.parent()).archive_of(cluster.system_id)):
            return
        trail = self._await(archive, cluster.wal_segment_bytes, started.lsn, WalPoint(ended.timeline, ended.lsn))
        try:
            control = parse_control(self.control or b"")
        except FormatError as error:
            raise DamageError(f"the backup is damaged: {error}", "run again") from None
        if is_other_wal(trail, LastCheckpoint.of(control), WalPoint(started.timeline, started.lsn), ended.lsn):
            raise RunError(
                f"{archive.store.location} has another server's WAL where this backup's belongs", OTHER_WAL_HINT
            )
        _check_drops(trail, started.lsn, ended.lsn, cluster.major, self._accepted, context)

    def _await(self, archive: WalArchive, segment_bytes: int, start_lsn: int, end: WalPoint) -> Trail:
        deadline, pause_seconds = time.monotonic() + self._wait_seconds, TICK_SECONDS
        while True:
            index = Index(archive, segment_bytes)
            trail = Trail(index, index.history(end.timeline))
            if (lsn := trail.reach_back(start_lsn, end.lsn)) <= start_lsn:
                return trail
            if time.monotonic() > deadline:
                raise RunError(
                    f"after {self._wait_seconds:g} s, {archive.place.location} still lacks {trail.name_at(lsn - 1)}, "
                    "without which this backup cannot be restored",
                    "check that the server archives there, with `bbpipe doctor`, or raise archive.wait_seconds; "
                    "for a standby's backup, the primary must finish that segment",
                )
            if pause_seconds == MAX_PAUSE_SECONDS:
                self.context.notice(f"waiting for the backup's WAL to reach {archive.place.location}")
            self._pause(pause_seconds)
            pause_seconds = min(2 * pause_seconds, MAX_PAUSE_SECONDS)

    def _pause(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        self.context.wait_until(lambda: time.monotonic() > until)


def _check_drops(
    trail: Trail, start_lsn: int, end_lsn: int, major: int, accepted: Collection[str], context: Context
) -> None:
    """Look for moved databases. A move ends with a drop, which outlines show, so without one no segment is read."""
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
