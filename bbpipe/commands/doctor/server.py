"""Checks a server, without starting a backup."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from bbpipe.commands.doctor.observation import Concerns, Observation
from bbpipe.config import Job
from bbpipe.pgformats.versions import Since
from bbpipe.pipeline.errors import NoPasswordError, RunError
from bbpipe.plan.endpoint import endpoint_of, narrow_to_one_server
from bbpipe.server.commands import create_temporary_slot, identify
from bbpipe.server.connection import Connection
from bbpipe.server.endpoint import Endpoint
from bbpipe.server.errors import MPTCP_HINT
from bbpipe.server.grants import missing_grants
from bbpipe.server.openssl import find_session
from bbpipe.server.refusals import NoReplicationRightError, NoWalSenderError
from bbpipe.server.sql import connect_for_sql
from bbpipe.server.transport import transport_on

_LOGIN = "login"
"""The name of the check that a role can connect at all. After a problem there, no other check is worth making."""


def check_server(job: Job, concerns: Concerns) -> list[Observation]:
    endpoint, findings = endpoint_of(job.source), list[Observation]()
    uses_sql = concerns.local_source or concerns.sql_source
    streams_wal = bool(job.wal.slot) if concerns.local_source else job.wal.method in (None, "stream")
    if senders := int(streams_wal) + int(not uses_sql):
        findings += _replication(endpoint, concerns, senders)
    if (uses_sql or concerns.everything) and not is_refused(findings):
        findings += _sql(endpoint, concerns, needs_replication=concerns.local_source or job.wal.method != "none")
    return findings


def is_refused(findings: list[Observation]) -> bool:
    return any(finding.check == _LOGIN for finding in findings)


def _replication(endpoint: Endpoint, concerns: Concerns, senders: int) -> Iterator[Observation]:
    """`senders` is how many the job takes."""
    try:
        endpoint = narrow_to_one_server(endpoint, sql=False)
        connection = Connection(replace(endpoint, mptcp="prefer" if concerns.mptcp else "off"), None)
        identify(connection)
    except RunError as error:
        yield _refusal(error, concerns)
        return
    with connection:
        yield Observation("privileges", "ok", f"this role may replicate from PostgreSQL {connection.major}")
        yield _wal_senders(endpoint, connection, senders)
        yield _slots(endpoint, connection)
        if concerns.mptcp:
            yield _transport(connection)
        if (encryption := _encryption(connection)).status != "ok" or concerns.network:
            yield encryption
        if concerns.summaries and connection.major >= Since.INCREMENTAL_BACKUP:
            yield _incrementals(endpoint, connection)


def _sql(endpoint: Endpoint, concerns: Concerns, *, needs_replication: bool) -> Iterator[Observation]:
    """Check the grants of a local source, or else those of the sql source, which matter only to a job that uses it."""
    is_local, is_in_use = concerns.local_source, concerns.local_source or concerns.sql_source
    check = "backup functions" if is_local else "several connections"
    try:
        endpoint = narrow_to_one_server(endpoint, sql=True)
        with connect_for_sql(endpoint, None, None) as connection:
            problems = missing_grants(connection, reads_files=not is_local, needs_replication=needs_replication)
            if is_local and concerns.summaries and connection.major >= Since.INCREMENTAL_BACKUP:
                yield _incrementals(endpoint, connection)
    except RunError as error:
        if is_in_use:
            yield _refusal(error, concerns)
            return
        problems = error.problems
    for problem in problems:
        yield Observation(check, "problem" if is_in_use else "warning", problem.message, problem.hint)
    if not problems:
        what = "start and stop a backup" if is_local else "read the server's files, as --connections does"
        yield Observation(check, "ok", f"this role may {what}")


def _refusal(error: RunError, concerns: Concerns) -> Observation:
    if isinstance(error, NoPasswordError) and concerns.may_ask:
        raise error
    checks: dict[type, str] = {NoWalSenderError: "WAL senders", NoReplicationRightError: "privileges"}
    return Observation(checks.get(type(error), _LOGIN), "problem", error.message, error.hint)


def _wal_senders(endpoint: Endpoint, connection: Connection, wanted: int) -> Observation:
    """This check's own connection holds one of them, which counts as free."""
    try:
        if wanted > 1:
            Connection(replace(endpoint, mptcp="off"), None).close()
    except RunError as error:
        return Observation("WAL senders", "problem", error.message, error.hint)
    others = f"pg_stat_replication WHERE pid <> {connection.pgconn.backend_pid}"
    return Observation("WAL senders", "ok", _free(endpoint, int(connection.show("max_wal_senders")), others, wanted))


def _slots(endpoint: Endpoint, connection: Connection) -> Observation:
    detail = _free(endpoint, int(connection.show("max_replication_slots")), "pg_replication_slots", 1)
    try:
        create_temporary_slot(connection)
    except RunError as error:
        return Observation("replication slots", "problem", error.message, error.hint)
    return Observation("replication slots", "ok", detail)


def _free(endpoint: Endpoint, limit: int, in_use: str, tried: int) -> str:
    """`in_use` is a view with a row for each that is taken. Without SQL access, only those `tried` are known."""
    with suppress(RunError), connect_for_sql(endpoint, None, None) as sql:
        [[taken]] = sql.query(f"SELECT count(*) FROM {in_use}")
        return f"{limit - int(taken or 0)} of {limit} free"
    return f"at least {tried} of {limit} free"


def _transport(connection: Connection) -> Observation:
    kind = transport_on(connection).kind
    if kind == "tcp":
        return Observation("server MPTCP", "warning", "the connection is plain TCP, so it is one flow", MPTCP_HINT)
    return Observation(
        "server MPTCP", "ok", "the server accepts it" if kind == "mptcp" else "not needed on a Unix socket"
    )


def _encryption(connection: Connection) -> Observation:
    try:
        session = find_session(connection.pgconn)
    except LookupError as obstacle:
        return Observation("encryption", "warning", f"{obstacle}, which is slower", "use TLS, with gssencmode=disable")
    return Observation("encryption", "ok", "TLS, on the fast path" if session else "the connection has no TLS")


def _incrementals(endpoint: Endpoint, connection: Connection) -> Observation:
    if connection.show("summarize_wal") != "on":
        return Observation("incrementals", "ok", "summarize_wal is off, so they read and compare every page")
    try:
        with Connection(endpoint, None, sql=True) as sql:
            sql.query("SELECT FROM pg_catalog.pg_available_wal_summaries() LIMIT 1")
    except RunError as error:
        fix = "let this role connect to a database, and name it in the DSN"
        return Observation(
            "incrementals", "warning", f"without SQL access, they read and compare every page: {error.message}", fix
        )
    return Observation("incrementals", "ok", "WAL is summarized, and this role may read the summaries")
