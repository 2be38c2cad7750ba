"""Moves the large bodies of requests and answers with few wake-ups, and with no Python for each TLS record."""

import _ssl
import ctypes
import os
import socket
import ssl
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from bbpipe.pipeline import outlet
from bbpipe.pipeline._native import socket_fill
from bbpipe.pipeline.tls import TlsSession

BULK_BYTES = 128 << 10
"""For less than this, the socket's own methods are as quick."""
_WAKE_BYTES = 512 << 10
_TLS_INPUT_BYTES = 128 << 10
_TLS_HELD_BYTES = 32 << 10
"""A session that has run dry may still hold the start of a record, though less than this."""


class BulkSocket:
    """A socket that has a timeout. Its two methods do as the socket's own do, but move more in one call."""

    def __init__(self, sock: socket.socket) -> None:
        self._sock = sock
        self._session = _session_of(sock) if isinstance(sock, ssl.SSLSocket) else None
        if self._session:
            self._session.buffer_input(_TLS_INPUT_BYTES)

    def send(self, data: memoryview) -> int:
        if self._session:
            # Otherwise each record would go through the network stack by itself.
            with self._option(socket.IPPROTO_TCP, socket.TCP_CORK, 1, 0):
                count, end = self._session.write(data, self._seconds)
            return _judged(count, end)
        return self._sock.send(data)

    def recv_into(self, view: memoryview) -> int:
        """The peer must be about to send enough to fill the view, or to close."""
        if isinstance(self._sock, ssl.SSLSocket) and not self._session:
            return self._sock.recv_into(view)
        # To wake for each packet would cost more than to copy it. No wait may be for more bytes than are left, so the
        # end of the view is left to later calls.
        wake_bytes = min(_WAKE_BYTES, len(view) // 4)
        front = view[: -wake_bytes - _TLS_HELD_BYTES]
        with self._option(socket.SOL_SOCKET, socket.SO_RCVLOWAT, wake_bytes, 1):
            if self._session:
                return _judged(*self._session.read_into(front, self._seconds))
            count, _, error = socket_fill(self._sock.fileno(), front, self._seconds, self._seconds)
        if error < 0:
            return count
        return _judged(count, os.strerror(error) if error else None)

    @property
    def _seconds(self) -> float:
        return self._sock.gettimeout() or 0

    @contextmanager
    def _option(self, level: int, name: int, during: int, after: int) -> Iterator[None]:
        self._sock.setsockopt(level, name, during)
        try:
            yield
        finally:
            self._sock.setsockopt(level, name, after)


def _judged(count: int, end: str | None) -> int:
    if end:
        raise ConnectionResetError(f"the connection broke off: {end}")
    if not count:
        raise TimeoutError
    return count


def _session_of(sock: ssl.SSLSocket) -> TlsSession | None:
    """Find OpenSSL's session, for which Python has no call. Give None, with a notice, if it cannot be proved to be it.

    CPython's object begins with three pointers: to a weak reference to the socket, to the session, and to the context.
    The second is followed only if the other two are as expected.
    """
    inner: Any = sock._sslobj  # type: ignore[attr-defined]
    pointers = (ctypes.c_void_p * 3).from_address(id(inner) + object.__basicsize__)
    references = [id(each) for each in weakref.getweakrefs(sock)]
    if pointers[0] in references and pointers[1] and pointers[2] == id(sock.context):
        # A Python that has OpenSSL built in may hide its functions.
        with suppress(OSError, AttributeError):
            session = TlsSession(ctypes.CDLL(_ssl.__file__), pointers[1])
            if session.fd == sock.fileno():
                return session
    _tell_of_slow_tls()
    return None


@cache
def _tell_of_slow_tls() -> None:
    outlet.notice("this Python's OpenSSL cannot be reached directly, so TLS to the store takes more CPU time")
