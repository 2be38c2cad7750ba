"""Describes a cluster's WAL archive along the way that a restore would take, and judges whether it is current."""

import math
from collections.abc import Sequence

from bbpipe.operations.results import ArchiveStatus, ClusterStatus, ListedGap, RecoveryWindow
from bbpipe.operations.status.model import Demands
from bbpipe.pgformats.wal.events import MICROSECONDS
from bbpipe.pipeline.errors import Problem
from bbpipe.pipeline.quantities import format_age
from bbpipe.repository.known_backup import KnownBackup
from bbpipe.repository.recovery.model import Recovery
from bbpipe.repository.recovery.windows import gaps_along, windows_along
from bbpipe.repository.wal.trail import Trail

_ARCHIVER_HINT = "look at pg_stat_archiver and the server's log, or at the archive service"


def assess_archive(
    recovery: Recovery, good: Sequence[KnownBackup], status: ClusterStatus, demands: Demands, *, has_older: bool
) -> None:
    """Add the archive's state and the recovery window to `status`. Nothing before the oldest of `good` is looked at."""
    cluster, way = recovery.cluster, recovery.route.way if recovery.route else None
    assert cluster.archive
    location = cluster.archive.store.location
    status.archive = ArchiveStatus(location=location)
    index, last = cluster.index, None
    if index:
        trail = Trail(index, way.trail.history if way else index.history(index.timelines[-1]))
        last = next(trail.newest_first(), None)
    if not last:
        status.problems.append(Problem("the archive has no WAL of the timeline in use", _ARCHIVER_HINT))
        return
    lowest_lsn = min((each.start.lsn for each in good if each.start), default=trail.index.end_of(last))
    gaps = [gap for gap in gaps_along(trail, good, lowest_lsn) if gap.follows_backup]
    last_stored = demands.moment(last.item.modified_seconds)
    listed = [ListedGap(gap.first_segment, gap.last_segment) for gap in gaps]
    status.archive = ArchiveStatus(location=location, last_stored=last_stored, gaps=listed)
    if recovery.route and not recovery.route.reach.is_short:
        hint = "no recovery can stop in it or pass through it; the last backup is not affected"
        status.warnings += [Problem(f"the archive lacks {gap}", hint) for gap in gaps]
    if windows := list(windows_along(trail, good, lowest_lsn)):
        window = windows[-1]
        start_seconds = math.ceil(window.backup.ended_seconds)
        status.window = RecoveryWindow(
            timeline=window.timeline,
            start=demands.moment(start_seconds),
            end=demands.moment(max(start_seconds, (window.last_commit_microseconds or 0) / MICROSECONDS)),
            may_start_earlier=has_older and window.backup is good[0],
        )


def judge_lag(status: ClusterStatus, demands: Demands) -> None:
    """Go by the time since WAL last arrived, which cannot tell a stuck archiver from an idle server."""
    last_stored = status.archive.last_stored if status.archive else None
    if last_stored and last_stored.age_seconds > (most_seconds := demands.max_lag_seconds or demands.max_age_seconds):
        text = f"no WAL has been archived for {format_age(last_stored.age_seconds)}"
        hint = f"{_ARCHIVER_HINT}; on a quiet server, set archive_timeout"
        status.problems.append(Problem(f"{text}, which is over {format_age(most_seconds)}", hint))
