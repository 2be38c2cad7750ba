"""The HTTP connections that the clients of S3 and Azure are given, so that no step of a request can hang."""

import os
import socket
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from http.client import IncompleteRead
from ipaddress import ip_address
from ssl import SSLContext
from typing import Any

from urllib3 import HTTPConnectionPool, HTTPSConnectionPool
from urllib3.connection import HTTPConnection, HTTPSConnection
from urllib3.exceptions import ConnectTimeoutError, NewConnectionError
from urllib3.util.connection import allowed_gai_family
from urllib3.util.ssl_ import create_urllib3_context

from bbpipe.pipeline.quantities import MIB
from bbpipe.repository.stores.deadline import current_limit, within
from bbpipe.repository.stores.timed_socket import TimedSocket
from bbpipe.repository.stores.transfer import ViewStream


class _Uploader(threading.local):
    got_no_answer = False
    """Whether this thread's last request with a body got no answer.

    The store may have refused it from its headers, with an answer that was lost when it closed the connection. So the
    next one asks leave to send its body. To ask every time would cost each part and each segment a round trip.
    """


_uploader = _Uploader()
_loading_authorities = threading.Lock()


class _TimedConnection(HTTPConnection):
    sock: Any
    timeout: Any
    _has_body = False

    def request(
        self, method: str, url: str, body: Any = None, headers: Mapping[str, Any] | None = None, **options: Any
    ) -> None:
        if self.sock is None:
            self.connect()
        if not isinstance(self.sock, TimedSocket):
            self.sock = TimedSocket(self.sock, current_limit())
        # By default, a body is sent in pieces of 16 or 128 KiB. Those of a `ViewStream` take no memory.
        self.blocksize = sys.maxsize if isinstance(body, ViewStream) else MIB
        headers = headers or {}
        self._has_body = int(headers.get("Content-Length", 0)) > 0
        asks_leave = self._has_body and _uploader.got_no_answer
        if asks_leave:
            headers = {**headers, "Expect": "100-continue"}
        if self._has_body:
            _uploader.got_no_answer = True
        self.sock.begin(current_limit(), asks_leave=asks_leave)
        super().request(method, url, body, headers, **options)

    def getresponse(self) -> Any:
        sock = self.sock
        response = super().getresponse()
        if self._has_body:
            _uploader.got_no_answer = False
        if sock.is_cut_short:
            # The store would take the next request for the rest of this one.
            self.sock = None
            sock.close()
            if response.status < 300:
                response.close()
                raise ConnectionAbortedError("an upload was called a success before it had been sent")
        return response

    def _new_conn(self) -> socket.socket:
        """Try each address of the host, in its share of the time. The TLS handshake then gets the whole time anew."""
        name, seconds = self._dns_host, current_limit().seconds
        addresses = self._addresses(seconds)
        self.timeout = seconds / len(addresses)
        try:
            for address in addresses:
                self._dns_host = address
                try:
                    sock = super()._new_conn()
                    break
                except ConnectTimeoutError:
                    # This is also the base class of a refused connection's error.
                    if address == addresses[-1]:
                        raise
        finally:
            self._dns_host = name
        sock.settimeout(seconds)
        return sock

    def _addresses(self, seconds: float) -> list[str]:
        name = self._dns_host.strip("[]")
        with suppress(ValueError):
            ip_address(name)
            return [name]
        try:
            found = within(
                seconds,
                f"looking up {name}",
                lambda: socket.getaddrinfo(name, self.port, allowed_gai_family(), socket.SOCK_STREAM),
            )
        except (OSError, UnicodeError) as error:
            raise NewConnectionError(self, f"cannot look up {name}: {error}") from None
        return list(dict.fromkeys(str(address[0]) for *_, address in found))

    def _tunnel(self) -> None:
        """A proxy's answer to CONNECT can trickle too. TLS is then set up on the bare socket."""
        bare = self.sock
        self.sock = TimedSocket(bare, current_limit())
        super()._tunnel()
        self.sock = bare
        bare.settimeout(current_limit().seconds)


class _TimedTlsConnection(_TimedConnection, HTTPSConnection):
    def connect(self) -> None:
        """The client would parse all the authorities' certificates for each connection, which can take 0.1 s."""
        authorities = self.ca_certs
        # A proxy's own TLS is set up from the same attributes.
        if not authorities or self.ca_cert_dir or self.cert_file or (self.proxy and self.proxy.scheme == "https"):
            super().connect()
            return
        with _loading_authorities:
            self.ssl_context = _context_trusting(authorities, os.stat(authorities).st_mtime_ns)
        self.ca_certs = None
        try:
            super().connect()
        finally:
            self.ca_certs = authorities


@lru_cache(4)
def _context_trusting(ca_file: str, changed_at: int) -> SSLContext:
    """`changed_at` lets a service that runs for months see a new file."""
    context = create_urllib3_context()
    context.load_verify_locations(ca_file)
    return context


class _HttpPool(HTTPConnectionPool):
    ConnectionCls = _TimedConnection


class _HttpsPool(HTTPSConnectionPool):
    ConnectionCls = _TimedTlsConnection


POOL_CLASSES = {"http": _HttpPool, "https": _HttpsPool}
"""For a urllib3 pool manager's `pool_classes_by_scheme`. Requests must be made inside `deadline.limited`."""


def read_body_into(response: Any, view: memoryview) -> int:
    """Read the body of one of urllib3's responses into the view, and return its size, which may be the greater.

    The response's own `readinto` would allocate the body and then copy it.
    """
    body, size = response._fp, 0
    # This turns errors into urllib3's own, and closes the connection or gives it back to its pool.
    with response._error_catcher():
        while size < len(view) and (count := body.readinto(view[size:])):
            size += count
        if size < len(view) and body.length:
            raise IncompleteRead(b"", body.length)
        size += len(body.read())
    response.length_remaining = 0
    return size
