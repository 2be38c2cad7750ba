"""A connection to a server, through libpq. Every wait on it is bounded and can be cancelled."""

import os
import select
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Self

from psycopg import OperationalError, pq
from psycopg.conninfo import make_conninfo
from psycopg.pq.abc import PGresult

from bbpipe.pgformats.lsn import parse_lsn
from bbpipe.pgformats.recovery import primary_conninfo
from bbpipe.pgformats.versions import NEWEST, OLDEST
from bbpipe.pgformats.wire import ServerReport
from bbpipe.pipeline.context import TICK_SECONDS, Context
from bbpipe.pipeline.errors import Cancelled, RunError
from bbpipe.server.cancel import cancel_command
from bbpipe.server.endpoint import Endpoint, NetworkRoute
from bbpipe.server.errors import behind_pooler, lost_connection, server_error, silent_server, unknown_version
from bbpipe.server.login import Login, message_of, options_of
from bbpipe.server.sockets import await_close

Row = list[bytes | None]
_COPYING = (pq.ExecStatus.COPY_IN, pq.ExecStatus.COPY_OUT, pq.ExecStatus.COPY_BOTH)
_UNIT_SECONDS = {"": 0, "ms": 0.001, "s": 1, "min": 60, "h": 3600, "d": 86400}
_PING_OPTIONS = {"connect_timeout": "2", "target_session_attrs": "any"}
FAREWELL_SECONDS = 0.5
"""How long the server gets for each step of ending a session."""


class Connection:
    """A connection for replication commands or, with `sql`, for queries. Without a context, nothing cancels a wait.

    With `as_wal_sender` too, it takes both.
    """

    def __init__(
        self, endpoint: Endpoint, context: Context | None, *, sql: bool = False, as_wal_sender: bool = False
    ) -> None:
        self.endpoint = endpoint
        self.is_sql = sql
        self._check: Callable[[], None] = context.check if context else lambda: None
        options = {"fallback_application_name": "bbpipe", **endpoint.options, **endpoint.overrides()}
        options["replication"] = "true" if not sql else "database" if as_wal_sender else "false"
        if not sql:
            # A .pgpass file matches replication connections by this database name.
            options.setdefault("dbname", "replication")
        elif endpoint.setting("dbname") in ("", "replication"):
            options["dbname"] = "postgres"
        login = Login(endpoint, self._check)
        self._at_login: list[ServerReport] = []
        self.pgconn = login.connect(options, lambda result: self._at_login.append(report_of(result)))
        self.pgconn.nonblocking = 1
        self.mptcp_refusal = login.mptcp_refusal
        self.major = self.pgconn.server_version // 10_000
        self._fatal: ServerReport | None = None
        self.pgconn.notice_handler = lambda result: self._on_notice(result, context)
        if not OLDEST.major <= self.major <= NEWEST.major:
            self.close()
            raise unknown_version(self.major)
        if sql:
            self._refuse_pooler()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def is_idle(self) -> bool:
        return self.pgconn.transaction_status == pq.TransactionStatus.IDLE

    @property
    def route(self) -> NetworkRoute:
        """The host, address and port that this connection has reached."""
        return NetworkRoute(*map(os.fsdecode, (self.pgconn.host, self.pgconn.hostaddr, self.pgconn.port)))

    def is_server_stopping(self) -> bool:
        """Whether the server, or a balancer before it, turns new connections away, as from the start of a shutdown."""
        options = {**options_of(self.pgconn), **asdict(self.route), **_PING_OPTIONS}
        return pq.PGconn.ping(os.fsencode(make_conninfo("", **options))) in (pq.Ping.REJECT, pq.Ping.NO_RESPONSE)

    def close(self) -> None:
        """End the session.

        If it is idle, wait briefly for the server to close its end, so that the WAL sender and the temporary
        replication slots are free for the next connection.
        """
        if not self.is_idle:
            self.pgconn.finish()
            return
        with socket.socket(fileno=os.dup(self.pgconn.socket)) as sock:
            self.pgconn.finish()
            await_close(sock, FAREWELL_SECONDS)

    def query(self, command: str, failed_to: str | None = None) -> list[Row]:
        """Run a command to its end, or to the start of its COPY stream, and return the rows."""
        self.send(command)
        return self.results(failed_to or f"could not run {command.partition(' ')[0]}")

    def call(self, query: str, parameters: list[bytes], failed_to: str = "could not run a query") -> list[Row]:
        """Run a query whose parameters and results are all in binary form."""
        with self._watched():
            formats = [pq.Format.BINARY] * len(parameters)
            self.pgconn.send_query_params(query.encode(), parameters, None, formats, pq.Format.BINARY)
        self._flush()
        return self.results(failed_to)

    def each_row(self, query: str, failed_to: str) -> Iterator[Row]:
        """Yield a query's rows one at a time, for a result that may be too large to hold."""
        self.send(query)
        self.pgconn.set_single_row_mode()
        while result := self.next_result():
            if result.status == pq.ExecStatus.FATAL_ERROR:
                raise self._failure(result, failed_to)
            yield from rows_of(result)

    def value(self, query: str, failed_to: str | None = None) -> str:
        """The first value of a query's result. NULL gives an empty string."""
        return os.fsdecode(self.query(query, failed_to)[0][0] or b"")

    def show(self, setting: str) -> str:
        return self.value(f"SHOW {setting}")

    def show_seconds(self, setting: str) -> float:
        text = self.show(setting)
        number = text.rstrip("dhimns")
        return int(number) * _UNIT_SECONDS[text.removeprefix(number)]

    def send(self, command: str) -> None:
        with self._watched():
            self.pgconn.send_query(os.fsencode(command))
        self._flush()

    def results(self, failed_to: str) -> list[Row]:
        rows: list[Row] = []
        error = None
        while result := self.next_result(after_error=error is not None):
            if result.status in _COPYING:
                break
            if result.status == pq.ExecStatus.FATAL_ERROR:
                error = error or self._failure(result, failed_to)
            rows += rows_of(result)
        if error:
            raise error
        return rows

    def next_result(self, *, after_error: bool = False) -> PGresult | None:
        since = time.monotonic()
        try:
            while self.pgconn.is_busy():
                self.wait_for_input(TICK_SECONDS)
                self.check_silence(since)
        except RunError:
            if after_error:
                return None
            raise
        except Cancelled:
            # A server that is waiting or working does not notice that its client has gone.
            cancel_command(self.pgconn)
            raise
        return self.pgconn.get_result()

    def put_copy_data(self, payload: bytes) -> None:
        with self._watched():
            self.pgconn.put_copy_data(payload)
        self._flush()

    def put_copy_end(self) -> None:
        with self._watched():
            self.pgconn.put_copy_end()
        self._flush()

    def copy_data(self) -> memoryview | None:
        """Return the next message of a COPY stream: an empty one if none has come yet, and None at the end."""
        with self._watched():
            count, payload = self.pgconn.get_copy_data(1)
        return None if count < 0 else memoryview(payload)

    def wait_for_input(self, timeout_seconds: float) -> bool:
        arrived = self._poll(select.POLLIN, timeout_seconds)
        with self._watched():
            self.pgconn.consume_input()
        return arrived

    def notice_loss(self, timeout_seconds: float) -> None:
        """Watch an idle connection for that long, and raise if it has ended."""
        self.wait_for_input(timeout_seconds)
        # This makes libpq parse its input, so the server's reason is known before the end of the connection is seen.
        self.pgconn.is_busy()

    def begin_farewell(self) -> None:
        """From now on, ignore cancellation and use a short timeout, for commands that must be sent as the run ends."""
        self.endpoint, self._check = replace(self.endpoint, timeout_seconds=FAREWELL_SECONDS), lambda: None

    @contextmanager
    def patiently(self) -> Iterator[None]:
        """Turn off the timeout on silence in the block, for queries that may rightly take long."""
        endpoint, self.endpoint = self.endpoint, replace(self.endpoint, timeout_seconds=0)
        try:
            yield
        finally:
            self.endpoint = endpoint

    def check_silence(self, since: float) -> None:
        if 0 < self.endpoint.timeout_seconds < time.monotonic() - since:
            raise silent_server(self.endpoint.timeout_seconds)

    def standby_conninfo(self) -> str:
        """Return a primary_conninfo that connects as this connection did, but with all the hosts that the user gave."""
        options = options_of(self.pgconn)
        for name in ("host", "hostaddr", "port", "target_session_attrs", "dbname"):
            options[name] = self.endpoint.setting(name)
        ours = ["replication", "fallback_application_name"]
        # The server's own libpq may be older, and refuses options that it does not know.
        defaults = {option.keyword.decode(): option.compiled for option in self.pgconn.info}
        given = {name: value for name, value in options.items() if os.fsencode(value) != defaults[name]}
        if given.get("sslcertmode") == "allow":
            del given["sslcertmode"]
        return primary_conninfo({name: value for name, value in given.items() if name not in ours})

    def _refuse_pooler(self) -> None:
        """Raise an error if the connection leads to a pooler.

        A pooler makes up the process id that it gives at login, whereas a plain TCP proxy passes on the real one.
        """
        # A standby refuses a serializable transaction, which may be the role's default.
        [[pid]] = self.query("BEGIN ISOLATION LEVEL READ COMMITTED; SELECT pg_catalog.pg_backend_pid(); COMMIT")
        if int(pid or 0) != self.pgconn.backend_pid:
            self.close()
            raise behind_pooler()

    def _flush(self) -> None:
        since = time.monotonic()
        with self._watched():
            while self.pgconn.flush():
                self._poll(select.POLLOUT, TICK_SECONDS)
                self.check_silence(since)

    def _poll(self, event: int, timeout_seconds: float) -> bool:
        self._check()
        poller = select.poll()
        with self._watched():
            poller.register(self.pgconn.socket, event)
        return bool(poller.poll(1000 * timeout_seconds))

    @contextmanager
    def _watched(self) -> Iterator[None]:
        """Turn a failure of libpq in the block into a RunError that says why the connection was lost."""
        try:
            yield
        except OperationalError:
            raise self._lost() from None

    def _lost(self) -> RunError:
        if self._fatal:
            return server_error("the server ended the connection", self._fatal)
        return lost_connection(message_of(self.pgconn).partition("\n")[0] or "it was closed")

    def _failure(self, result: PGresult, failed_to: str) -> RunError:
        report = report_of(result)
        return server_error(failed_to, report) if report.sqlstate else self._lost()

    def relay_login_warnings(self, context: Context) -> None:
        """Such as that the password will soon expire. Each connection gets them, so a run asks only one."""
        for report in self._at_login:
            if report.routine == "EmitConnectionWarnings":
                relay(report, context)

    def _on_notice(self, result: PGresult, context: Context | None) -> None:
        report = report_of(result)
        # libpq passes on an error that comes between commands as a notice.
        if result.error_field(pq.DiagnosticField.SEVERITY_NONLOCALIZED) in (b"FATAL", b"PANIC"):
            self._fatal = report
        elif context:
            relay(report, context)


def relay(report: ServerReport, context: Context) -> None:
    """Pass a notice on in the form that libpq prints."""
    extras = [f"\n{name}:  {text}" for name, text in (("DETAIL", report.detail), ("HINT", report.hint)) if text]
    context.server_notice(report.severity, report.message + "".join(extras))


def rows_of(result: PGresult) -> list[Row]:
    return [[result.get_value(row, column) for column in range(result.nfields)] for row in range(result.ntuples)]


def lsn_of(value: bytes | None) -> int:
    """NULL gives 0."""
    return parse_lsn((value or b"0/0").decode())


def report_of(result: PGresult) -> ServerReport:
    def field(code: pq.DiagnosticField) -> str:
        return (result.error_field(code) or b"").decode(errors="backslashreplace")

    return ServerReport(
        is_error=result.status == pq.ExecStatus.FATAL_ERROR,
        severity=field(pq.DiagnosticField.SEVERITY),
        sqlstate=field(pq.DiagnosticField.SQLSTATE),
        message=field(pq.DiagnosticField.MESSAGE_PRIMARY),
        detail=field(pq.DiagnosticField.MESSAGE_DETAIL) or None,
        hint=field(pq.DiagnosticField.MESSAGE_HINT) or None,
        source_file=field(pq.DiagnosticField.SOURCE_FILE),
        routine=field(pq.DiagnosticField.SOURCE_FUNCTION),
    )
