"""The main code of the supervisor's process, which plans one job, runs it once, and sends events to its client."""

import json
import os
import resource
import select
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec
from setproctitle import setproctitle

from bbpipe.config import Job
from bbpipe.config.load import convert_job
from bbpipe.pipeline import outlet
from bbpipe.pipeline.errors import EXIT_DAMAGED, as_expected, flags_in_use
from bbpipe.pipeline.messages import Failure, Notice, Posted
from bbpipe.pipeline.meters import Sample
from bbpipe.pipeline.supervisor import Supervisor
from bbpipe.plan.planner import make_plan
from bbpipe.repository.findings import Asker
from bbpipe.runner.events import Event, Spawned, encode_event
from bbpipe.runner.report import Report
from bbpipe.runner.run_holds import RunHolds
from bbpipe.runner.tally import Tally


class _Link:
    """Listens to the `Supervisor`, keeps the tally up to date, and sends the client the events that it needs."""

    def __init__(self, sock: socket.socket, tally: Tally) -> None:
        self._socket = sock
        self._tally = tally
        self._client_pid = os.getppid()
        self.holds: RunHolds | None = None

    def send(self, event: Event) -> None:
        with suppress(ConnectionError):
            self._socket.sendall(encode_event(event))

    def fileno(self) -> int:
        return self._socket.fileno()

    def on_spawn(self, pids: dict[str, int]) -> None:
        if self.holds:
            self.holds.on_spawn()
        self.send(Spawned(pids))
        with suppress(ConnectionError):
            self._socket.recv(1)

    def on_fact(self, posted: Posted, sample: Callable[[], Sample]) -> None:
        self._tally.add(posted, sample)
        if self.holds:
            self.holds.on_fact(posted)
        self.send(posted)

    def on_sample(self, sample: Sample) -> None:
        # A client that has died may have left its end open in a fork.
        if os.getppid() != self._client_pid:
            self._socket.shutdown(socket.SHUT_RDWR)
        # Skip this update if the socket is full, so that a slow client does not hold up the run.
        poller = select.poll()
        poller.register(self._socket, select.POLLOUT)
        if poller.poll(0):
            self.send(self._tally.progress(sample))

    def on_notice(self, notice: Notice) -> None:
        self._tally.note(notice)
        self.send(notice)

    def on_failure(self, failure: Failure) -> None:
        self.send(failure)
        if self.holds:
            self.holds.on_failure()


def _attempt(job: Job, link: _Link, tally: Tally, *, dry_run: bool) -> Report:
    plan = make_plan(job, dry_run=dry_run)
    for notice in plan.notices:
        link.on_notice(notice)
    with plan.cleanup:
        plan.cleanup.callback(plan.holds.release)
        link.holds = holds = RunHolds(plan)
        outcome = Supervisor(plan.graph, link, dry_run=dry_run, patience_seconds=job.source.timeout_seconds).run()
        holds.on_end(outcome)
        report = tally.report(plan, outcome, dry_run=dry_run)
    if not (plan.alarms and plan.asker is Asker.VERIFY and report.exit_code in (0, EXIT_DAMAGED)):
        return report
    link.on_failure(Failure(EXIT_DAMAGED, plan.alarms))
    return msgspec.structs.replace(report, ok=False, exit_code=EXIT_DAMAGED, errors=[*report.errors, *plan.alarms])


def main(link_fd: int) -> None:
    tally = Tally(time.monotonic())
    sock = socket.socket(fileno=link_fd)
    setproctitle("bbpipe: supervisor")
    os.umask(0o077)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    # Raise the limit on open files as far as allowed. The soft limit is low by default only to protect programs that
    # use select(), which cannot take high descriptor numbers.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with sock.makefile("rb") as stream:
        line = stream.readline()
    if not line:
        sys.exit(1)  # The client went away before it sent a job.
    request = json.loads(line)
    flags_in_use.update(request["flags"])
    link = _Link(sock, tally)
    outlet.connect(link.on_notice)
    try:
        report = _attempt(convert_job(request["job"]), link, tally, dry_run=request["dry_run"])
    except Exception as cause:
        error = as_expected(cause, "supervisor", lambda text: link.send(Notice("debug", text)))
        link.on_failure(Failure.of(error))
        report = Report(ok=False, exit_code=error.exit_code, dry_run=request["dry_run"], errors=error.problems)
    findings = list(dict.fromkeys([*report.findings, *(each for each in report.errors if each.code)]))
    link.send(msgspec.structs.replace(report, findings=findings, supervisor_cpu_seconds=round(time.process_time(), 4)))
    os._exit(0)
