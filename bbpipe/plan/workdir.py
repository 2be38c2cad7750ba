"""Decides whether a target directory gets a journal, and takes over what an earlier run has left there."""

import os

from bbpipe.plan.base import Plan, SourceKind
from bbpipe.stages.workdir.earlier import take_over
from bbpipe.stages.workdir.journal import Journal
from bbpipe.stages.workdir.records import State
from bbpipe.stages.workdir.workdir import Workdir


def open_workdir(plan: Plan, source: SourceKind) -> Workdir | None:
    """Return the target directory's `Workdir`, or None if the job has no use for a journal.

    A directory that holds an earlier run's journal, or a standby to refresh, is locked from here on.
    """
    job, target = plan.job, plan.job.target
    wants_journal = target.resume and job.io.sync != "off"
    can_resume = target.refresh or (wants_journal and source.can_resume(job))
    if not (can_resume or job.wal.create_slot or (wants_journal and source.can_restart)):
        return None
    journal = Journal(os.fsencode(target.path))
    workdir = Workdir(journal=journal, state=State(), can_resume=can_resume, keep_failed=target.keep_failed)
    wal_path = os.fsencode(job.wal.dir or os.path.join(target.path, "pg_wal"))
    take_over(workdir, plan.notice, refreshes=target.refresh, slot=job.wal.slot, wal_path=wal_path)
    if target.refresh and not workdir.is_continued:
        from bbpipe.stages.workdir.standby import standby_state

        workdir.state, workdir.standby_control = standby_state(journal)
    return workdir
