"""The ways to read a server's bulk replies. Each gives the protocol's own bytes, straight into the caller's buffer."""

import os
import select
import socket
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress

from psycopg import pq
from psycopg.pq.abc import PGresult

from bbpipe.pgformats.wire import encode_message, encode_report, encode_row
from bbpipe.pipeline._native import socket_fill
from bbpipe.pipeline.context import TICK_SECONDS
from bbpipe.pipeline.errors import RunError
from bbpipe.pipeline.tls import TlsSession
from bbpipe.server.connection import Connection, report_of, rows_of
from bbpipe.server.errors import lost_connection
from bbpipe.server.openssl import find_session

WAKE_BYTES, BACKUP_WAKE_BYTES = 256 << 10, 1 << 20
"""How much input wakes a reader. A base backup flows unasked, so more may gather than if each chunk is asked for."""
WAKE_SECONDS = 0.01


class Channel(ABC):
    """Takes over an idle connection, and reads the server's replies from it."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.socket = socket.socket(fileno=os.dup(connection.pgconn.socket))
        self._poller = select.poll()
        self._poller.register(self.socket, select.POLLIN)

    def start(self, command: str) -> None:
        """Send the command. libpq must not see the reply: it would read on into the data."""
        self._connection.send(command)
        self.take_over()
        self.wake_for(BACKUP_WAKE_BYTES)

    def take_over(self) -> None:  # noqa: B027
        """From here on, only this channel reads the connection."""

    def wake_for(self, count: int) -> None:
        """Let `wait` sleep until `count` bytes have come. Waking for every message costs more CPU than copying it."""
        with suppress(OSError):
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, count)

    def wait(self) -> bool:
        """Wait a moment for input. False means that the source has paused, though a little may have come."""
        return bool(self._poller.poll(1000 * WAKE_SECONDS))

    @abstractmethod
    def read_into(self, view: memoryview) -> int:
        """Take what has come, without waiting. A short count means that there is no more for now."""

    def fill(self, view: memoryview) -> tuple[int, float, RunError | None]:
        """Read until the view is full, the source pauses, or a tick has been spent in waiting.

        Return the count, the seconds of waiting, and the error that came after those bytes, if any.
        """
        count, waited_seconds, flowing = 0, 0.0, True
        try:
            while (count := count + self.read_into(view[count:])) < len(view) and flowing:
                since = time.monotonic()
                flowing = self.wait() and waited_seconds < TICK_SECONDS
                waited_seconds += time.monotonic() - since
        except RunError as error:
            return count, waited_seconds, error
        return count, waited_seconds, None


class DirectChannel(Channel):
    """Works on the socket or the TLS session itself, so it can also send past libpq."""

    @abstractmethod
    def write(self, view: memoryview) -> int:
        """Send what fits, without waiting, and give its size. The loss of the connection shows only in a read."""


class PlainChannel(DirectChannel):
    def write(self, view: memoryview) -> int:
        try:
            return self.socket.send(view, socket.MSG_NOSIGNAL)
        except OSError:
            return 0

    def read_into(self, view: memoryview) -> int:
        try:
            count = self.socket.recv_into(view)
        except BlockingIOError:
            return 0
        except OSError as error:
            raise lost_connection(error.strerror or str(error)) from None
        if not count:
            raise lost_connection("it was closed")
        return count

    def fill(self, view: memoryview) -> tuple[int, float, RunError | None]:
        count, waited_seconds, error_number = socket_fill(self.socket.fileno(), view, WAKE_SECONDS, TICK_SECONDS)
        if not error_number:
            return count, waited_seconds, None
        cause = os.strerror(error_number) if error_number > 0 else "it was closed"
        return count, waited_seconds, lost_connection(cause)


class TlsChannel(DirectChannel):
    """Decrypts with the session that libpq made, and so with all the checks that libpq made on it."""

    def __init__(self, connection: Connection, session: TlsSession) -> None:
        super().__init__(connection)
        self._session = session
        self._trouble: str | None = None

    def take_over(self) -> None:
        self._session.buffer_input(WAKE_BYTES)

    def write(self, view: memoryview) -> int:
        # If the connection has ended, the next read says why.
        count, _ = self._session.write(bytes(view))
        return count

    def read_into(self, view: memoryview) -> int:
        count = 0
        if not self._trouble:
            count, self._trouble = self._session.read_into(view)
        if self._trouble and not count:
            raise lost_connection(self._trouble)
        return count


class LibpqChannel(Channel):
    """For a session that cannot be taken over: libpq reads, and its results are framed again."""

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._notices: deque[bytes] = deque()
        self._messages = self._with_notices(self._reframe())
        self._unread = memoryview(b"")

    def start(self, command: str) -> None:
        pgconn = self._connection.pgconn
        usual_handler = pgconn.notice_handler

        # A warning of a damaged page or a skipped link is part of the reply, but libpq hands it to a callback.
        def on_notice(result: PGresult) -> None:
            if result.error_field(pq.DiagnosticField.SEVERITY_NONLOCALIZED) not in (b"FATAL", b"PANIC"):
                self._notices.append(encode_report(report_of(result)))
            elif usual_handler:
                usual_handler(result)

        pgconn.notice_handler = on_notice
        self._connection.send(command)

    def read_into(self, view: memoryview) -> int:
        count = 0
        while count < len(view):
            self._unread = self._unread or memoryview(next(self._messages, b""))
            if not self._unread:
                break
            piece = self._unread[: len(view) - count]
            view[count : count + len(piece)] = piece
            self._unread = self._unread[len(piece) :]
            count += len(piece)
        return count

    def _with_notices(self, messages: Iterator[bytes]) -> Iterator[bytes]:
        """Each notice goes ahead of the data that came after it."""
        for message in messages:
            while self._notices:
                yield self._notices.popleft()
            yield message

    def _reframe(self) -> Iterator[bytes]:
        """The messages, with an empty one whenever the next has not come yet."""
        pgconn = self._connection.pgconn
        while True:
            while pgconn.is_busy():
                yield b""
                self._connection.wait_for_input(0)
            result = pgconn.get_result()
            if result is None:
                return
            if result.status == pq.ExecStatus.FATAL_ERROR:
                yield encode_report(report_of(result))
            elif result.status == pq.ExecStatus.COPY_OUT:
                yield from self._reframe_copy()
            else:
                if result.status == pq.ExecStatus.TUPLES_OK:
                    yield encode_message(b"T")
                    yield from map(encode_row, rows_of(result))
                yield encode_message(b"C")

    def _reframe_copy(self) -> Iterator[bytes]:
        yield encode_message(b"H")
        while (payload := self._connection.copy_data()) is not None:
            if payload:
                yield encode_message(b"d", payload)
            elif not self._connection.wait_for_input(0):
                yield b""
        yield encode_message(b"c")


def open_channel(connection: Connection, notice: Callable[[str], None]) -> Channel:
    pgconn = connection.pgconn
    try:
        session = find_session(pgconn)
    except LookupError as obstacle:
        notice(f"{obstacle}, so the backup is read through libpq, which is slower")
        return LibpqChannel(connection)
    return TlsChannel(connection, session) if session else PlainChannel(connection)
