"""Connects to a running server and describes it, so that `proof.judge` can compare it with a copy."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from bbpipe.pgformats.lsn import parse_lsn
from bbpipe.pipeline.errors import RunError, TransientError
from bbpipe.pipeline.files import read_if_present
from bbpipe.server import commands
from bbpipe.server.connection import Connection
from bbpipe.server.endpoint import Endpoint
from bbpipe.server.file_reads import FileQuery
from bbpipe.server.grants import require_grants
from bbpipe.server.history import history_through, read_history
from bbpipe.server.lineage.proof import Server
from bbpipe.server.lineage.wal_sources import wal_from_sender, wal_in_directory
from bbpipe.server.sql import APPLIED_LSN, connect_for_sql


@contextmanager
def server_over_replication(endpoint: Endpoint) -> Iterator[Server]:
    with ExitStack() as stack:
        connection = stack.enter_context(Connection(endpoint, None))
        cluster, sql, sql_refusal = commands.describe_cluster(connection), None, None
        try:
            sql = stack.enter_context(connect_for_sql(endpoint, cluster.system_id, None))
        except TransientError:
            raise
        except RunError as error:
            sql_refusal = error.message
        yield Server(
            cluster=cluster,
            history=commands.current_history(connection),
            reached_lsn=applied_lsn(sql) if sql else commands.identify(connection).lsn,
            is_standby=commands.reports_standby(connection),
            read_wal=wal_from_sender(connection),
            connection=sql or connection,
            sql_refusal=sql_refusal,
        )


@contextmanager
def server_over_sql(endpoint: Endpoint, pgdata: str | None = None) -> Iterator[Server]:
    """Its files are read from `pgdata`, if it runs on this host, and otherwise over the connection."""
    with connect_for_sql(endpoint, None, None) as sql:
        folder = os.fsencode(pgdata or "")
        read: Callable[..., bytes | None] = read_if_present
        if not pgdata:
            require_grants(sql, reads_files=True, needs_replication=False)
            read = partial(FileQuery.suiting(sql, wants_check=True).read, sql)
        cluster, timeline = commands.describe_cluster(sql), int(sql.value(_TIMELINE) or 1)
        history = read_history(folder, timeline) if pgdata else history_through(read, b"the server", timeline)
        yield Server(
            cluster=cluster,
            history=history,
            reached_lsn=applied_lsn(sql),
            is_standby=commands.reports_standby(sql),
            read_wal=wal_in_directory(os.path.join(folder, b"pg_wal"), history, cluster.wal_segment_bytes, read),
            connection=sql,
        )


# After a promotion, pg_control has the new timeline only once a checkpoint has ended.
_TIMELINE = """
    SELECT CASE WHEN pg_is_in_recovery() THEN greatest(timeline_id, min_recovery_end_timeline)
        ELSE ('x' || left(pg_walfile_name(pg_current_wal_flush_lsn()), 8))::bit(32)::int END
    FROM pg_control_checkpoint(), pg_control_recovery()
"""


def applied_lsn(sql: Connection) -> int:
    return parse_lsn(sql.value(f"SELECT {APPLIED_LSN}") or "0/0")
