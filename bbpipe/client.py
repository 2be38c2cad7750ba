"""Starts a fresh supervisor for a job, and follows it. The caller's own process is never forked into a stage."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress

from bbpipe.config import Job
from bbpipe.events import GO_AHEAD, Event, Spawned, encode_job, read_events
from bbpipe.report import Report
from pipeline.errors import EXIT_FAILED, Problem
from pipeline.messages import STOP_SIGNALS, Failure, signal_failure

Observer = Callable[[Event], None]


def follow(job: Job, observe: Observer, *, dry_run: bool = False, forward_signals: bool = False) -> Report:
    """Only the main thread may forward signals. If this process dies, the supervisor cancels and cleans up."""
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            supervisor = _Supervisor(theirs.fileno(), _launcher(job))
        try:
            with _forwarding(supervisor.stop) if forward_signals else nullcontext():
                report = _listen(ours, encode_job(job, dry_run=dry_run), supervisor, observe)
        finally:
            with suppress(OSError):
                ours.shutdown(socket.SHUT_RDWR)
            supervisor.end()
    if report:
        return report
    failure = supervisor.failure()
    observe(failure)
    return Report(ok=False, exit_code=failure.exit_code, dry_run=dry_run, errors=failure.problems)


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
    def __init__(self, fd: int, launcher: list[str]) -> None:
        self.has_stages = False
        self._stopped_by = 0
        # It inherits the mask, so a signal that comes while it starts waits for its handlers.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            command = [*launcher, sys.executable, "-P", "-m", "bbpipe.attempt", str(fd)]
            self._process = subprocess.Popen(command, pass_fds=[fd], env=_environment())
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def stop(self, number: int) -> None:
        self._stopped_by = self._stopped_by or number
        self._process.send_signal(number if self.has_stages else signal.SIGKILL)

    def end(self) -> None:
        if not self.has_stages:
            self._process.kill()
        self._process.wait()

    def failure(self) -> Failure:
        if self._stopped_by:
            return signal_failure(self._stopped_by)
        status = self._process.returncode
        how = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
        hint = "the target may hold unfinished files; look in the kernel log (dmesg), empty it, and run again"
        return Failure(EXIT_FAILED, [Problem(f"the supervisor {how}", hint)])


def _launcher(job: Job) -> list[str]:
    if job.source.type != "local":
        return []
    from pipeline.host.priority import scope_command

    return scope_command(job.io.cpu_weight)


def _environment() -> dict[str, str]:
    """The caller may have found bbpipe through a path that it added itself."""
    home = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    if os.path.basename(home) in ("site-packages", "dist-packages"):
        return dict(os.environ)
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, [home, os.environ.get("PYTHONPATH")]))}


@contextmanager
def _forwarding(stop: Callable[[int], None]) -> Iterator[None]:
    numbers = [number for number in STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, lambda number, _: stop(number)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
