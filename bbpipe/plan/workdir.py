"""Decides whether a target directory gets a journal, and takes over what an earlier run has left there."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from bbpipe.pgformats.archives import WAL
from bbpipe.pipeline.errors import NotYetError, RunError, UsageError, spell
from bbpipe.plan.base import Plan, SourceKind
from bbpipe.workdir.earlier import take_over
from bbpipe.workdir.journal import Journal
from bbpipe.workdir.journal_format import State
from bbpipe.workdir.workdir import Workdir

_DELTA_HINT = "`refresh --delta` compares pages, and so takes any stopped directory of the same cluster"


def open_workdir(plan: Plan, source: SourceKind) -> Workdir | None:
    """Return the target directory's `Workdir`, or None if the job has no use for a journal.

    A directory that holds an earlier run's journal, or is to be changed in place, is locked from here on.
    """
    job, target = plan.job, plan.job.target
    wants_journal = target.resume and job.io.sync != "off"
    can_compare = target.delta or (wants_journal and source.can_compare)
    can_resume = not target.delta and (target.refresh or (wants_journal and source.can_resume(job)))
    if not (can_resume or can_compare or job.wal.create_slot):
        return None
    journal = Journal(os.fsencode(target.path))
    workdir = Workdir(
        journal=journal, state=State(), can_resume=can_resume, can_compare=can_compare, keep_failed=target.keep_failed
    )
    wal_path = os.fsencode(job.wal.dir or os.path.join(target.path, "pg_wal"))
    take_over(
        workdir, plan.notice, refreshes=target.refresh, is_delta=target.delta, slot=job.wal.slot, wal_path=wal_path
    )
    if target.delta:
        from bbpipe.workdir.delta.rules import take_for_delta
        from bbpipe.workdir.delta.stopped import unseen_server

        take_for_delta(workdir, keeps_configuration=target.refresh)
        if workdir.stale_pid and (finding := unseen_server(workdir.path, workdir.stale_pid)):
            plan.weigh(finding)
        present_wal = workdir.state.roots.get(WAL, wal_path)
        if job.wal.dir and os.path.realpath(present_wal) != os.path.realpath(wal_path):
            hint = f"leave out {spell('wal.dir')}"
            raise UsageError(f"{target.path} has its WAL in {os.fsdecode(present_wal)}", hint)
    elif target.refresh and not workdir.is_continued:
        from bbpipe.workdir.standby import standby_state

        with naming_delta(plan):
            workdir.state, workdir.found_control = standby_state(journal)
    if not workdir.is_fresh:
        _require_own_links(plan, workdir)
    return workdir


def _require_own_links(plan: Plan, workdir: Workdir) -> None:
    from bbpipe.workdir.links import shared_folders

    target = plan.job.target
    named = [plan.job.wal.dir, *target.tablespaces.values()]
    if target.tablespace_dir:
        named += [os.path.join(target.tablespace_dir, str(root)) for root in workdir.state.roots]
    plan.weigh(*shared_folders(workdir.path, {os.path.realpath(os.fsencode(path)) for path in named if path}))


@contextmanager
def naming_delta(plan: Plan) -> Iterator[None]:
    """Add to any refusal of a refresh that there is a way which needs less."""
    try:
        yield
    except RunError as error:
        if not plan.job.target.refresh or type(error) not in (RunError, NotYetError):
            raise
        hint = "; ".join(filter(None, [error.hint, _DELTA_HINT]))
        raise type(error)(error.message, hint) from None
