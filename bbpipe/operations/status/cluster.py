"""Judges one cluster: whether the plain restore would work, how old its backup is, and its last drill."""

from collections.abc import Sequence

from bbpipe.operations.list_wal import describe_route
from bbpipe.operations.results import ClusterStatus, GoodBackup, LastDrill
from bbpipe.operations.status.archive import assess_archive, judge_lag
from bbpipe.operations.status.model import ArchiverReport, Demands
from bbpipe.pipeline.errors import BbpipeError, IdentityError, Problem, encodable
from bbpipe.pipeline.quantities import format_age
from bbpipe.repository.catalog import CLOCK_SLACK_SECONDS, format_time
from bbpipe.repository.cluster import Cluster
from bbpipe.repository.findings import Asker, weigh
from bbpipe.repository.known_backup import KnownBackup
from bbpipe.repository.logbook import Logbook
from bbpipe.repository.place import Place
from bbpipe.repository.recovery.fitness import fault_of
from bbpipe.repository.recovery.model import Recovery
from bbpipe.repository.wal.archive import UNREADABLE

_BACKUP_HINT = "take a backup, and check that the nightly job runs"


def assess_cluster(
    place: Place, recovery: Recovery, good: Sequence[KnownBackup], archiver: ArchiverReport, demands: Demands
) -> ClusterStatus:
    cluster, route = recovery.cluster, recovery.route
    weighed = weigh([*recovery.findings, *archiver.findings], Asker.STATUS, demands.accepted)
    status = ClusterStatus(
        system_id=str(cluster.system_id),
        place=encodable(cluster.home.location),
        major=cluster.major,
        recovery=describe_route(route) if route else None,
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
    for backup in cluster.backups:
        if backup.system_id and backup not in good and encodable(backup.location) not in explained:
            text = f"{backup.location} is not good: {fault_of(cluster, backup) or 'it is a restored copy'}"
            status.warnings.append(Problem(text, "`bbpipe list` shows the others"))
    try:
        if cluster.archive:
            assess_archive(recovery, good, status, demands, has_older=bool(place.survey.deferred))
            if not archiver.explains_silence:
                judge_lag(status, demands)
        elif demands.max_lag_seconds is not None:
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
    ended_seconds, most = backup.earliest_end_seconds, format_age(demands.max_age_seconds)
    status.last_good_backup = GoodBackup(
        location=backup.location,
        ended=demands.moment(ended_seconds),
        bytes=backup.stored_bytes,
        incremental=backup.parent is not None,
    )
    age_seconds, last = demands.now_seconds - ended_seconds, backup.last_checkpoint
    if age_seconds > demands.max_age_seconds:
        text = f"the last good backup is {format_age(age_seconds)} old, which is over {most}"
        status.problems.append(Problem(text, _BACKUP_HINT))
    elif age_seconds < -CLOCK_SLACK_SECONDS:
        text = f"the last good backup is dated {format_time(ended_seconds)}, in the future, so its age is not known"
        status.problems.append(Problem(text, "check the clocks, and take a new backup"))
    # A standby that has lost its primary still gives a fresh backup each night, of the same old data.
    checkpoint = last.checkpoint if last and last.is_in_recovery else None
    if checkpoint and backup.started_seconds - checkpoint.seconds > demands.max_age_seconds:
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
    most_seconds = demands.max_drill_age_seconds
    if most_seconds is not None and not (entry and demands.now_seconds - entry.ended_seconds <= most_seconds):
        status.problems.append(
            Problem(f"there was no drill in the last {format_age(most_seconds)}", "run `bbpipe drill`")
        )
