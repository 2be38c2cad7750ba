"""The client's side of one attempt: starts a new supervisor for a job, and passes its events to an observer."""

import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import NoReturn, Self

from bbpipe.config import Job
from bbpipe.pipeline.errors import EXIT_FAILED, EXIT_SIGNAL_BASE, LIMITS_HINT, Problem
from bbpipe.pipeline.host.processes import is_stopped
from bbpipe.pipeline.messages import (
    Failure,
    crash_failure,
    handle_stop_signals,
    signal_failure,
    stopped_failure,
)
from bbpipe.runner.events import GO_AHEAD, Event, Spawned, encode_job, read_events
from bbpipe.runner.launch import Forked, launch, new_link
from bbpipe.runner.report import Report

Observer = Callable[[Event], None]


class Stopper:
    """Catches the stop signals, and forwards them to the supervisor of the current attempt.

    It catches nothing unless `listens` is set. Only the main thread may set that, as only it can install handlers.
    """

    def __init__(self, *, listens: bool) -> None:
        self.listens = listens
        self.supervisor: _Supervisor | None = None
        self.signal_number = 0

    def __enter__(self) -> Self:
        self._handling = handle_stop_signals(self._on_signal) if self.listens else ExitStack()
        return self

    def __exit__(self, *exception: object) -> None:
        self._handling.close()

    def sleep(self, seconds: float) -> bool:
        """Sleep until the time is over or a stop signal has come. Return True if a signal has come."""
        deadline = time.monotonic() + seconds
        while not self.signal_number and time.monotonic() < deadline:
            time.sleep(0.05)
        return bool(self.signal_number)

    def _on_signal(self, number: int, frame: object) -> None:
        self.signal_number = self.signal_number or number
        if self.supervisor:
            self.supervisor.stop(number)


def unwind_on_stop_signals() -> None:
    """Have a stop signal raise SystemExit, so that this process cleans up. A second signal does not break that off."""

    def stop(number: int, frame: object) -> NoReturn:
        handle_stop_signals(signal.SIG_IGN)
        raise SystemExit(EXIT_SIGNAL_BASE + number)

    handle_stop_signals(stop)


def attempt(job: Job, observe: Observer, stopper: Stopper, *, dry_run: bool) -> Report:
    outcome = _attempt(job, observe, stopper, dry_run=dry_run)
    if isinstance(outcome, Report):
        return outcome
    observe(outcome)
    return Report(ok=False, exit_code=outcome.exit_code, dry_run=dry_run, errors=outcome.problems)


def _attempt(job: Job, observe: Observer, stopper: Stopper, *, dry_run: bool) -> Report | Failure:
    with ExitStack() as stack:
        try:
            ours, theirs = new_link()
            with theirs:
                supervisor = _Supervisor(stack.enter_context(ours), launch(job, ours, theirs, may_fork=stopper.listens))
            stack.callback(supervisor.end)
            supervisor.watch(job.source.timeout_seconds)
        except (OSError, RuntimeError) as error:
            return Failure(EXIT_FAILED, [Problem(f"cannot start the supervisor: {error}", LIMITS_HINT)])
        stopper.supervisor = supervisor
        if stopper.signal_number:
            supervisor.stop(stopper.signal_number)
        report = _listen(ours, encode_job(job, dry_run=dry_run), supervisor, observe)
    return report or supervisor.failure()


def _listen(link: socket.socket, request: bytes, supervisor: "_Supervisor", observe: Observer) -> Report | None:
    with suppress(ConnectionError):
        link.sendall(request)
    for event in _events(link):
        if isinstance(event, Report):
            supervisor.has_stages = True
            return event
        supervisor.has_stages |= isinstance(event, Spawned)
        observe(event)
        if isinstance(event, Spawned):
            with suppress(ConnectionError):
                link.sendall(GO_AHEAD)
    return None


def _events(link: socket.socket) -> Iterator[Event]:
    with link.makefile("rb") as stream, suppress(ConnectionError):
        yield from read_events(stream)


class _Supervisor:
    """The client's handle on a supervisor's process.

    Until `has_stages` is set, the supervisor has the stop signals blocked and no stages to clean up after, so it is
    stopped with SIGKILL.
    """

    def __init__(self, link: socket.socket, process: "Forked | subprocess.Popen[bytes]") -> None:
        self._link = link
        self._process = process
        self._ended, self._verdict = threading.Event(), list[Failure]()
        self.has_stages = False
        self._stopped_by = 0

    def watch(self, patience_seconds: float) -> None:
        """Kill the supervisor if it stays suspended, as by SIGSTOP, for longer than this. 0 means no limit."""
        if patience_seconds:
            threading.Thread(target=self._watch, args=[patience_seconds], daemon=True).start()

    def _watch(self, patience_seconds: float) -> None:
        stopped_seconds = 0
        while not self._ended.wait(1):
            stopped_seconds = stopped_seconds + 1 if is_stopped(self._process.pid) else 0
            if stopped_seconds > patience_seconds:
                self._verdict.append(stopped_failure("supervisor", patience_seconds))
                self._process.send_signal(signal.SIGKILL)

    def stop(self, number: int) -> None:
        self._stopped_by = self._stopped_by or number
        self._process.send_signal(number if self.has_stages else signal.SIGKILL)

    def end(self) -> None:
        with suppress(OSError):
            self._link.shutdown(socket.SHUT_RDWR)
        if not self.has_stages:
            self._process.send_signal(signal.SIGKILL)
        self._process.wait()
        self._ended.set()

    def failure(self) -> Failure:
        """Explain why the supervisor ended without sending a report."""
        if self._verdict:
            return self._verdict[0]
        if self._stopped_by:
            return signal_failure(self._stopped_by)
        return crash_failure("supervisor", self._process.returncode or 0)
