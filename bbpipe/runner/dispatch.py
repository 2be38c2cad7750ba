"""Runs any job that a user can ask for: as one run, or as the many that copy a place."""

from bbpipe.config import Job
from bbpipe.runner.client import Observer
from bbpipe.runner.report import Report
from bbpipe.runner.retry import follow


def carry_out(job: Job, observe: Observer, *, dry_run: bool = False, forward_signals: bool = False) -> Report:
    """The arguments are those of `follow`."""
    if (job.source.type, job.target.type) == ("backup", "tar"):
        from bbpipe.runner.place_copy import copy_if_place

        if report := copy_if_place(job, observe, dry_run=dry_run, forward_signals=forward_signals):
            return report
    return follow(job, observe, dry_run=dry_run, forward_signals=forward_signals)
