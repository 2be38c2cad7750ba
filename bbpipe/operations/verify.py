"""Runs the job that checks a chain, for one chain or all, and checks a place's WAL archive."""

from contextlib import suppress
from itertools import islice
from os import PathLike

from msgspec.structs import replace

from bbpipe.config import Job
from bbpipe.operations.requests import Audience, VerifyRequest
from bbpipe.operations.settings import job_of, place_of
from bbpipe.pipeline.errors import EXIT_DAMAGED, EXIT_NO_IDENTITY, EXIT_SIGNAL_BASE, IdentityError, Problem, UsageError
from bbpipe.pipeline.messages import Notice
from bbpipe.plan.holds import holding_all
from bbpipe.plan.keys import keyring_of
from bbpipe.plan.stores import store_at
from bbpipe.repository.backup import Backup
from bbpipe.repository.cluster import Cluster
from bbpipe.repository.encryption.keyring import Keyring
from bbpipe.repository.findings import Asker, Finding, weigh
from bbpipe.repository.known_backup import KnownBackup
from bbpipe.repository.location import Location
from bbpipe.repository.place import Place
from bbpipe.repository.recovery.archive_check import ArchiveCheck
from bbpipe.repository.recovery.expired import is_only_parent, lost_own_wal
from bbpipe.repository.recovery.goal import Goal
from bbpipe.repository.recovery.look import recover_again, recover_each
from bbpipe.repository.recovery.windows import window_starts
from bbpipe.runner.report import Report, joined_reports

MAX_LISTED_PROBLEMS = 100


def verify(request: VerifyRequest, audience: Audience) -> Report:
    def run(job: Job) -> Report:
        return audience.conclude(audience.watch(job, dry_run=request.dry_run))

    named = request.place
    if isinstance(named, str | PathLike | None):
        named = [named or place_of(request, named)]
    job = job_of(request, {"source": {"type": "backup", "path": named}, "target": {"type": "blackhole"}})
    place = _place_of(job, needs_backups=request.all)
    if request.all and (not place or job.source.at):
        raise UsageError("--all checks the backups in one place", "name just that place, without --at")
    if not place or (request.no_wal_archive and not request.all):
        return run(job)
    clusters = [each for each in place.clusters if job.source.cluster in (None, each.system_id)]
    reports = []
    with holding_all([each for cluster in clusters for each in cluster.backups], "a verify", dry_run=request.dry_run):
        for each in _jobs(job, place) if request.all else [job]:
            reports.append(run(each))
            if reports[-1].exit_code > EXIT_SIGNAL_BASE:
                break
        else:
            if not (request.no_wal_archive or request.dry_run):
                said = [problem for each in reports for problem in each.findings]
                inside = [each for each in clusters if each.archive in place.archives]
                reports += (_check_archive(each, job, audience, said) for each in inside)
    return joined_reports(reports)


def _place_of(job: Job, *, needs_backups: bool) -> Place | None:
    """None if there is no more to do than the job itself."""
    if len(job.source.path) != 1 or (location := Location.parse(job.source.path[0])).is_single_tar:
        return None
    if not (store := store_at(location.text, job)).exists() or (not needs_backups and Backup.find(store)):
        return None
    place = Place(store, keyring_of(job, reads=True))
    if any(backup.stored.is_encrypted for backup in place.catalog.backups):
        # The runs that follow inherit them, which matters if they come through a pipe.
        place.keyring.identities()
    return place if place.archives or needs_backups else None


def _jobs(job: Job, place: Place) -> list[Job]:
    """A job reads a whole chain, so one is needed only for each backup on which no other builds."""
    backups = [each for each in place.catalog.backups if each.is_finished and not each.stored.has_run]
    backups = [each for each in backups if job.source.cluster in (None, each.system_id)]
    parents = {place.catalog.parent_of(each) for each in backups}

    def job_for(backup: KnownBackup) -> Job:
        # A backup that was kept as a parent may outlast its children, until the next expiry.
        has_only_files = any(is_only_parent(each, backup) for each in place.clusters if backup in each.backups)
        wal = replace(job.wal, method="none") if has_only_files else job.wal
        return replace(job, source=replace(job.source, path=[backup.location]), wal=wal)

    return [job_for(each) for each in backups if each not in parents] or [job]


def _check_archive(cluster: Cluster, job: Job, audience: Audience, said: list[Problem]) -> Report:
    """Read all of a cluster's WAL, and then ask whether the plain restore would work."""
    archive = cluster.archive
    assert archive
    audience.observe(Notice("notice", f"reading the WAL in {archive.store.location}"))
    check = ArchiveCheck(archive, window_starts(cluster), job.archive.parallel)
    found = list(islice(check.findings(), MAX_LISTED_PROBLEMS + 1))
    is_unfinished, found = len(found) > MAX_LISTED_PROBLEMS, found[:MAX_LISTED_PROBLEMS]
    found += lost_own_wal(cluster)
    codes = {each.code for each in found}
    found += [each for each in _findings_of(cluster, archive.keyring, job) if each.code not in codes]
    weighed = weigh(found, Asker.VERIFY, job.source.accept)
    errors = [each for each in dict.fromkeys(weighed.alarms) if each not in said]
    if is_unfinished:
        errors.append(Problem(f"and there is more wrong with {archive.store.location}", "take a new backup"))
    warnings = [each for each in (*check.warnings, *weighed.notices) if each not in said]
    if not cluster.backups and cluster.is_in_use:
        warnings.append(Problem(f"no backup can use the WAL in {archive.store.location}", "take a new backup"))
    code = EXIT_DAMAGED if errors else EXIT_NO_IDENTITY if check.unopened else 0
    errors += check.unopened
    for level, problems in (("warning", warnings), ("error", errors)):
        for problem in problems:
            audience.show_problem(level, problem)
    if not errors:
        audience.observe(Notice("notice", f"{check.segments:,} archived segments verified"))
    findings = [each for each in (*errors, *warnings) if each.code]
    return Report(
        ok=not errors,
        exit_code=code,
        verified_segments=check.segments,
        findings=findings,
        warnings=warnings,
        errors=errors,
    )


def _findings_of(cluster: Cluster, keyring: Keyring, job: Job) -> list[Finding]:
    if not (cluster.backups and cluster.is_in_use):
        return []
    # The archive has grown while it was being read, and any gap among its newest segments has closed.
    goal = Goal(system_id=job.source.cluster)
    with suppress(IdentityError):
        if not cluster.catalog.unseen:
            return recover_again(cluster, goal).findings
        # What could not be seen may lie outside this cluster's own place, which only a look at that can tell.
        _, recoveries = recover_each(cluster.home, keyring, goal)
        own = (each for each in recoveries if each.cluster.home.location == cluster.home.location)
        return next((each.findings for each in own if each.cluster.system_id == cluster.system_id), [])
    return []
