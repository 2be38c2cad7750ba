"""Reads a server's WAL summaries, over SQL. Any role that may connect to a database can."""

from dataclasses import replace

from pgformats.label import WalPoint
from pgformats.lsn import format_lsn
from pgformats.relations import RelationFork
from pgformats.wal import parse_history
from pipeline.context import Context
from pipeline.errors import RunError
from stages.facts import TimelineHistory
from stages.server.connection import Connection
from stages.server.endpoint import Endpoint

_LIMITS = """
    SELECT reltablespace, reldatabase, relfilenode, relforknumber, min(relblocknumber)
    FROM pg_available_wal_summaries() AS s, pg_wal_summary_contents(s.tli, s.start_lsn, s.end_lsn)
    WHERE is_limit_block AND ({}) GROUP BY 1, 2, 3, 4
"""


def connect_for_sql(endpoint: Endpoint, system_id: int, context: Context) -> Connection:
    """Its queries may take as long as they need. Keepalives still notice a dead server."""
    connection = Connection(replace(endpoint, mptcp="off"), context, sql=True)
    connection.endpoint = replace(endpoint, timeout_seconds=0)
    connection.query("SET statement_timeout = 0; SET search_path = pg_catalog")
    [[found]] = connection.query("SELECT system_identifier FROM pg_control_system()")
    if int(found or 0) % (1 << 64) != system_id:
        raise RunError("the SQL connection reached another cluster", "name just one server in source.dsn")
    return connection


def summaries_between(baseline: WalPoint, start: WalPoint, history: TimelineHistory) -> str:
    """The SQL condition for the summaries `s` that cover that time. Those of timelines that died are left out."""
    ends = parse_history(history.content) | {history.timeline: start.lsn}
    if start.timeline not in ends:
        raise RunError("the server changed its timeline while the backup was starting", "run again")
    conditions, low = ["false"], baseline.lsn
    for timeline, end in sorted(ends.items()):
        if baseline.timeline <= timeline <= start.timeline:
            high = min(end, start.lsn)
            conditions.append(
                f"s.tli = {timeline} AND s.end_lsn > '{format_lsn(low)}' AND s.start_lsn < '{format_lsn(high)}'"
            )
            low = high
    return " OR ".join(conditions)


def read_limits(connection: Connection, summaries: str) -> dict[RelationFork, int]:
    """The fewest blocks that each truncated relation had in that time."""
    rows = connection.query(_LIMITS.format(summaries), "could not read the WAL summaries")
    numbers = ([int(value or 0) for value in row] for row in rows)
    return {RelationFork(*relation): limit for *relation, limit in numbers}
