"""Runs a job until it is done, or until another attempt would not help."""

import time

from msgspec.structs import replace

from bbpipe.config import Job
from bbpipe.contracts.facts import Phase, Step
from bbpipe.pipeline.errors import Cause, Problem
from bbpipe.pipeline.messages import Failure, Notice, Posted, signal_failure
from bbpipe.repository.location import Location
from bbpipe.runner.client import Observer, Stopper, attempt
from bbpipe.runner.events import Event
from bbpipe.runner.report import Progress, Report

MAX_PAUSE_SECONDS = 30
GOOD_RUN_SECONDS = 60
"""Once an attempt has copied for this long, the count of retries goes back to zero."""
MAX_REDOS = 3
"""The limit on redos. A redo follows at once when an attempt has learnt what the next one must do differently.

Redos do not count as retries.
"""


def follow(job: Job, observe: Observer, *, dry_run: bool = False, forward_signals: bool = False) -> Report:
    """Run the job, with retries where they can help, and return one report for all the attempts.

    Only the main thread may set `forward_signals`. If this process dies, the supervisor cancels the run and cleans up.
    """
    may_retry = job.source.type in ("replication", "sql") and job.kind.makes_directory
    may_retry &= not (dry_run or job.target.keep_failed or "{time}" in job.target.path)
    # A redo is impossible if the output went to stdout, which cannot be taken back, or if a failed attempt's files are
    # kept, since they would be in the way. A refresh works on existing files anyway.
    may_redo = job.kind.is_refresh or not (Location(job.target.path).is_stdio or job.target.keep_failed)
    retries = _Retries(job.source.retries if may_retry else 0, MAX_REDOS if may_redo else 0, observe)
    began = time.monotonic()
    received_bytes, attempts, warnings = 0, 0, list[Problem]()
    with Stopper(listens=forward_signals) as stopper:
        while True:
            report = attempt(job, retries.observe, stopper, dry_run=dry_run)
            received_bytes, attempts = received_bytes + report.received_bytes, attempts + 1
            warnings += report.warnings
            if (pause_seconds := retries.take_pause()) is None:
                break
            warnings += report.errors
            if stopper.sleep(pause_seconds):
                observe(failure := signal_failure(stopper.signal_number))
                retries.say_what_is_kept()
                report = replace(report, exit_code=failure.exit_code, errors=failure.problems)
                break
    seconds = round(time.monotonic() - began, 3) if attempts > 1 else report.seconds
    warnings = list(dict.fromkeys(warnings))
    return replace(report, attempts=attempts, received_bytes=received_bytes, seconds=seconds, warnings=warnings)


class _Retries:
    """Decides which failures to retry, as it relays the attempts' events to the observer.

    A failure that will be retried reaches the observer as a warning, and one that leads to a redo as a notice.
    """

    def __init__(self, limit: int, redos: int, observe: Observer) -> None:
        self._limit = limit
        self._redos_left = redos
        self._observe = observe
        self._used = 0
        self._has_begun = False
        """Whether any attempt has passed its first checks.

        Until then, a failure that looks transient is more likely the user's mistake than a mishap, and is not retried.
        """
        self._pause_seconds: float | None = None
        self._kept: Notice | None = None

    def observe(self, event: Event) -> None:
        match event:
            case Posted() if event.read(Phase):
                self._has_begun = True
            case Progress(phase=Step.COPYING) if event.phase_seconds > GOOD_RUN_SECONDS:
                self._used = 0
            case Failure(cause=Cause.REDO) if self._redos_left:
                self._redos_left -= 1
                self._pause_seconds = 0
                event = Notice("notice", f"{event.problems[0].message}; making another pass")
            case Failure() if self._used < self._limit and self._may_pass(event):
                self._pause_seconds = min(MAX_PAUSE_SECONDS, 2**self._used / 2)
                self._used += 1
                again = f"trying again in {self._pause_seconds:g} s (retry {self._used} of {self._limit})"
                event = Notice("warning", f"{event.problems[0].message}; {again}")
            case Notice("kept") if self._pause_seconds is not None:
                self._kept = event
                return
        self._observe(event)

    def _may_pass(self, failure: Failure) -> bool:
        """Whether the cause of the failure may go away, so that a retry is worth making."""
        is_transient = failure.cause in (Cause.TRANSIENT, Cause.REDO)
        return failure.cause is Cause.NOT_YET or (is_transient and self._has_begun)

    def take_pause(self) -> float | None:
        """Return the seconds to wait before the next attempt, or None if there is to be no further attempt."""
        pause_seconds, self._pause_seconds = self._pause_seconds, None
        return pause_seconds

    def say_what_is_kept(self) -> None:
        """Show the notice of what a failed attempt kept, which was held back because a retry was to follow."""
        if self._kept:
            self._observe(self._kept)
