"""The process that does the work of bbpipe-wal, and stays for the next call.

It inherits a listening socket from front.c. A call is one message: the caller's directory and its arguments, each ended
by a zero. The answer is any number of messages that start with "1" or "2" and hold text for stdout or stderr, and then
one of "x" and the exit code.
"""

import gc
import os
import select
import signal
import socket
import struct
import sys
import threading
from collections import deque
from contextlib import suppress
from typing import NoReturn

from setproctitle import setproctitle

from bbpipe.pipeline import outlet
from bbpipe.pipeline.messages import Notice
from bbpipe.wal.call import MESSAGE_BYTES, Call
from bbpipe.wal.fetch import HOLD_THREAD
from bbpipe.wal.sessions import Sessions

LISTENER_FD = 3
TICK_SECONDS = 0.1
RELEASE_SECONDS = 10
_CREDENTIALS = struct.Struct("iII")


class CallServer:
    def __init__(self, listener: socket.socket) -> None:
        self._listener = listener
        self._sessions = Sessions()
        self._calls: list[Call] = []
        self._untold: deque[Notice] = deque(maxlen=20)
        """The notices that came up while no call was open. The next call gets them."""
        self._lock = threading.Lock()

    def serve(self) -> None:
        """Return once no call is open and no session is worth keeping."""
        while True:
            while select.select([self._listener], [], [], TICK_SECONDS)[0]:
                self._accept()
                self._sessions.close_spent()
            self._sessions.close_spent()
            if not self._sessions and all(call.is_abandoned for call in list(self._calls)):
                return

    def tell(self, notice: Notice) -> None:
        with self._lock:
            if not self._calls:
                self._untold.append(notice)
            for call in self._calls:
                call.tell(notice)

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
                if request := call.connection.recv(MESSAGE_BYTES):
                    directory, *arguments = map(os.fsdecode, request.split(b"\0")[:-1])
                    call.end(self._sessions.answer(call, directory, arguments))
        finally:
            with self._lock:
                self._calls.remove(call)
            call.connection.close()


def main() -> NoReturn:
    """Exit with 0 whatever happens. A postmaster that inherits this process would take most other ends for a crash."""
    try:
        listener = socket.socket(fileno=LISTENER_FD)
    except OSError:
        sys.exit("bbpipe-wal-worker: error: this program is started by bbpipe-wal, and not by hand")
    try:
        _detach()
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
    setproctitle("bbpipe-wal: worker")
    os.chdir("/")
    null = os.open(os.devnull, os.O_RDWR)
    for fd in range(LISTENER_FD):
        os.dup2(null, fd)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        signal.signal(number, lambda *_: os._exit(0))
