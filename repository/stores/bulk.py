"""Moves the large bodies of requests and answers with few wake-ups, and with no Python for each TLS record."""

import _ssl
import ctypes
import select
import socket
import ssl
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from bbpipe.pipeline import outlet
from bbpipe.pipeline.tls import TlsSession

BULK_BYTES = 64 << 10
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
                if count := self._session.write(data):
                    return count
        # This waits for room, or raises what is wrong.
        return self._sock.send(data)

    def recv_into(self, view: memoryview) -> int:
        """The peer must be about to send enough to fill the view, or to close."""
        if self._session:
            count, end = self._session.read_into(view)
            if not (count or end):
                self._await(len(view) - _TLS_HELD_BYTES)
                count, end = self._session.read_into(view)
            if count:
                return count
            if end:
                raise ConnectionResetError(f"the answer broke off: {end}")
        elif not isinstance(self._sock, ssl.SSLSocket):
            self._await(len(view))
        return self._sock.recv_into(view)

    def _await(self, coming_bytes: int) -> None:
        """Wait for many bytes, or until the timeout. To wake for each packet would cost more than to copy it."""
        waiter = select.poll()
        waiter.register(self._sock, select.POLLIN)
        with self._option(socket.SOL_SOCKET, socket.SO_RCVLOWAT, min(coming_bytes, _WAKE_BYTES), 1):
            waiter.poll(1000 * (self._sock.gettimeout() or 0))
        if not waiter.poll(0):
            raise TimeoutError

    @contextmanager
    def _option(self, level: int, name: int, during: int, after: int) -> Iterator[None]:
        self._sock.setsockopt(level, name, during)
        try:
            yield
        finally:
            self._sock.setsockopt(level, name, after)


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
            library = ctypes.CDLL(_ssl.__file__)
            if library.SSL_get_fd(ctypes.c_void_p(pointers[1])) == sock.fileno():
                return TlsSession(library, pointers[1])
    _tell_of_slow_tls()
    return None


@cache
def _tell_of_slow_tls() -> None:
    outlet.notice("this Python's OpenSSL cannot be reached directly, so TLS to the store takes more CPU time")
