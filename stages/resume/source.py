"""What a clone asks of its source, so that its files can be kept, and so that kept files can be trusted."""

import os
from dataclasses import replace

from pgformats.lsn import WalPoint, parse_lsn
from pgformats.wal import History
from pipeline.context import Context
from pipeline.errors import RunError, TransientError
from stages.facts import ClusterInfo
from stages.resume.records import HighWater
from stages.server.connection import Connection
from stages.server.endpoint import Endpoint
from stages.server.sql import connect_for_sql
from stages.server.summaries import require_summarizer

# No page is written out before the WAL that changed it is flushed, or on a standby, noted in pg_control.
_POSITION = """
    SELECT CASE WHEN pg_is_in_recovery() THEN min_recovery_end_lsn ELSE pg_current_wal_flush_lsn() END,
        CASE WHEN pg_is_in_recovery() THEN min_recovery_end_timeline
        ELSE ('x' || left(pg_walfile_name(pg_current_wal_flush_lsn()), 8))::bit(32)::int END
    FROM pg_control_recovery()
"""


def connect_to_summarizer(endpoint: Endpoint, system_id: int, context: Context | None) -> Connection:
    """An SQL connection on which WAL summaries can be read. RunError says why there can be none."""
    try:
        connection = connect_for_sql(endpoint, system_id, context)
    except TransientError:
        raise
    except RunError as error:
        raise RunError(f"this role has no SQL access ({error.message})") from None
    require_summarizer(connection)
    return connection


def connect_beside_backup(endpoint: Endpoint, context: Context) -> Connection:
    """The same, to the very server that sends the backup."""
    cluster = context.wait(ClusterInfo)
    if cluster.major < 17:
        raise RunError(f"PostgreSQL {cluster.major} has no WAL summaries, which came with 17")
    pinned = {name: os.fsdecode(value) for name, value in cluster.address.items()}
    connection = connect_to_summarizer(replace(endpoint, options=endpoint.options | pinned), cluster.system_id, context)
    if not connection.query(
        f"SELECT FROM pg_stat_activity WHERE pid = {cluster.backend_pid} AND usename = session_user"
    ):
        raise RunError("a second connection to the same address reached another server")
    connection.endpoint = endpoint
    return connection


def written_up_to(connection: Connection) -> WalPoint:
    """No page that the server has sent so far is newer than this."""
    [[lsn, timeline]] = connection.query(_POSITION)
    return WalPoint(int(timeline or 0), parse_lsn((lsn or b"0/0").decode()))


def applied_up_to(connection: Connection) -> tuple[int, bool]:
    """How far the server has come, and whether it is a standby, which may yet come further on the same history."""
    query = "SELECT pg_is_in_recovery(), CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() "
    [[is_standby, lsn]] = connection.query(query + "ELSE pg_current_wal_flush_lsn() END")
    return parse_lsn((lsn or b"0/0").decode()), is_standby == b"t"


def high_water_on(history: History, point: WalPoint) -> HighWater:
    return HighWater(
        point, tuple((timeline, end) for timeline, end in history.ends.items() if timeline < point.timeline)
    )


def is_on(history: History, high_water: HighWater) -> bool:
    """Two promotions can take the same timeline number, so the forks before it must agree too."""
    return history.holds(high_water.point) and high_water_on(history, high_water.point) == high_water
