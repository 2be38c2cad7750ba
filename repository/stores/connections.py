"""The HTTP connections that the clients of S3 and Azure are given, so that no step of a request can hang."""

import socket
import threading
from collections.abc import Mapping
from contextlib import suppress
from ipaddress import ip_address
from typing import Any

from urllib3 import HTTPConnectionPool, HTTPSConnectionPool
from urllib3.connection import HTTPConnection, HTTPSConnection
from urllib3.exceptions import ConnectTimeoutError, NewConnectionError
from urllib3.util.connection import allowed_gai_family

from bbpipe.repository.stores.deadline import current_limit, within
from bbpipe.repository.stores.timed_socket import TimedSocket


class _Uploader(threading.local):
    got_no_answer = False
    """Whether this thread's last request with a body got no answer.

    The store may have refused it from its headers, with an answer that was lost when it closed the connection. So the
    next one asks leave to send its body. To ask every time would cost each part and each segment a round trip.
    """


_uploader = _Uploader()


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
    pass


class _HttpPool(HTTPConnectionPool):
    ConnectionCls = _TimedConnection


class _HttpsPool(HTTPSConnectionPool):
    ConnectionCls = _TimedTlsConnection


POOL_CLASSES = {"http": _HttpPool, "https": _HttpsPool}
"""For a urllib3 pool manager's `pool_classes_by_scheme`. Requests must be made inside `deadline.limited`."""
