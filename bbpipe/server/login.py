"""Drives libpq through connecting step by step, so that a wait can be cancelled and the socket swapped for MPTCP."""

import os
import select
import socket
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from psycopg import pq
from psycopg.conninfo import make_conninfo
from psycopg.pq.abc import PGconn, PGresult

from bbpipe.pipeline.context import TICK_SECONDS
from bbpipe.pipeline.errors import RunError
from bbpipe.server.endpoint import HOST_LISTS, Endpoint, host_rows
from bbpipe.server.libpq import ask_for_error_codes
from bbpipe.server.refusals import UnreachableError, login_failure
from bbpipe.server.sockets import borrowed, bound_silence, swap_for_mptcp


def options_of(pgconn: PGconn) -> dict[str, str]:
    """The options that have a value, from wherever libpq took them."""
    return {option.keyword.decode(): os.fsdecode(option.val) for option in pgconn.info if option.val}


def message_of(pgconn: PGconn) -> str:
    return pgconn.error_message.decode(errors="backslashreplace").strip()


class Login:
    def __init__(self, endpoint: Endpoint, check: Callable[[], None]) -> None:
        self._endpoint = endpoint
        self._check = check
        self._timeouts: list[str] = []
        self.mptcp_refusal: str | None = None
        """Why this host could not offer MPTCP."""

    def connect(self, options: Mapping[str, str], on_notice: Callable[[PGresult], None]) -> PGconn:
        while True:
            pgconn = pq.PGconn.connect_start(os.fsencode(make_conninfo("", **options)))
            pgconn.notice_handler = on_notice
            ask_for_error_codes(pgconn)
            if self._drive(pgconn):
                with borrowed(pgconn.socket) as sock:
                    bound_silence(sock, options_of(pgconn), self._endpoint.timeout_seconds)
                return pgconn
            others = _other_hosts(pgconn)
            pgconn.finish()
            if not others:
                raise UnreachableError("\n".join(self._timeouts))
            options = {**options, **others}

    def _drive(self, pgconn: PGconn) -> bool:
        """Poll libpq until it has logged in. Return False if a host accepted the connection but then timed out."""
        step: int = pq.PollingStatus.WRITING
        last_status: int = pq.ConnStatus.STARTED
        while step != pq.PollingStatus.OK:
            if pgconn.status == pq.ConnStatus.BAD:
                raise self._failure(pgconn, last_status)
            last_status = pgconn.status
            dialling = last_status == pq.ConnStatus.STARTED
            if dialling and self._endpoint.mptcp != "off" and not self.mptcp_refusal:
                self._swap(pgconn)
            if not self._wait(pgconn, select.POLLIN if step == pq.PollingStatus.READING else select.POLLOUT):
                where = f'"{os.fsdecode(pgconn.host)}", port {pgconn.port.decode()}'
                self._timeouts.append(f"connection to server at {where} failed: timeout expired")
                if not dialling:
                    return False
                # libpq applies connect_timeout only in its blocking call. Shutting the socket down makes it try its
                # next address.
                with borrowed(pgconn.socket) as sock, suppress(OSError):
                    sock.shutdown(socket.SHUT_RDWR)
            step = pgconn.connect_poll()
        return True

    def _failure(self, pgconn: PGconn, last_status: int) -> RunError:
        options = options_of(pgconn)
        insists_on_tls = options.get("sslmode") in ("require", "verify-ca", "verify-full")
        return login_failure(
            "\n".join([*self._timeouts, message_of(pgconn)]),
            is_sql=options.get("replication") != "true",
            needs_password=pgconn.needs_password,
            in_handshake=insists_on_tls and last_status == pq.ConnStatus.SSL_STARTUP,
        )

    def _swap(self, pgconn: PGconn) -> None:
        try:
            with borrowed(pgconn.socket) as sock:
                swap_for_mptcp(sock, pgconn.hostaddr.decode(), int(pgconn.port or 5432))
        except OSError as error:
            self.mptcp_refusal = f"this host cannot open an MPTCP socket with these options ({error.strerror})"

    def _wait(self, pgconn: PGconn, event: int) -> bool:
        setting = options_of(pgconn).get("connect_timeout")
        try:
            seconds = self._endpoint.timeout_seconds if setting is None else int(setting)
        except ValueError:
            raise RunError("connect_timeout is not a whole number", "give it in seconds") from None
        deadline = time.monotonic() + seconds
        poller = select.poll()
        poller.register(pgconn.socket, event)
        while not poller.poll(1000 * TICK_SECONDS):
            self._check()
            if seconds > 0 and time.monotonic() > deadline:
                return False
        return True


def _other_hosts(pgconn: PGconn) -> dict[str, str]:
    """Return the host, hostaddr and port options without the host being tried, or nothing if no other is left."""
    tried = (os.fsdecode(pgconn.host), pgconn.port.decode() or "5432")
    rows = host_rows(options_of(pgconn))
    others = [row for row in rows if (row[0] or row[1], row[2] or "5432") != tried]
    if not 0 < len(others) < len(rows):
        return {}
    columns = zip(HOST_LISTS, zip(*others, strict=True), strict=True)
    return {name: ",".join(values) for name, values in columns if any(values)}
