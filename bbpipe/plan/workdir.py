"""Decides whether a target directory gets a journal, and what a run does with whatever is there already."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from bbpipe.config import Job
from bbpipe.config.kind import JobKind
from bbpipe.pgformats.archives import WAL
from bbpipe.pipeline.errors import NotYetError, RunError, UsageError, spell
from bbpipe.plan.base import Plan, source_planner
from bbpipe.workdir.earlier import take_over
from bbpipe.workdir.journal import Journal
from bbpipe.workdir.journal_format import State
from bbpipe.workdir.workdir import Approach, Sequel, Workdir

_DELTA_HINT = "`refresh --delta` takes any stopped directory of the same cluster, and gives up what only that has"


def open_workdir(plan: Plan) -> Workdir | None:
    """Return the target directory's `Workdir`, with its approach settled, or None if the job has no use for a journal.

    A directory that holds an earlier run's journal, or is to be changed in place, is locked from here on.
    """
    job, kind, sequel = plan.job, plan.job.kind, _sequel(plan.job)
    if sequel is Sequel.START_OVER and not job.wal.create_slot:
        return None
    journal = Journal(os.fsencode(job.target.path))
    workdir = Workdir(journal=journal, state=State(), sequel=sequel, keep_failed=job.target.keep_failed)
    wal_path = os.fsencode(job.wal.dir or os.path.join(job.target.path, "pg_wal"))
    has_journal = take_over(
        workdir, plan.notice, refreshes=kind.is_refresh, is_delta=kind.is_delta, slot=job.wal.slot, wal_path=wal_path
    )
    if kind.is_delta:
        _take_for_delta(plan, workdir, wal_path)
    elif kind is JobKind.REFRESH and not has_journal:
        from bbpipe.workdir.standby import take_standby

        with _naming_delta(job):
            take_standby(workdir)
    elif not has_journal:
        return workdir
    _require_own_links(plan, workdir)
    workdir.approach = _choose_approach(plan, workdir)
    return workdir


def _sequel(job: Job) -> Sequel:
    if job.kind.is_delta:
        return Sequel.COMPARE
    wants_journal = job.kind is JobKind.REFRESH or (job.target.resume and job.io.sync != "off")
    return source_planner(job.source.type).sequel(job) if wants_journal else Sequel.START_OVER


def _choose_approach(plan: Plan, workdir: Workdir) -> Approach:
    """For a directory that is not fresh. Only the replication source's approach depends on what the server can show."""
    if plan.job.source.type == "replication":
        from bbpipe.plan.endpoint import choose_server
        from bbpipe.workdir.clone_rules import settle_clone

        endpoint = choose_server(plan)
        with _naming_delta(plan.job):
            return settle_clone(workdir, endpoint, plan.notice)
    if plan.job.kind.is_delta or (workdir.sequel is Sequel.COMPARE and workdir.state.roots):
        return Approach.COMPARED
    return Approach.RESUMED if workdir.sequel is Sequel.RESUME else Approach.RESTARTED


def _take_for_delta(plan: Plan, workdir: Workdir, wal_path: bytes) -> None:
    from bbpipe.workdir.delta.rules import take_for_delta
    from bbpipe.workdir.delta.stopped import unseen_server

    job = plan.job
    take_for_delta(workdir, keeps_configuration=job.kind.is_refresh)
    if workdir.stale_pid and (finding := unseen_server(workdir.path, workdir.stale_pid)):
        plan.weigh(finding)
    present_wal = workdir.state.roots.get(WAL, wal_path)
    if job.wal.dir and os.path.realpath(present_wal) != os.path.realpath(wal_path):
        raise UsageError(
            f"{job.target.path} has its WAL in {os.fsdecode(present_wal)}", f"leave out {spell('wal.dir')}"
        )


def _require_own_links(plan: Plan, workdir: Workdir) -> None:
    from bbpipe.workdir.links import shared_folders

    target = plan.job.target
    named = [plan.job.wal.dir, *target.tablespaces.values()]
    if target.tablespace_dir:
        named += [os.path.join(target.tablespace_dir, str(root)) for root in workdir.state.roots]
    plan.weigh(*shared_folders(workdir.path, {os.path.realpath(os.fsencode(path)) for path in named if path}))


@contextmanager
def _naming_delta(job: Job) -> Iterator[None]:
    """Add to any refusal of a refresh that there is a way which asks less."""
    try:
        yield
    except RunError as error:
        if job.kind is not JobKind.REFRESH or type(error) not in (RunError, NotYetError):
            raise
        hint = "; ".join(filter(None, [error.hint, _DELTA_HINT]))
        raise type(error)(error.message, hint) from None
