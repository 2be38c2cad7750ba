"""Records a failed backup in its place, since the run has removed all other signs of itself."""

import socket
import time

from msgspec.structs import replace

from bbpipe.config import Job
from bbpipe.pipeline.errors import BbpipeError
from bbpipe.pipeline.messages import Notice
from bbpipe.plan.stores import store_at
from bbpipe.repository.location import absolute_location
from bbpipe.repository.logbook import FailureEntry, Logbook
from bbpipe.repository.place import Place
from bbpipe.repository.series import place_of_series
from bbpipe.runner.client import Observer
from bbpipe.runner.report import Report

PATIENCE_SECONDS = 5
"""The store may be why the run has failed, and has then had its time already."""
MAX_MESSAGE_CHARACTERS = 1000


def record_failure(job: Job, report: Report, observe: Observer) -> None:
    """Nothing is written into a place without a finished backup, which `bbpipe status` faults anyway."""
    hurried = {"retry_seconds": 0, "timeout_seconds": PATIENCE_SECONDS}
    job = replace(job, s3=replace(job.s3, **hurried), azure=replace(job.azure, **hurried))
    try:
        if not (location := place_of_series(job.target.path)):
            return
        place = store_at(absolute_location(location), job)
        backups = Place(place).catalog.backups if place.exists() else []
        if orders := [backup.order_seconds for backup in backups if backup.is_finished]:
            entry = FailureEntry(
                ended_seconds=time.time(),
                host=socket.gethostname(),
                exit_code=report.exit_code,
                error=report.errors[0].message[:MAX_MESSAGE_CHARACTERS],
                follows_seconds=max(orders),
            )
            Logbook(place).add_failure(entry)
    except BbpipeError as error:
        observe(Notice("notice", f"this failure is not recorded for `bbpipe status`: {error.message}"))
