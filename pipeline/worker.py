"""The process that a stage runs in, as the supervisor sees it."""

import os
import signal
from collections.abc import Collection
from typing import NoReturn

from setproctitle import setproctitle

from bbpipe.pipeline._native import set_parent_death_signal
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.host.processes import is_stopped, queued_seconds
from bbpipe.pipeline.memory import Semaphore, reuse_freed_memory
from bbpipe.pipeline.messages import STOP_SIGNALS
from bbpipe.pipeline.meters import Meter
from bbpipe.pipeline.stage import Stage


class Worker:
    def __init__(
        self, stage: Stage, address: str, bell: Semaphore, cpus: Collection[int] | None, private_fds: list[int]
    ) -> None:
        """Fork the stage's process, which closes `private_fds`.

        The caller must have no other thread, and no ZeroMQ context.
        """
        self.stage = stage
        self.meter = Meter()
        self._bell = bell
        self.greeted = self.prepared = self.left = False
        self.cpu_seconds = self.queued_seconds = self.stopped_seconds = 0.0
        self.status: int | None = None
        """The exit status, or minus the signal, once the process is gone."""
        self.lifeline, held_open = os.pipe()
        """The read end of a pipe that the stage's process holds open. It becomes readable when the process ends."""
        supervisor = os.getpid()
        self.pid = os.fork()
        if self.pid == 0:
            self._live(supervisor, address, cpus, private_fds)
        os.close(held_open)

    def kill(self) -> None:
        if self.status is None:
            os.kill(self.pid, signal.SIGKILL)

    def watch(self, elapsed_seconds: float) -> None:
        """Add to `stopped_seconds` if the process is stopped, and reset it otherwise."""
        self.stopped_seconds = self.stopped_seconds + elapsed_seconds if is_stopped(self.pid) else 0

    def reap(self) -> None:
        """Wait for the process to end, which includes any write that it is in the middle of, and record its usage."""
        os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
        self.queued_seconds = queued_seconds(self.pid)
        _, status, usage = os.wait4(self.pid, 0)
        self.status = os.waitstatus_to_exitcode(status)
        self.cpu_seconds = usage.ru_utime + usage.ru_stime
        self.meter.stop()
        os.close(self.lifeline)

    def _live(self, supervisor: int, address: str, cpus: Collection[int] | None, private_fds: list[int]) -> NoReturn:
        try:
            set_parent_death_signal(signal.SIGKILL)
            if os.getppid() == supervisor:
                setproctitle(f"bbpipe: {self.stage.name}")
                for fd in private_fds:
                    os.close(fd)
                reuse_freed_memory()
                if cpus:
                    os.sched_setaffinity(0, cpus)
                # A terminal signals the whole process group. Only the supervisor reacts, and it cancels the stages.
                signal.signal(signal.SIGINT, signal.SIG_IGN)
                signal.signal(signal.SIGHUP, signal.SIG_IGN)
                signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
                context = Context(self.stage.name, address, self.meter, self._bell)
                context.guard(lambda: self._work(context))
                context.guard(context.cleanup.close)
                context.leave()
                os._exit(0)
        finally:
            os._exit(1)

    def _work(self, context: Context) -> None:
        self.stage.prepare(context)
        context.await_start()
        self.stage.run(context)
