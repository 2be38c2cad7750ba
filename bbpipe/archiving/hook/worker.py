"""The process that does the work of bbpipe-wal, and stays for the next call.

It inherits a listening socket from front.c. A call begins with a request, which call.py reads. The answer is any
number of messages that start with "1" or "2" and hold text for stdout or stderr, and then one of "x" and the exit code.

One push and one fetch run at a time. A call that waits for its turn ends as soon as its caller has gone.
"""

import gc
import os
import select
import signal
import socket
import struct
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from typing import NoReturn

from setproctitle import setproctitle

from bbpipe.archiving.hook.call import Call, Request, receive_request
from bbpipe.archiving.hook.environment import Environment
from bbpipe.archiving.hook.fetch import HOLD_THREAD
from bbpipe.archiving.hook.sessions import Sessions
from bbpipe.pipeline import outlet
from bbpipe.pipeline.errors import EXIT_FAILED, encodable
from bbpipe.pipeline.messages import Notice

TITLE = "bbpipe-wal: worker"
LISTENER_FD = 3
TICK_SECONDS = 0.1
LIFE_SECONDS = 0.5
"""How often a caller that waits gets an empty text, as a sign of life."""
RELEASE_SECONDS = 10
STUCK_SECONDS = 2
"""How long a call whose caller has gone may keep another waiting."""
_CREDENTIALS = struct.Struct("iII")


class CallServer:
    def __init__(self, listener: socket.socket) -> None:
        self._listener = listener
        self._sessions = Sessions()
        self._calls: list[Call] = []
        self._untold: deque[Notice] = deque(maxlen=20)
        """The notices that came up while no call was open. The next call gets them."""
        self._lock = threading.Lock()
        self._environment = Environment()
        self._running: dict[str, tuple[Call, Request]] = {}
        """By action, the calls whose turn it is."""
        self._turn = threading.Condition()
        self._shown_at = 0.0
        self._is_stuck = False
        """A thread cannot be stopped, so only a new worker can go on after a call that never ends."""

    def serve(self) -> None:
        """Return once no call is open and no session is worth keeping."""
        while True:
            is_called = select.select([self._listener], [], [], TICK_SECONDS)[0]
            self._show_life()
            self._watch_running()
            if self._is_stuck or (self._environment.is_worn and not self._running):
                # front.c takes the calls that wait to a new worker.
                os._exit(0)
            if is_called:
                self._accept()
            self._sessions.close_spent()
            if not (is_called or self._sessions) and all(call.is_abandoned for call in list(self._calls)):
                return

    def tell(self, notice: Notice) -> None:
        with self._lock:
            if not self._calls:
                self._untold.append(notice)
            for call in self._calls:
                call.tell(notice)

    def _show_life(self) -> None:
        if time.monotonic() > self._shown_at + LIFE_SECONDS:
            self._shown_at = time.monotonic()
            with self._lock:
                for call in self._calls:
                    call.show_life()

    def _watch_running(self) -> None:
        """A call that waits for the store must neither hold up its server's end, nor outlast it."""
        for call, request in list(self._running.values()):
            if not call.is_abandoned:
                _ends_for_shutdown(call, request)
            elif not request.data_directory.postmaster():
                self._is_stuck |= self._running.get(request.action) == (call, request)

    def _accept(self) -> None:
        connection, _ = self._listener.accept()
        _, uid, _ = _CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
        if uid != os.geteuid():
            connection.close()
            return
        call = Call(connection)
        with self._lock:
            self._calls.append(call)
            while self._untold:
                call.tell(self._untold.popleft())
        threading.Thread(target=self._answer, args=[call], name="call").start()

    def _answer(self, call: Call) -> None:
        try:
            with suppress(OSError):
                request = receive_request(call.connection)
                if request and not _ends_for_shutdown(call, request) and self._await_turn(call, request):
                    call.end(self._carry_out(call, request))
        finally:
            with self._lock:
                self._calls.remove(call)
            call.connection.close()

    def _await_turn(self, call: Call, request: Request) -> bool:
        """Return False if the caller has gone meanwhile."""
        wanted_at = time.monotonic()
        with self._turn:
            while request.action in self._running and not call.is_abandoned:
                if not self._running[request.action][0].is_abandoned:
                    wanted_at = time.monotonic()
                self._is_stuck |= time.monotonic() - wanted_at > STUCK_SECONDS
                self._turn.wait(TICK_SECONDS)
            if call.is_abandoned:
                return False
            if self._environment.outdates_sessions(request):
                self._sessions.outdate()
            self._environment.adopt(request)
            self._running[request.action] = call, request
            return True

    def _carry_out(self, call: Call, request: Request) -> int:
        setproctitle(f"{TITLE} for {encodable(request.directory)}")
        try:
            return self._sessions.answer(call, request.directory, request.arguments)
        finally:
            with self._turn:
                del self._running[request.action]
                self._turn.notify_all()


def _ends_for_shutdown(call: Call, request: Request) -> bool:
    if not (request.action == "push" and request.data_directory.is_tired_of_archiver()):
        return False
    hint = "the rest stays in pg_wal; if no later start archives it, run `bbpipe-wal push PLACE pg_wal`"
    call.say("error", "the server is shutting down, and is not kept waiting for the store", hint)
    call.end(EXIT_FAILED)
    return True


def main() -> NoReturn:
    """Exit with 0 whatever happens. A postmaster that inherits this process would take most other ends for a crash."""
    try:
        listener = socket.socket(fileno=LISTENER_FD)
    except OSError:
        sys.exit("bbpipe-wal-worker: error: this program is started by bbpipe-wal, and not by hand")
    try:
        _detach()
        # Callers learn the process id of whoever has listened last.
        listener.listen(socket.SOMAXCONN)
        worker = CallServer(listener)
        outlet.connect(worker.tell)
        worker.serve()
        # The next call gets a new worker, while this one gives up its holds.
        listener.close()
        for thread in threading.enumerate():
            if thread.name.startswith(HOLD_THREAD):
                thread.join(RELEASE_SECONDS)
    finally:
        os._exit(0)


def _detach() -> None:
    """Let go of all that the caller had, so that nobody waits for this process, and no filesystem stays busy."""
    gc.freeze()
    setproctitle(TITLE)
    os.chdir("/")
    null = os.open(os.devnull, os.O_RDWR)
    for fd in range(LISTENER_FD):
        os.dup2(null, fd)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        signal.signal(number, lambda *_: os._exit(0))
