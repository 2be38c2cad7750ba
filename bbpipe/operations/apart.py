"""Performs a request in a fresh process, for a program that calls the Python API.

An operation handles signals, waits for children, sets libpq's variables, and keeps keys, connections and the listener
for its notices for as long as its process lives. None of that may touch the caller, or another call.
"""

import os
import pickle
import select
import signal
import socket
import threading
from contextlib import ExitStack, suppress
from typing import NoReturn, cast

from bbpipe.config import Job
from bbpipe.operations.requests import OperationRequest, Result
from bbpipe.pipeline import outlet
from bbpipe.pipeline.errors import LIMITS_HINT, DamageError, IdentityError, Problem, RunError, UsageError, as_expected
from bbpipe.pipeline.messages import STOP_SIGNALS, Failure, Notice, crash_failure
from bbpipe.runner.client import Observer, unwind_on_stop_signals
from bbpipe.runner.dispatch import carry_out
from bbpipe.runner.events import GO_AHEAD, Event
from bbpipe.runner.launch import new_link, start_python
from bbpipe.runner.report import Progress, Report

_LOOK_MILLISECONDS = 500


def perform_apart(request: OperationRequest[Result], observe: Observer) -> Result:
    """Whatever ends this, the process has cleaned up and gone by then."""
    with ExitStack() as stack:
        try:
            ours, theirs = map(stack.enter_context, new_link())
            with theirs:
                # In a session of its own, it leaves it to the caller what Ctrl-C means.
                code = f"from {__name__} import serve; serve({theirs.fileno()})"
                process = start_python(code, theirs, is_detached=True)
        except OSError as error:
            raise RunError(f"cannot start a process: {error}", LIMITS_HINT) from None
        stack.callback(process.wait)
        stack.callback(ours.shutdown, socket.SHUT_RDWR)
        stream = stack.enter_context(ours.makefile("rb"))
        with suppress(ConnectionError):
            ours.sendall(pickle.dumps(request), socket.MSG_NOSIGNAL)
        while True:
            try:
                message = pickle.load(stream)
            except (EOFError, ConnectionError, pickle.UnpicklingError):
                message = crash_failure("operation", process.wait())
            if isinstance(message, Notice | Progress):
                observe(message)
            elif message == GO_AHEAD:
                with suppress(ConnectionError):
                    ours.sendall(GO_AHEAD, socket.MSG_NOSIGNAL)
            else:
                break
    if isinstance(message, Failure):
        kinds = {kind.exit_code: kind for kind in (RunError, UsageError, DamageError, IdentityError)}
        kinds[message.exit_code].raise_for(message.problems)
    return cast(Result, message)


class _Program:
    """The audience at the other end of a socket. Errors reach it in the result."""

    def __init__(self, link: socket.socket) -> None:
        self._link = link
        self._pid = os.getppid()
        self._sending = threading.Lock()

    def send(self, message: object) -> None:
        with self._sending, suppress(ConnectionError):
            self._link.sendall(pickle.dumps(message))

    def observe(self, event: Event) -> None:
        if isinstance(event, Notice | Progress):
            self.send(event)

    def show_problem(self, level: str, problem: Problem) -> None:
        """After a warning, go on only once the callback has returned, since an exception in it cancels."""
        if level == "warning":
            self.send(Notice("warning", problem.message, problem.hint))
            self.send(GO_AHEAD)
            with suppress(ConnectionError):
                if self._link.recv(1):
                    return
            signal.raise_signal(signal.SIGTERM)

    def watch(self, job: Job, *, dry_run: bool = False) -> Report:
        return carry_out(job, self.observe, dry_run=dry_run, forward_signals=True)

    def conclude(self, report: Report) -> Report:
        return report

    def stop_when_gone(self) -> None:
        """The caller closes its end when it is interrupted. When it dies, a fork of it may keep that open."""
        closing = select.poll()
        closing.register(self._link, select.POLLRDHUP)
        while os.getppid() == self._pid and not closing.poll(_LOOK_MILLISECONDS):
            pass
        self._link.shutdown(socket.SHUT_RDWR)
        signal.pthread_kill(cast(int, threading.main_thread().ident), signal.SIGTERM)


def serve(link_fd: int) -> NoReturn:
    program = _Program(link := socket.socket(fileno=link_fd))
    link.set_inheritable(False)
    try:
        # The caller may have ignored or blocked these. Without SIGCHLD, any child would seem to have succeeded.
        for number in (signal.SIGTERM, signal.SIGCHLD):
            signal.signal(number, signal.SIG_DFL)
        unwind_on_stop_signals()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        outlet.connect(program.observe)
        request = pickle.load(link.makefile("rb"))
        threading.Thread(target=program.stop_when_gone, daemon=True).start()
        program.send(request.perform(program))
    except Exception as cause:
        program.send(Failure.of(as_expected(cause, "operation", lambda text: program.send(Notice("debug", text)))))
    except SystemExit:
        program.send(Failure.of(RunError("the operation was stopped by a signal")))
    finally:
        # An ordinary exit would wait for the threads that are sitting out a store's outage.
        os._exit(0)
