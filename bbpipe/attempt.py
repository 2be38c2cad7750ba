"""The supervisor's process: plans one job, runs it once, and tells its client."""

import json
import os
import select
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec
from setproctitle import setproctitle

from bbpipe.config import Job
from bbpipe.events import Event, Spawned, encode_event
from bbpipe.load import convert_job
from bbpipe.plan import make_plan
from bbpipe.report import Report
from bbpipe.tally import Tally
from pipeline.errors import BbpipeError, os_failure
from pipeline.messages import Failure, Notice, Posted
from pipeline.meters import Sample
from pipeline.supervisor import Supervisor


class _Link:
    """Hears the supervisor, and passes on what the client should know."""

    def __init__(self, sock: socket.socket, tally: Tally) -> None:
        self._socket = sock
        self._tally = tally

    def send(self, event: Event) -> None:
        with suppress(ConnectionError):
            self._socket.sendall(encode_event(event))

    def fileno(self) -> int:
        return self._socket.fileno()

    def on_spawn(self, pids: dict[str, int]) -> None:
        self.send(Spawned(pids))
        with suppress(ConnectionError):
            self._socket.recv(1)

    def on_fact(self, posted: Posted, sample: Callable[[], Sample]) -> None:
        self._tally.add(posted, sample)
        self.send(posted)

    def on_sample(self, sample: Sample) -> None:
        # A client that is slow misses some progress, rather than hold up the run.
        if select.select([], [self._socket], [], 0)[1]:
            self.send(self._tally.progress(sample))

    def on_notice(self, notice: Notice) -> None:
        self._tally.note(notice)
        self.send(notice)

    def on_failure(self, failure: Failure) -> None:
        self.send(failure)


def _attempt(job: Job, link: _Link, tally: Tally, *, dry_run: bool) -> Report:
    try:
        plan = make_plan(job)
    except OSError as error:
        raise os_failure("use", error.filename or "the job's files", error) from None
    for notice in plan.notices:
        link.on_notice(notice)
    with plan.cleanup:
        return tally.report(plan, Supervisor(plan.graph, link, dry_run=dry_run).run(), dry_run=dry_run)


def main() -> None:
    tally = Tally(time.monotonic())
    sock = socket.socket(fileno=int(sys.argv[1]))
    setproctitle("bbpipe: supervisor")
    os.umask(0o077)
    with sock.makefile("rb") as stream:
        request = json.loads(stream.readline() or sys.exit(1))
    link = _Link(sock, tally)
    try:
        report = _attempt(convert_job(request["job"]), link, tally, dry_run=request["dry_run"])
    except BbpipeError as error:
        link.on_failure(Failure.of(error))
        report = Report(ok=False, exit_code=error.exit_code, dry_run=request["dry_run"], errors=error.problems)
    link.send(msgspec.structs.replace(report, supervisor_cpu_seconds=round(time.process_time(), 4)))
    os._exit(0)


if __name__ == "__main__":
    main()
