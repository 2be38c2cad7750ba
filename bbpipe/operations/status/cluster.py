"""Judges one cluster: whether the plain restore would work, how old its backup and its WAL are, and its last drill."""

import math
from collections.abc import Sequence

from bbpipe.operations.list import describe_route
from bbpipe.operations.results import ArchiveStatus, ClusterStatus, GoodBackup, LastDrill, ListedGap, RecoveryWindow
from bbpipe.operations.status.model import ArchiverReport, Demands
from bbpipe.pgformats.wal.events import MICROSECONDS
from bbpipe.pipeline.errors import BbpipeError, IdentityError, Problem, encodable
from bbpipe.pipeline.quantities import format_age
from bbpipe.repository.catalog import CLOCK_SLACK_SECONDS, format_time
from bbpipe.repository.cluster import Cluster
from bbpipe.repository.findings import Asker, weigh
from bbpipe.repository.known_backup import KnownBackup
from bbpipe.repository.logbook import Logbook
from bbpipe.repository.place import Place
from bbpipe.repository.recovery.expired import without_only_parents
from bbpipe.repository.recovery.fitness import fault_of
from bbpipe.repository.recovery.model import Recovery
from bbpipe.repository.recovery.windows import gaps_along, windows_along
from bbpipe.repository.wal.archive import UNREADABLE
from bbpipe.repository.wal.trail import Trail

_ARCHIVER_HINT = "look at pg_stat_archiver and the server's log, or at the archive service"
_BACKUP_HINT = "take a backup, and check that the nightly job runs"


def assess_cluster(
    place: Place, recovery: Recovery, good: Sequence[KnownBackup], archiver: ArchiverReport, demands: Demands
) -> ClusterStatus:
    cluster, route = recovery.cluster, recovery.route
    weighed = weigh([*recovery.findings, *archiver.findings], Asker.STATUS, demands.request.accept or ())
    status = ClusterStatus(
        system_id=str(cluster.system_id),
        place=encodable(cluster.home.location),
        major=cluster.major,
        recovery=describe_route(route),
        archiver=archiver.status,
        findings=[*weighed.alarms, *weighed.notices],
        problems=weighed.alarms,
        warnings=weighed.notices,
    )
    if good:
        _judge_age(route.backup if route and route.backup in good else good[-1], status, demands)
    else:
        status.problems.append(Problem("there is no good backup", _BACKUP_HINT))
    explained = {each.facts.get("backup") for each in status.findings}
    for backup in without_only_parents(cluster, cluster.backups):
        if backup.system_id and backup not in good and encodable(backup.location) not in explained:
            text = f"{backup.location} is not good: {fault_of(cluster, backup) or 'it is a restored copy'}"
            status.warnings.append(Problem(text, "`bbpipe list` shows the others"))
    try:
        if cluster.archive:
            _assess_archive(recovery, good, status, demands, has_older=bool(place.survey.deferred))
            if not archiver.explains_silence:
                _judge_lag(status, demands)
        elif demands.request.max_lag is not None:
            status.problems.append(Problem("no WAL is archived", "set archive_command, or run `bbpipe archive`"))
    except (IdentityError, *UNREADABLE) as error:
        status.problems += [
            each for each in error.problems if all(each.message != it.message for it in status.findings)
        ]
    try:
        _judge_drill(place, cluster, status, demands)
    except BbpipeError as error:
        status.problems += error.problems
    status.ok = not status.problems
    return status


def _judge_age(backup: KnownBackup, status: ClusterStatus, demands: Demands) -> None:
    ended_seconds, most = backup.earliest_end_seconds, format_age(demands.request.max_age)
    status.last_good_backup = GoodBackup(
        location=backup.location,
        ended=demands.moment(ended_seconds),
        bytes=backup.stored_bytes,
        incremental=backup.parent is not None,
    )
    age_seconds, last = demands.now_seconds - ended_seconds, backup.last_checkpoint
    if age_seconds > demands.request.max_age:
        text = f"the last good backup is {format_age(age_seconds)} old, which is over {most}"
        status.problems.append(Problem(text, _BACKUP_HINT))
    elif age_seconds < -CLOCK_SLACK_SECONDS:
        text = f"the last good backup is dated {format_time(ended_seconds)}, in the future, so its age is not known"
        status.problems.append(Problem(text, "check the clocks, and take a new backup"))
    # A standby that has lost its primary still gives a fresh backup each night, of the same old data.
    checkpoint = last.checkpoint if last and last.is_in_recovery else None
    if checkpoint and backup.started_seconds - checkpoint.seconds > demands.request.max_age:
        text = f"the last good backup is of a standby, whose last checkpoint was at {format_time(checkpoint.seconds)}"
        status.problems.append(Problem(text, "check that the standby follows its primary"))


def _judge_drill(place: Place, cluster: Cluster, status: ClusterStatus, demands: Demands) -> None:
    assert cluster.system_id
    folders = [each for each in place.survey.logbook_places if cluster.has_backup_in(each)]
    if cluster.home.location not in [each.location for each in folders] and cluster.home.location != place.location:
        folders.append(cluster.home)
    entries = filter(None, (Logbook(folder).last_drill(cluster.system_id) for folder in folders))
    if entry := max(entries, key=lambda each: each.ended_seconds, default=None):
        status.last_drill = LastDrill(
            ok=entry.ok,
            ended=demands.moment(entry.ended_seconds),
            backup=entry.backup,
            seconds=entry.seconds,
            recovery_time_seconds=entry.recovery_time_seconds,
            error=entry.error,
        )
        if not entry.ok:
            status.problems.append(Problem(f"the last drill failed: {entry.error}", "fix the cause, and run another"))
    most_seconds = demands.request.max_drill_age
    if most_seconds is not None and not (entry and demands.now_seconds - entry.ended_seconds <= most_seconds):
        status.problems.append(
            Problem(f"there was no drill in the last {format_age(most_seconds)}", "run `bbpipe drill`")
        )


def _assess_archive(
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


def _judge_lag(status: ClusterStatus, demands: Demands) -> None:
    """Go by the time since WAL last arrived, which cannot tell a stuck archiver from an idle server."""
    last_stored = status.archive.last_stored if status.archive else None
    if last_stored and last_stored.age_seconds > (most_seconds := demands.request.max_lag or demands.request.max_age):
        text = f"no WAL has been archived for {format_age(last_stored.age_seconds)}"
        hint = f"{_ARCHIVER_HINT}; on a quiet server, set archive_timeout"
        status.problems.append(Problem(f"{text}, which is over {format_age(most_seconds)}", hint))
