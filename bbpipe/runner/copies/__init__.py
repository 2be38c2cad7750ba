"""Copies that take several runs: of a whole place, or of one backup with all that it needs to be restored."""

import time

from msgspec import to_builtins

from bbpipe.config import Job
from bbpipe.config.load import convert_job
from bbpipe.pipeline.errors import as_expected
from bbpipe.pipeline.files import lies_below
from bbpipe.pipeline.messages import Notice
from bbpipe.plan.settle import settle
from bbpipe.plan.stores import store_at
from bbpipe.repository.backup import Backup
from bbpipe.repository.location import Location
from bbpipe.repository.series import place_of_series
from bbpipe.runner.client import Observer
from bbpipe.runner.copies.chain import copy_with_chain
from bbpipe.runner.copies.place import PlaceCopy
from bbpipe.runner.copies.steps import Steps
from bbpipe.runner.report import Report


def copy_in_steps(job: Job, observe: Observer, *, dry_run: bool, forward_signals: bool) -> Report | None:
    """Return None, having done nothing, if the job names just one backup, and just where its copy is to lie."""
    if len(job.source.path) != 1:
        return None
    steps = Steps(job, observe, dry_run=dry_run, forward_signals=forward_signals)
    try:
        steps.job = job = convert_job(to_builtins(job))
        settled = settle(job, time.time())
        origin, destination = Location(settled.source.path[0]), Location(settled.target.path)
        if origin.is_single_tar or not (source := store_at(origin.text, job)).exists():
            return None
        if place_of_series(job.target.path):
            return copy_with_chain(steps)
        if Backup.find(source) or lies_below(destination.text, origin.text):
            return None
        if job.source.at or job.target.standby or job.target.recovery or destination.is_stdio:
            return copy_with_chain(steps)
        return PlaceCopy(steps, source, store_at(destination.text, job)).run()
    except Exception as cause:
        steps.fail(as_expected(cause, "copy", lambda text: observe(Notice("debug", text))))
        return steps.report()
