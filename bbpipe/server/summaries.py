"""Reads a server's WAL summaries over SQL, which any role that may connect to a database is allowed to do."""

import struct
import time
from collections.abc import Iterable, Sequence

import msgspec

from bbpipe.contracts.facts import BackupStarted, Phase, Step, TimelineHistory
from bbpipe.pgformats.lsn import WalPoint, WalRange, format_lsn
from bbpipe.pgformats.manifest import ManifestSummary
from bbpipe.pgformats.relations import SEGMENT_BLOCKS, RelationFork
from bbpipe.pgformats.versions import Since
from bbpipe.pgformats.wal import History
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import RunError, TransientError
from bbpipe.server.changed_blocks import Changes
from bbpipe.server.connection import Connection, Row, lsn_of

STUCK_SECONDS = 60
FULL_BACKUP_HINT = "take a full backup"


class NoSummarizer(RunError):
    """The server makes no summaries, by its version or its settings."""


class SummarizerState(msgspec.Struct, frozen=True):
    summarized_lsn: int
    """The end of the summarizer's last summary."""
    pending_lsn: int
    """How far the summarizer has read the WAL."""


def require_summaries_in(major: int) -> None:
    if major < Since.INCREMENTAL_BACKUP:
        message = f"PostgreSQL {major} has no WAL summaries, which came with {Since.INCREMENTAL_BACKUP}"
        raise NoSummarizer(message, FULL_BACKUP_HINT)


def require_summarizer(connection: Connection) -> None:
    require_summaries_in(connection.major)
    if connection.show("summarize_wal") != "on":
        raise NoSummarizer("summarize_wal is off on the server", "turn it on, and then take a full backup")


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


def summarizer_state(connection: Connection) -> SummarizerState:
    [row] = connection.query("SELECT summarized_lsn, pending_lsn FROM pg_get_wal_summarizer_state()")
    return SummarizerState(*map(lsn_of, row))


def await_summarizer(connection: Connection, lsn: int) -> int:
    """Wait until the summarizer has read past `lsn`, and return the end of its last summary."""
    reached, since = 0, time.monotonic()
    while True:
        state = summarizer_state(connection)
        if state.summarized_lsn >= lsn or state.pending_lsn > lsn:
            return state.summarized_lsn
        if state.pending_lsn > reached:
            reached, since = state.pending_lsn, time.monotonic()
        if time.monotonic() - since > STUCK_SECONDS:
            raise TransientError(f"the WAL summarizer is stuck at {format_lsn(reached)}", "look in the server's log")
        time.sleep(0.02)


def available(connection: Connection, history: History) -> list[WalRange]:
    """Return the spans of the server's summaries that lie on `history`, oldest first."""
    rows = connection.query("SELECT tli, start_lsn, end_lsn FROM pg_available_wal_summaries()")
    return on_history(
        (WalRange(int(timeline or 0), lsn_of(start), lsn_of(end)) for timeline, start, end in rows), history
    )


def on_history(spans: Iterable[WalRange], history: History) -> list[WalRange]:
    """Sort the spans oldest first, and leave out those whose WAL is not part of `history`."""
    alive = (span for span in spans if span.start_lsn < history.ends.get(span.timeline, 0))
    return sorted(alive, key=lambda span: (span.timeline, span.start_lsn, span.end_lsn))


def first_gap(summarized: Sequence[WalRange], wanted: Sequence[WalRange]) -> WalPoint | None:
    """The first point of the wanted WAL that no summary covers."""
    for span in wanted:
        reached = span.start_lsn
        for each in summarized:
            if each.timeline == span.timeline and each.start_lsn <= reached:
                reached = max(reached, each.end_lsn)
        if reached < span.end_lsn:
            return WalPoint(span.timeline, reached)
    return None


def is_boundary(summarized: Iterable[WalRange], point: WalPoint) -> bool:
    """Whether a summary starts or ends there, as one does at each checkpoint."""
    return any(each.timeline == point.timeline and point.lsn in (each.start_lsn, each.end_lsn) for each in summarized)


def contents_of(span: WalRange) -> str:
    """Return the SQL function call that gives the rows of one summary, for use in a FROM clause."""
    return f"pg_wal_summary_contents({span.timeline}, '{format_lsn(span.start_lsn)}', '{format_lsn(span.end_lsn)}')"


def read_so_far(
    connection: Connection, history: History, baseline: WalPoint, *, only_truncations: bool
) -> tuple[Changes, int]:
    """Before a backup starts, read the changes since `baseline` that have been summarized, and say how far that is.

    Raises RunError if the summaries have a gap.
    """
    [[checkpoint]] = connection.query("SELECT redo_lsn FROM pg_control_checkpoint()")
    summarized_lsn = await_summarizer(connection, lsn_of(checkpoint))
    condition = "is_limit_block" if only_truncations else "true"
    return _read(connection, history, history.ranges(baseline, summarized_lsn), condition), summarized_lsn


def read_changes(connection: Connection, history: History, spans: Sequence[WalRange], context: Context) -> Changes:
    """Read all the changes in `spans`. They must end at a checkpoint, since a summary is sure to end only there."""
    context.post(Phase(Step.SUMMARIZER))
    await_summarizer(connection, spans[-1].end_lsn)
    context.post(Phase(Step.COPYING))
    return _read(connection, history, spans, "true")


def announced_history(context: Context) -> History:
    posted = context.wait(TimelineHistory)
    return History.parse(posted.timeline, posted.content)


def changes_at_start(connection: Connection, baseline: WalPoint, context: Context) -> Changes:
    """Wait for the BASE_BACKUP to start, and read the changes between `baseline` and its start."""
    started, history = context.wait(BackupStarted), announced_history(context)
    if history.timeline_at(started.lsn) != started.timeline:
        raise TransientError("the server changed its timeline while the backup was starting", "run again")
    with connection.patiently():
        return read_changes(connection, history, history.ranges(baseline, started.lsn), context)


def _read(connection: Connection, history: History, spans: Sequence[WalRange], condition: str) -> Changes:
    summarized = available(connection, history)
    if gap := first_gap(summarized, spans):
        raise RunError(
            f"the server has no WAL summary for {format_lsn(gap.lsn)} on timeline {gap.timeline}",
            "they have expired (wal_summary_keep_time), or summarize_wal was off; take a full backup",
        )
    changes = Changes()
    for span in spans:
        for each in summarized:
            if each.timeline == span.timeline and each.end_lsn > span.start_lsn and each.start_lsn < span.end_lsn:
                query = (
                    "SELECT reltablespace, reldatabase, relfilenode, relforknumber, is_limit_block::int, "
                    f"relblocknumber / {SEGMENT_BLOCKS}, "
                    f"encode(string_agg(int4send((relblocknumber % {SEGMENT_BLOCKS})::int), ''), 'hex') "
                    f"FROM {contents_of(each)} WHERE {condition} GROUP BY 1, 2, 3, 4, 5, 6 ORDER BY 5 DESC"
                )
                rows = connection.each_row(query, "could not read the WAL summaries")
                _merge(changes, rows, overhangs=each.end_lsn > history.ends[each.timeline])
    return changes


def _merge(changes: Changes, rows: Iterable[Row], *, overhangs: bool) -> None:
    """Add the rows of one summary to `changes`. Its truncations must come first.

    `overhangs` means that the summary runs past the end of its timeline, as a standby's may. A truncation in such a
    summary may never have happened, so the relation counts as truncated to nothing: none of its blocks is trusted.
    """
    for *numbers, packed in rows:
        tablespace, database, filenode, fork, is_limit, segment = (int(number or 0) for number in numbers)
        relation, data = RelationFork(tablespace, database, filenode, fork), bytes.fromhex((packed or b"").decode())
        blocks = struct.unpack(f">{len(data) // 4}I", data)
        if is_limit:
            changes.truncate(relation, 0 if overhangs else segment * SEGMENT_BLOCKS + blocks[0])
        else:
            changes.change(relation, segment, blocks)
