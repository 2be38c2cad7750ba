"""Runs any job that a user can ask for: as one run, as the many that copy a place or a chain, or with a merge."""

import signal

from msgspec.structs import replace

from bbpipe.config import Job
from bbpipe.config.kind import JobKind
from bbpipe.pipeline.errors import EXIT_SIGNAL_BASE
from bbpipe.pipeline.messages import Notice
from bbpipe.repository.findings import Code
from bbpipe.runner.client import Observer
from bbpipe.runner.report import Report
from bbpipe.runner.retry import follow


def carry_out(job: Job, observe: Observer, *, dry_run: bool = False, forward_signals: bool = False) -> Report:
    """The arguments are those of `follow`."""
    if job.kind is JobKind.COPY:
        from bbpipe.runner.copies import copy_in_steps

        if report := copy_in_steps(job, observe, dry_run=dry_run, forward_signals=forward_signals):
            return report
    elif job.kind is JobKind.MERGE:
        from bbpipe.runner.merging import merge

        return merge(job, observe, dry_run=dry_run, forward_signals=forward_signals)
    elif job.kind is JobKind.BACKUP and job.merge.has_limits and job.merge.after_backup:
        return _back_up_and_merge(job, observe, dry_run=dry_run, forward_signals=forward_signals)
    return _run(job, observe, dry_run=dry_run, forward_signals=forward_signals)


def _back_up_and_merge(job: Job, observe: Observer, *, dry_run: bool, forward_signals: bool) -> Report:
    from bbpipe.runner.merging import merge_after, obstacle_to_merging

    if obstacle := obstacle_to_merging(job):
        observe(Notice("warning", obstacle.message, obstacle.hint))
    report = _run(job, observe, dry_run=dry_run, forward_signals=forward_signals)
    if obstacle:
        return replace(report, not_merged=obstacle.message, warnings=[obstacle, *report.warnings])
    if report.ok and report.parent and report.path != "-" and not dry_run:
        return merge_after(job, report, observe, forward_signals=forward_signals)
    return report


def _run(job: Job, observe: Observer, *, dry_run: bool, forward_signals: bool) -> Report:
    report = follow(job, observe, dry_run=dry_run, forward_signals=forward_signals)
    if _is_failed_backup(job, report):
        from bbpipe.runner.failure_entry import record_failure

        record_failure(job, report, observe)
    return report


def _is_failed_backup(job: Job, report: Report) -> bool:
    """Whether a server's backup into a series has come to nothing. Ctrl-C does not count, nor does a second run."""
    if any(error.code == Code.ALREADY_RUNNING for error in report.errors):
        return False
    is_in_series = job.kind is JobKind.BACKUP and "{time}" in job.target.path
    has_failed = report.exit_code not in (0, EXIT_SIGNAL_BASE + signal.SIGINT) and report.damaged_pages is None
    return is_in_series and has_failed and not report.dry_run
