"""Starts a supervisor's process."""

import gc
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from bbpipe.config import Job
from bbpipe.pipeline.messages import STOP_SIGNALS, handle_stop_signals
from bbpipe.repository.renewal import renewals_paused

# The garbage collector is off during the imports: they make no garbage, and looking for it takes a sixth of their time.
# The supervisor turns the collector on again.
_BOOT = "import gc; gc.disable(); from bbpipe.runner.attempt import main; main({})"


class Forked:
    """A forked supervisor, with the part of `subprocess.Popen`'s interface that the client uses."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.returncode: int | None = None

    def send_signal(self, number: int) -> None:
        if self.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def wait(self) -> None:
        self.returncode = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])


def new_link() -> tuple[socket.socket, socket.socket]:
    """The two ends of a link to a child. They block, whatever default timeout the calling program has set."""
    ends = socket.socketpair()
    for end in ends:
        end.setblocking(True)
    return ends


def launch(
    job: Job, ours: socket.socket, theirs: socket.socket, *, may_fork: bool
) -> "Forked | subprocess.Popen[bytes]":
    """Start a supervisor that talks to the client over the socket `theirs`.

    The supervisor starts with the stop signals blocked, so an early signal waits until its handlers are in place.

    Forking instead of starting a new interpreter saves a fifth of its start-up time. Only bbpipe's own commands set
    `may_fork`, and even they fork only while they have no other thread.
    """
    launcher = _launcher(job)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        if may_fork and not launcher:
            with renewals_paused():
                if len(os.listdir("/proc/self/task")) == 1:
                    pid = os.fork()
                    if pid == 0:
                        _supervise(ours, theirs)
                    return Forked(pid)
        return start_python(_BOOT.format(theirs.fileno()), theirs, launcher)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def start_python(
    code: str, link: socket.socket, launcher: Sequence[str] = (), *, is_detached: bool = False
) -> subprocess.Popen[bytes]:
    command = [*launcher, sys.executable, "-P", "-c", code]
    return subprocess.Popen(command, pass_fds=[link.fileno()], env=_environment(), start_new_session=is_detached)


def _supervise(ours: socket.socket, theirs: socket.socket) -> NoReturn:
    try:
        gc.disable()
        ours.close()
        handle_stop_signals(signal.SIG_DFL)
        from bbpipe.runner.attempt import main

        main(theirs.detach())
    except BaseException as error:
        os.write(2, f"bbpipe: error: the supervisor cannot start: {error}\n".encode(errors="backslashreplace"))
    finally:
        os._exit(1)


def _launcher(job: Job) -> list[str]:
    """Return the command prefix, if any, that runs a local backup in a systemd scope with a lower CPU weight."""
    if job.source.type != "local":
        return []
    from bbpipe.pipeline.host.priority import scope_command

    return scope_command(job.io.cpu_weight)


def _environment() -> dict[str, str]:
    """Return an environment in which the supervisor finds this same bbpipe, even if the caller changed sys.path."""
    home = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    if os.path.basename(home) in ("site-packages", "dist-packages"):
        return dict(os.environ)
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, [home, os.environ.get("PYTHONPATH")]))}
