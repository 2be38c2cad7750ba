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
from bbpipe.server.history import history_through
from bbpipe.server.lineage.proof import Server
from bbpipe.server.lineage.wal_sources import wal_from_sender, wal_in_segments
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
def server_on_this_host(endpoint: Endpoint, pgdata: bytes) -> Iterator[Server]:
    def read(path: bytes, offset: int = 0, length: int = -1) -> bytes | None:
        return read_if_present(os.path.join(pgdata, path), offset, length)

    with connect_for_sql(endpoint, None, None) as sql:
        yield _server_with_files(sql, read, pgdata)


@contextmanager
def server_over_sql(endpoint: Endpoint) -> Iterator[Server]:
    with connect_for_sql(endpoint, None, None) as sql:
        require_grants(sql, reads_files=True, needs_replication=False)
        yield _server_with_files(sql, partial(FileQuery.suiting(sql, wants_check=True).read, sql), b"the server")


def _server_with_files(sql: Connection, read: Callable[..., bytes | None], owner: bytes) -> Server:
    """Describe a server whose files can be read. `owner` is what messages call its data directory.

    `read` takes a path in that directory, and perhaps an offset and a length.
    """

    def read_segment(name: str, offset: int, length: int) -> bytes | None:
        return read(b"pg_wal/" + name.encode(), offset, length)

    cluster = commands.describe_cluster(sql)
    [[timeline]] = sql.query(_TIMELINE)
    history = history_through(read, owner, int(timeline or 1))
    return Server(
        cluster=cluster,
        history=history,
        reached_lsn=applied_lsn(sql),
        is_standby=commands.reports_standby(sql),
        read_wal=wal_in_segments(read_segment, history, cluster.wal_segment_bytes),
        connection=sql,
    )


# After a promotion, pg_control has the new timeline only once a checkpoint has ended.
_TIMELINE = """
    SELECT CASE WHEN pg_is_in_recovery() THEN greatest(timeline_id, min_recovery_end_timeline)
        ELSE ('x' || left(pg_walfile_name(pg_current_wal_flush_lsn()), 8))::bit(32)::int END
    FROM pg_control_checkpoint(), pg_control_recovery()
"""


def applied_lsn(sql: Connection) -> int:
    return parse_lsn((sql.query(f"SELECT {APPLIED_LSN}")[0][0] or b"0/0").decode())
