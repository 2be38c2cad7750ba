"""Ordinary SQL connections, beside the replication ones."""

from collections.abc import Mapping
from dataclasses import replace

from bbpipe.pgformats.versions import Since
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import RunError, spell
from bbpipe.server.connection import Connection
from bbpipe.server.endpoint import Endpoint
from bbpipe.server.errors import ServerError

APPLIED_LSN = "CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_flush_lsn() END"


def connect_for_sql(
    endpoint: Endpoint,
    system_id: int | None,
    context: Context | None,
    *,
    carries_data: bool = False,
    as_wal_sender: bool = False,
) -> Connection:
    """Open an SQL connection, and check that it has reached the cluster `system_id`, if that is given.

    Its queries may take as long as they need, and it may stay idle. Keepalives still notice a dead server. Only one
    that `carries_data` may use MPTCP.
    """
    used = endpoint if carries_data else replace(endpoint, mptcp="off")
    connection = Connection(used, context, sql=True, as_wal_sender=as_wal_sender)
    wishes = {"statement_timeout": "0", "lock_timeout": "0", "default_transaction_isolation": "read committed"}
    if connection.major >= Since.IDLE_SESSION_TIMEOUT:
        wishes["idle_session_timeout"] = "0"
    if connection.major >= Since.TRANSACTION_TIMEOUT:
        wishes["transaction_timeout"] = "0"
    set_if_allowed(connection, wishes, context)
    # These two are not optional: they decide which functions are called, and that names pass unchanged.
    connection.query("SET search_path = pg_catalog; SET client_encoding = SQL_ASCII")
    if system_id not in (None, system_id_of(connection)):
        raise RunError("the SQL connection reached another cluster", f"name just one server in {spell('source.dsn')}")
    connection.endpoint = replace(endpoint, timeout_seconds=0)
    return connection


def set_if_allowed(connection: Connection, settings: Mapping[str, str], context: Context | None) -> None:
    """Set what a session is better off with, and go without whatever the server, its platform or a proxy refuses.

    Call this before the session makes a temporary replication slot, which any error would drop.
    """
    try:
        connection.query("; ".join(f"SET {name} = '{value}'" for name, value in settings.items()))
    except ServerError as error:
        if not connection.is_idle:
            raise
        if len(settings) > 1:
            # The error has undone them all.
            for name, value in settings.items():
                set_if_allowed(connection, {name: value}, context)
        elif context:
            context.notice(f"going on without setting {next(iter(settings))}: {error.message}")


def system_id_of(connection: Connection) -> int:
    return int(connection.value("SELECT system_identifier FROM pg_control_system()")) % (1 << 64)
