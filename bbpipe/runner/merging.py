"""Runs a merge: as a job of its own, or after a backup whose job asks for one."""

import time

from msgspec import to_builtins
from msgspec.structs import replace

from bbpipe.config import Job, Source, Target, Wal
from bbpipe.config.load import convert_job
from bbpipe.pipeline.errors import IdentityError, Problem, UsageError, as_expected, encodable
from bbpipe.pipeline.messages import Failure, Notice
from bbpipe.plan.keys import keyring_of
from bbpipe.plan.merge import NothingToMerge, settle_merge
from bbpipe.runner.client import Observer
from bbpipe.runner.report import Report
from bbpipe.runner.retry import follow


def merge(job: Job, observe: Observer, *, dry_run: bool, forward_signals: bool) -> Report:
    began = time.monotonic()
    try:
        settled = settle_merge(convert_job(to_builtins(job)))
    except Exception as cause:
        error = as_expected(cause, "merge", lambda text: observe(Notice("debug", text)))
        observe(Failure.of(error))
        findings = [each for each in error.problems if each.code]
        return Report(ok=False, exit_code=error.exit_code, dry_run=dry_run, errors=error.problems, findings=findings)
    if isinstance(settled, NothingToMerge):
        backup, reason = encodable(settled.backup), encodable(settled.reason)
        report = Report(ok=True, exit_code=0, dry_run=dry_run, backup=backup, not_merged=reason)
    else:
        report = follow(settled, observe, dry_run=dry_run, forward_signals=forward_signals)
        report = replace(report, merged=report.path if report.ok and not dry_run else None)
    return replace(report, seconds=round(time.monotonic() - began, 3))


def obstacle_to_merging(job: Job) -> Problem | None:
    """Why this host could not merge the chain of the backup that the job is about to take."""
    try:
        keyring = keyring_of(job, reads=True)
        if not keyring.encrypts or any(each.recipient.text in keyring.recipients for each in keyring.identities()):
            return None
        cause = "it has no identity that opens the backups"
    except IdentityError as error:
        cause = error.message
    except UsageError:
        # The backup is about to be refused for that.
        return None
    return Problem(
        f"this host cannot merge the chain: {cause}",
        "run `bbpipe merge --config` with this job's file on a host that has the identity, "
        "and set merge.after_backup = false",
    )


def merge_after(job: Job, backup: Report, observe: Observer, *, forward_signals: bool) -> Report:
    """Merge the chain of a finished backup if that is due. A failure fails the job, but the backup stays."""
    assert backup.path
    source = Source(
        type="backup",
        path=[backup.path],
        merge=True,
        max_rate=job.source.max_rate,
        timeout_seconds=job.source.timeout_seconds,
        manifest_checksums=job.source.manifest_checksums,
    )
    old = job.target
    target = Target(type="tar", owner=old.owner, compression=old.compression, range_hashes=old.range_hashes)
    job = replace(
        job,
        source=source,
        target=target,
        wal=Wal(verify=job.wal.verify),
        # The backup's readers would be lanes that wait for each other.
        io=replace(job.io, readers=None),
        merge=replace(job.merge, give_way=job.merge.give_way or job.source.type == "local"),
    )
    merged = merge(job, observe, dry_run=False, forward_signals=forward_signals)
    errors = merged.errors
    if not merged.ok:
        last = Problem(
            f"the backup {backup.path} is finished, but its chain is not merged",
            "the next run tries again; if the chain is damaged, take a full backup with --full",
        )
        observe(Failure(merged.exit_code, [last]))
        errors = [*errors, last]
    return replace(
        backup,
        ok=merged.ok,
        exit_code=merged.exit_code,
        merged=merged.merged,
        not_merged=merged.not_merged,
        findings=list(dict.fromkeys([*backup.findings, *merged.findings])),
        warnings=[*backup.warnings, *merged.warnings],
        errors=errors,
    )
