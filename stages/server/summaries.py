"""Reads a server's WAL summaries, over SQL. Any role that may connect to a database can."""

import struct
import time
from collections.abc import Sequence
from itertools import compress, count

from pgformats.lsn import WalPoint, WalRange, format_lsn, parse_lsn
from pgformats.manifest import ManifestSummary
from pgformats.relations import MAIN_FORK, SEGMENT_BLOCKS, RelationFork
from pgformats.wal import History
from pipeline.context import Context
from pipeline.errors import RunError, TransientError
from pipeline.messages import Phase
from stages.facts import BackupStarted, TimelineHistory
from stages.server.connection import Connection

_DIGIT_VALUES = bytes.maketrans(b"01", b"\0\1")
STUCK_SECONDS = 60
FULL_BACKUP_HINT = "take a full backup"
_CONTENTS = "pg_available_wal_summaries() AS s, pg_wal_summary_contents(s.tli, s.start_lsn, s.end_lsn)"


def require_summarizer(connection: Connection) -> None:
    if connection.major < 17:
        raise RunError(f"PostgreSQL {connection.major} has no WAL summaries, which came with 17", FULL_BACKUP_HINT)
    if connection.show("summarize_wal") != "on":
        raise RunError("summarize_wal is off on the server", "turn it on, and then take a full backup")


def spans_since(parent: ManifestSummary, start: WalPoint, history: History) -> list[WalRange]:
    """The WAL between an earlier backup's start and this one's."""
    end = parent.end
    if not history.holds(end):
        raise RunError(
            f"the earlier backup is of timeline {end.timeline}, which this server left before its end", FULL_BACKUP_HINT
        )
    if end.lsn > start.lsn:
        raise RunError(
            f"this backup starts at {format_lsn(start.lsn)}, before the end of the earlier one",
            "on a standby, wait for a checkpoint on the primary and a restartpoint here",
        )
    return history.ranges(parent.start, start.lsn)


def summarized_lsn(connection: Connection) -> int:
    [[lsn]] = connection.query("SELECT summarized_lsn FROM pg_get_wal_summarizer_state()")
    return parse_lsn((lsn or b"0/0").decode())


def await_summarizer(connection: Connection, lsn: int) -> int:
    """Wait until it has read past that point. Gives the end of its last summary."""
    reached, since = 0, time.monotonic()
    while True:
        [row] = connection.query("SELECT summarized_lsn, pending_lsn FROM pg_get_wal_summarizer_state()")
        summarized, pending = (parse_lsn((value or b"0/0").decode()) for value in row)
        if summarized >= lsn or pending > lsn:
            return summarized
        if pending > reached:
            reached, since = pending, time.monotonic()
        if time.monotonic() - since > STUCK_SECONDS:
            raise TransientError(f"the WAL summarizer is stuck at {format_lsn(reached)}", "look in the server's log")
        time.sleep(0.02)


def await_summaries(connection: Connection, spans: Sequence[WalRange], context: Context) -> None:
    """For spans that end at a checkpoint, where a summary always ends too."""
    context.post(Phase("waiting for the WAL summarizer"))
    await_summarizer(connection, spans[-1].end_lsn)
    context.post(Phase("copying"))
    require_no_gap(connection, spans)


def require_no_gap(connection: Connection, spans: Sequence[WalRange]) -> None:
    for span in spans:
        reached = span.start_lsn
        query = f"SELECT start_lsn, end_lsn FROM pg_available_wal_summaries() AS s WHERE {_overlap([span])} ORDER BY 1"
        for first, end in ([parse_lsn((lsn or b"").decode()) for lsn in row] for row in connection.query(query)):
            reached = max(reached, end) if first <= reached else reached
        if reached < span.end_lsn:
            raise RunError(
                f"the server has no WAL summary for {format_lsn(reached)} on timeline {span.timeline}",
                "they have expired (wal_summary_keep_time), or summarize_wal was off; take a full backup",
            )


def divides_summaries(connection: Connection, point: WalPoint) -> bool:
    condition = f"tli = {point.timeline} AND '{format_lsn(point.lsn)}' IN (start_lsn, end_lsn)"
    return bool(connection.query(f"SELECT FROM pg_available_wal_summaries() WHERE {condition}"))


def read_limits(connection: Connection, spans: Sequence[WalRange]) -> dict[RelationFork, int]:
    """The fewest blocks that each truncated relation had in that time."""
    rows = connection.query(
        "SELECT reltablespace, reldatabase, relfilenode, relforknumber, min(relblocknumber) "
        f"FROM {_CONTENTS} WHERE is_limit_block AND ({_overlap(spans)}) GROUP BY 1, 2, 3, 4",
        "could not read the WAL summaries",
    )
    numbers = ([int(value or 0) for value in row] for row in rows)
    limits = {RelationFork(*relation): limit for *relation, limit in numbers}
    # Had one expired during the query, its truncations would be missing.
    require_no_gap(connection, spans)
    return limits


class ChangedBlocks:
    """The blocks of main forks that changed in that time. It holds at most 16 KiB for each changed segment."""

    def __init__(self, connection: Connection, spans: Sequence[WalRange]) -> None:
        self._bitmaps: dict[tuple[int, ...], int] = {}
        query = (
            f"SELECT reltablespace, reldatabase, relfilenode, relblocknumber / {SEGMENT_BLOCKS}, "
            f"encode(string_agg(int4send((relblocknumber % {SEGMENT_BLOCKS})::int), ''), 'hex') FROM {_CONTENTS} "
            f"WHERE NOT is_limit_block AND relforknumber = {MAIN_FORK} AND ({_overlap(spans)}) GROUP BY 1, 2, 3, 4"
        )
        for *key, packed in connection.each_row(query, "could not read the WAL summaries"):
            data = bytes.fromhex((packed or b"").decode())
            blocks = struct.unpack(f">{len(data) // 4}I", data)
            digits = bytearray(b"0" * (max(blocks) + 1))
            for block in blocks:
                digits[block] = ord("1")
            self._bitmaps[tuple(int(part or 0) for part in key)] = int(digits[::-1], 2)
        require_no_gap(connection, spans)

    def of(self, relation: RelationFork, segment: int) -> list[int]:
        bitmap = self._bitmaps.get((relation.tablespace, relation.database, relation.filenode, segment), 0)
        return list(compress(count(), f"{bitmap:b}"[::-1].encode().translate(_DIGIT_VALUES)))


def _overlap(spans: Sequence[WalRange]) -> str:
    """Naming each timeline leaves out the summaries of one that died."""
    conditions = (
        f"s.tli = {span.timeline} AND s.end_lsn > '{format_lsn(span.start_lsn)}' "
        f"AND s.start_lsn < '{format_lsn(span.end_lsn)}'"
        for span in spans
    )
    return " OR ".join(conditions) or "false"


def announced_history(context: Context) -> History:
    posted = context.wait(TimelineHistory)
    return History.parse(posted.timeline, posted.content)


def limits_at_start(connection: Connection, baseline: WalPoint, context: Context) -> dict[RelationFork, int]:
    """For a BASE_BACKUP that has started. The server has waited for the summaries by then."""
    started, history = context.wait(BackupStarted), announced_history(context)
    if history.timeline_at(started.lsn) != started.timeline:
        raise TransientError("the server changed its timeline while the backup was starting", "run again")
    spans = history.ranges(baseline, started.lsn)
    await_summaries(connection, spans, context)
    return read_limits(connection, spans)
