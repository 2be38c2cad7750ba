"""Ordinary SQL connections, beside the replication ones."""

from dataclasses import replace

from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import RunError
from bbpipe.stages.server.connection import Connection
from bbpipe.stages.server.endpoint import Endpoint

_TIMEOUTS = "'lock_timeout', 'idle_session_timeout', 'transaction_timeout'"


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
    connection.query(
        "SET statement_timeout = 0; SET search_path = pg_catalog; SET client_encoding = SQL_ASCII; "
        "SET default_transaction_isolation = 'read committed'"
    )
    connection.query(f"SELECT set_config(name, '0', false) FROM pg_settings WHERE name IN ({_TIMEOUTS})")
    if system_id not in (None, system_id_of(connection)):
        raise RunError("the SQL connection reached another cluster", "name just one server in source.dsn")
    connection.endpoint = replace(endpoint, timeout_seconds=0)
    return connection


def system_id_of(connection: Connection) -> int:
    return int(connection.query("SELECT system_identifier FROM pg_control_system()")[0][0] or 0) % (1 << 64)
