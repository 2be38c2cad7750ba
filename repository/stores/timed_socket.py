"""A socket to a remote store, which holds each request to its deadline, and hears a refusal in mid-upload."""

import fcntl
import io
import socket
import struct
import termios
from typing import Any

from bbpipe.repository.stores.bulk import BULK_BYTES, BulkSocket
from bbpipe.repository.stores.deadline import Deadline, Limit

_LOOKS_PER_TIMEOUT = 8
_GLANCE_SECONDS = 0.001
_HEAD_BYTES = 8 << 10
"""How far the client reads ahead of what it knows to be coming. It must be less than BULK_BYTES."""
_LEAVE = b"HTTP/1.1 100"
_LEAVE_SECONDS = 3.0
"""How long to wait for leave to send a body. Some proxies never give it."""


class TimedSocket:
    """Stands in for the socket of an HTTP connection. Call `begin` before each request."""

    def __init__(self, sock: Any, limit: Limit) -> None:
        self.sock = sock
        self._bulk: BulkSocket | None = None
        self.begin(limit)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.sock, name)

    def begin(self, limit: Limit, *, asks_leave: bool = False) -> None:
        """With `asks_leave`, the request has "Expect: 100-continue", and its body waits for the first answer."""
        self.is_cut_short = False
        """Whether the rest of the request is dropped, since the store has answered or closed the connection."""
        self._deadline, self._asks_leave = Deadline(limit), asks_leave
        self._leave_seconds = min(_LEAVE_SECONDS, limit.seconds / 2)
        self._read_ahead, self._unsent_bytes, self._is_written = b"", 0, False
        # TLS inside a proxy's TLS is no real socket, and cannot take up a write that has timed out.
        self.sock.settimeout(limit.seconds / (_LOOKS_PER_TIMEOUT if isinstance(self.sock, socket.socket) else 1))

    def settimeout(self, seconds: float | None) -> None:
        """The deadline takes the place of the client's timeouts."""

    def sendall(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        try:
            while rest and not self.is_cut_short:
                sent_bytes = self._send(rest)
                if sent_bytes is None:
                    self.is_cut_short = self._has_answered(0)
                else:
                    rest = rest[sent_bytes:]
            if self._asks_leave and not self.is_cut_short:
                self._asks_leave = False
                self.is_cut_short = self._has_answered(self._leave_seconds)
        except OSError:
            # A store that refuses an upload from its headers answers and closes. That answer may still be readable.
            self.is_cut_short = True

    def recv_into(self, buffer: Any) -> int:
        if self._read_ahead:
            data, self._read_ahead = self._read_ahead[: len(buffer)], self._read_ahead[len(buffer) :]
            buffer[: len(data)] = data
            return len(data)
        while True:
            count: int | None = None
            try:
                count = self._mover_of(len(buffer)).recv_into(buffer)
            except TimeoutError as error:
                self._note_standstill(error)
            self._deadline.earn(count or 0)
            self._deadline.check("the answer did not come, or too slowly")
            if count is not None:
                return count

    def makefile(self, mode: str) -> io.BufferedReader:
        """The client calls this once for each request, when it turns to the answer."""
        self._is_written = True
        self._deadline.note_sent()
        return io.BufferedReader(_AnswerStream(self), _HEAD_BYTES)

    def _send(self, data: memoryview) -> int | None:
        """Send once, and return the count of bytes, or None if the socket has stood still for a while."""
        self._deadline.check("the request was not read, or too slowly")
        try:
            sent_bytes: int = self._mover_of(len(data)).send(data)
        except TimeoutError as error:
            self._note_standstill(error)
            return None
        self._deadline.earn(sent_bytes)
        return sent_bytes

    def _mover_of(self, size: int) -> Any:
        """The client asks for a large read only inside a body that has so much left, as `BulkSocket` needs."""
        if size < BULK_BYTES or not isinstance(self.sock, socket.socket):
            return self.sock
        self._bulk = self._bulk or BulkSocket(self.sock)
        return self._bulk

    def _note_standstill(self, error: TimeoutError) -> None:
        """The kernel takes megabytes at once. On a slow link, they are still leaving while no call makes progress."""
        # With a number, it is the kernel that has given the connection up.
        if error.errno:
            raise error
        [unsent_bytes] = struct.unpack("i", fcntl.ioctl(self.sock.fileno(), termios.TIOCOUTQ, bytes(4)))
        self._deadline.earn(max(0, self._unsent_bytes - unsent_bytes))
        if self._unsent_bytes and not unsent_bytes and self._is_written:
            self._deadline.note_sent()
        self._unsent_bytes = unsent_bytes

    def _has_answered(self, wait_seconds: float) -> bool:
        """Whether the store has closed, or begun an answer other than leave to send. The client reads that again."""
        look_seconds = self.sock.gettimeout()
        self.sock.settimeout(max(wait_seconds, _GLANCE_SECONDS))
        try:
            while len(self._read_ahead) < len(_LEAVE):
                if not (data := self.sock.recv(len(_LEAVE) - len(self._read_ahead))):
                    return True
                self._read_ahead += data
                self._deadline.check("the answer came too slowly")
        except TimeoutError:
            return False
        finally:
            self.sock.settimeout(look_seconds)
        return not self._read_ahead.endswith(b" 100")


class _AnswerStream(io.RawIOBase):
    def __init__(self, timed: TimedSocket) -> None:
        self._timed = timed
        self.readinto = timed.recv_into  # type: ignore[method-assign]
        # The connection may be closed before its last answer is read. A socket stays open as long as a file of it does.
        self._file = timed.sock.makefile("rb", 0)

    def readable(self) -> bool:
        return True

    def fileno(self) -> int:
        return int(self._timed.fileno())

    def close(self) -> None:
        self._file.close()
        super().close()
