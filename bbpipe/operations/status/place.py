"""Judges each cluster of a place, and what belongs to none: unfinished, unreadable and failed backups."""

from bbpipe.config import Job
from bbpipe.operations.results import PlaceStatus, UnfinishedRun
from bbpipe.operations.status.cluster import assess_cluster
from bbpipe.operations.status.model import ArchiverReport, Demands
from bbpipe.pipeline.errors import BbpipeError, DamageError, IdentityError, Problem, RunError, encodable
from bbpipe.pipeline.files import lies_below
from bbpipe.repository.catalog import format_time
from bbpipe.repository.encryption.keyring import NO_KEYS
from bbpipe.repository.known_backup import KnownBackup
from bbpipe.repository.liveness import is_being_written
from bbpipe.repository.logbook import Logbook
from bbpipe.repository.names import is_expired
from bbpipe.repository.place import Place
from bbpipe.repository.recovery.fitness import fault_of
from bbpipe.repository.recovery.goal import Goal
from bbpipe.repository.recovery.look import recover_each
from bbpipe.repository.stores.base import Store

_AGAIN_HINT = "find the cause in that run's log, and take a new backup"


def assess_place(store: Store, demands: Demands, server_job: Job | None) -> PlaceStatus:
    """`server_job` has the settings by which the server is asked, if one is named."""
    if not store.exists():
        raise RunError(f"{store.location} does not exist", "check its spelling, and that its volume is mounted")
    system_id = None if demands.request.cluster is None else int(demands.request.cluster)
    place, recoveries = recover_each(store, NO_KEYS, Goal(system_id=system_id))
    if place.is_one_backup:
        raise RunError(f"{place.location} is one backup, and not a place", "name the folder that holds it")
    catalog = place.catalog
    status = PlaceStatus(place=encodable(place.location), warnings=[*catalog.clock_problems(), *place.problems])
    if not recoveries:
        what = f"nothing of the cluster {system_id}" if system_id else "no finished backup"
        problem = Problem(f"{place.location} holds {what}", "check the place with `bbpipe list`")
        status.problems += [*catalog.unseen, problem]
    good = [
        each for cluster in place.clusters for each in cluster.backups if each.system_id and not fault_of(cluster, each)
    ]
    report = ArchiverReport()
    if server_job and recoveries:
        # Loading libpq takes longer than all the rest of a status.
        from bbpipe.operations.status.archiver import assess_archiver

        try:
            report = assess_archiver(server_job, [each.cluster for each in recoveries], status, demands)
        except (RunError, DamageError, IdentityError) as error:
            status.problems += error.problems
        status.server_seen = report.cluster is not None
    for recovery in recoveries:
        own = [each for each in recovery.cluster.backups if each in good and not each.is_restored]
        archiver = report if report.cluster is recovery.cluster else ArchiverReport()
        status.clusters.append(assess_cluster(place, recovery, own, archiver, demands))
    for backup in catalog.backups:
        if not (backup.stored.has_run or backup.is_restored):
            _judge_stray(backup, _is_outdone(backup, good, place), status, demands)
    for folder in place.survey.logbook_places:
        _judge_failure(folder, good, status, demands)
    status.ok = not status.problems and all(each.ok for each in status.clusters)
    return status


def _is_outdone(backup: KnownBackup, good: list[KnownBackup], place: Place) -> bool:
    """Whether a good backup has come after it in the same series."""
    backups, series = place.catalog.backups, place.series_of(backup.stored.store)
    later = reversed(backups[backups.index(backup) + 1 :])
    return any(each in good and place.series_of(each.stored.store) == series for each in later)


def _judge_stray(backup: KnownBackup, is_outdone: bool, status: PlaceStatus, demands: Demands) -> None:
    """Add what is to be said of a backup that is unfinished, or whose cluster is not known."""
    location, findings = backup.location, status.warnings if is_outdone else status.problems
    if backup.is_finished:
        if not backup.system_id:
            cause = backup.trouble or "nothing shows which cluster it is of"
            findings.append(Problem(f"{location} cannot be relied on: {cause}", "check it with `bbpipe verify`"))
        return
    if is_expired(backup.stored.items):
        status.warnings.append(Problem(f"{location} is partly removed", "`bbpipe expire` removes the rest"))
        return
    is_running, last_seen = is_being_written(backup.stored), demands.moment(backup.stored.last_written_seconds)
    if is_running or (is_running is None and last_seen.age_seconds <= demands.request.max_age):
        detail = "its process is alive" if is_running else "whether its process is alive cannot be told from here"
        status.running.append(UnfinishedRun(location=location, last_seen=last_seen, detail=detail))
        return
    detail = "its run has ended without finishing it" if is_running is False else "nothing has been written to it since"
    if not is_outdone:
        status.failed.append(UnfinishedRun(location=location, last_seen=last_seen, detail=detail))
    hint = f"`bbpipe discard {location}` removes it" if is_outdone else _AGAIN_HINT
    findings.append(Problem(f"{location} was left unfinished at {last_seen.time}", hint))


def _judge_failure(folder: Store, good: list[KnownBackup], status: PlaceStatus, demands: Demands) -> None:
    try:
        failure = Logbook(folder).last_failure()
    except BbpipeError as error:
        status.problems += error.problems
        return
    beside = (each for each in good if lies_below(each.location, folder.location))
    if failure and not any(each.order_seconds > failure.follows_seconds for each in beside):
        last_seen = demands.moment(failure.ended_seconds)
        status.failed.append(UnfinishedRun(location=folder.location, last_seen=last_seen, detail=failure.error))
        when = f"at {format_time(failure.ended_seconds)} on {failure.host}"
        status.problems.append(Problem(f"a backup into {folder.location} failed {when}: {failure.error}", _AGAIN_HINT))
