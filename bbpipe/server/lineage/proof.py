"""Decides whether a server descends from a copy: whether all that the copy holds is part of the server's past.

Timelines and LSNs cannot show that, since they repeat after a restore. Three things can: the server is the very
postmaster that gave the copy, it has the same WAL records, or it has the same WAL summaries.

The summary that covers a copy's end does not exist yet when the copy is taken. But a server that goes its own way,
from a restored backup, a snapshot or a promotion, begins with a checkpoint or a new timeline, and a summary ends
there. So a server that shares some point of the copy's history shares all of it up to its own next summary's start.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from bbpipe.contracts.facts import ClusterInfo
from bbpipe.pgformats.lsn import WalPoint, WalRange, format_lsn
from bbpipe.pgformats.wal import History
from bbpipe.pgformats.wal.reader import WAL_PAGE_BYTES
from bbpipe.pgformats.wal.records import REDO_POINT, SHUTDOWN_CHECKPOINT
from bbpipe.pipeline.errors import RedoError
from bbpipe.repository.record import Block, Summary, Witness
from bbpipe.server import summaries
from bbpipe.server.connection import Connection
from bbpipe.server.lineage.wal_sources import ReadWal
from bbpipe.server.lineage.witness import digest_on_server, has_samples, postmaster_of, record_at


@dataclass(frozen=True, kw_only=True)
class Server:
    """A running server, as it is now."""

    cluster: ClusterInfo
    history: History
    reached_lsn: int
    is_standby: bool
    read_wal: ReadWal
    connection: Connection
    """An SQL connection if the role may have one. Otherwise it is a replication connection, and `sql_refusal` says why.
    """
    sql_refusal: str | None = None

    @property
    def sql(self) -> Connection | None:
        return self.connection if self.sql_refusal is None else None


@dataclass(frozen=True)
class Past:
    """A copy, whose files hold all changes before `start`, and none after `end`."""

    start: WalPoint
    end: WalPoint
    witness: Witness
    read_wal: ReadWal | None = None


class Descent(Enum):
    PROVED = auto()
    DISPROVED = auto()
    UNKNOWN = auto()


@dataclass(frozen=True)
class Judgement:
    descent: Descent
    reason: str = ""
    """Why descent is not proved, or empty if it is. The word "it" in this text means the copy."""


_PROVED = Judgement(Descent.PROVED)


def judge(server: Server, past: Past) -> Judgement:
    end, witness = past.end, past.witness
    if not server.history.holds(end):
        return Judgement(Descent.DISPROVED, f"it is of timeline {end.timeline}, which the server has left")
    if server.reached_lsn < end.lsn:
        reason = f"it ends at {format_lsn(end.lsn)}, and the server is only at {format_lsn(server.reached_lsn)}"
        return Judgement(Descent.UNKNOWN if server.is_standby else Descent.DISPROVED, reason)
    shared_lsn = 0
    if witness.samples:
        has_wal = has_samples(server.read_wal, end.timeline, witness.samples)
        if has_wal is False:
            return Judgement(Descent.DISPROVED, f"the server has other WAL at {format_lsn(witness.samples[0].lsn)}")
        if has_wal:
            shared_lsn = witness.samples[-1].end_lsn
    if shared_lsn >= end.lsn:
        return _PROVED
    if not server.sql:
        return Judgement(Descent.UNKNOWN, "the server's WAL from then is gone, and this role has no SQL access")
    is_same_run = witness.postmaster == postmaster_of(server.sql)
    if not is_same_run:
        summaries.await_summarizer(server.sql, end.lsn - 1)
    verdict = _judge_by_summaries(server, server.sql, past, shared_lsn)
    # Even the same postmaster may have been rolled back with its virtual machine, so evidence against descent wins.
    return _PROVED if is_same_run and verdict.descent is Descent.UNKNOWN else verdict


def require_same_postmaster(sql: Connection, postmaster: str | None) -> None:
    """Raise RedoError if the postmaster has changed, since a verdict holds only for the one that was judged."""
    if postmaster_of(sql) != postmaster:
        raise RedoError("the server was restarted or replaced while the backup was starting", "run again")


def _judge_by_summaries(server: Server, sql: Connection, past: Past, shared_lsn: int) -> Judgement:
    """Judge by the WAL summaries. `shared_lsn` is a point that the server is known to share with the copy, or 0."""
    start, end, witness = past.start, past.end, past.witness
    spans = summaries.available(sql, server.history)
    if any(span.timeline == start.timeline and span.start_lsn < start.lsn < span.end_lsn for span in spans):
        return Judgement(Descent.DISPROVED, f"the server had no checkpoint at its start, {format_lsn(start.lsn)}")
    recorded = [each for each in witness.summaries if each.end_lsn < end.lsn]
    shared = [each for each in recorded if any(_overlap(span, each) for span in spans)]
    for summary in shared:
        span = WalRange(summary.timeline, summary.start_lsn, summary.end_lsn)
        if span not in spans or digest_on_server(sql, span) != summary.digest:
            return Judgement(Descent.DISPROVED, f"the server made other changes after {format_lsn(summary.start_lsn)}")

    known_lsns = {start.lsn, *server.history.ends.values(), *(each.end_lsn for each in recorded)}
    since_lsn = max([start.lsn, shared_lsn, *(each.end_lsn for each in recorded)])
    for lsn in (span.end_lsn for span in spans if since_lsn <= span.end_lsn < end.lsn):
        if lsn not in known_lsns and (verdict := _judge_checkpoint(server.history, past, lsn)):
            return verdict
    own_spans = [span for span in spans if span.end_lsn > start.lsn and span.start_lsn < end.lsn]
    is_covered = summaries.first_gap(spans, server.history.ranges(start, end.lsn)) is None
    if is_covered and not _lists_all(sql, own_spans, witness.blocks):
        return Judgement(Descent.DISPROVED, f"the server never made the changes that came before {format_lsn(end.lsn)}")

    segment_bytes = server.cluster.wal_segment_bytes
    shares_summaries = (
        any(each.digest or _is_distinctive(each.end_lsn, segment_bytes) for each in shared)
        and shared[-1] == recorded[-1]
        and shared[-1].end_lsn >= start.lsn
    )
    shares_start = _is_distinctive(start.lsn, segment_bytes) and summaries.is_boundary(spans, start)
    # The summary that is still being made begins where the last one ends.
    last_lsn = min(end.lsn, spans[-1].end_lsn if spans else 0)
    has_no_gap = last_lsn >= start.lsn and not summaries.first_gap(spans, server.history.ranges(start, last_lsn))
    # A timeline switch leaves doubt: two standbys can be promoted at the same point, and take the same timeline number.
    has_fork = any(since_lsn <= lsn < end.lsn for lsn in server.history.ends.values())
    if (shared_lsn or shares_summaries or shares_start) and witness.is_unbroken and has_no_gap and not has_fork:
        return _PROVED
    return Judgement(Descent.UNKNOWN, "the server has no WAL or WAL summary from then that can be compared with it")


def _judge_checkpoint(history: History, past: Past, lsn: int) -> Judgement | None:
    """Judge a checkpoint that the server has at `lsn`, before the copy's end. Return None if the copy has it too."""
    record = record_at(past.read_wal, history, lsn, past.end.lsn) if past.read_wal else None
    if record and record.kind == REDO_POINT:
        return None
    reason = f"the server was restarted or restored at {format_lsn(lsn)}, before its end"
    if lsn < past.witness.summarizer_lsn or (record and record.kind != SHUTDOWN_CHECKPOINT):
        return Judgement(Descent.DISPROVED, reason)
    return Judgement(Descent.UNKNOWN, f"the server may have been restored at {format_lsn(lsn)}, before its end")


def _lists_all(sql: Connection, spans: Sequence[WalRange], blocks: Sequence[Block]) -> bool:
    """Whether the summaries of `spans` list each of the blocks as changed, or as truncated away."""
    unseen = set(blocks)
    for span in reversed(spans):
        if not unseen:
            break
        wanted = ", ".join(f"({each.tablespace}, {each.database}, {each.filenode}, {each.number})" for each in unseen)
        rows = sql.query(
            f"SELECT DISTINCT wanted.* FROM (VALUES {wanted}) AS wanted (space, database, node, block) "
            f"JOIN {summaries.contents_of(span)} ON relforknumber = 0 "
            "AND (reltablespace::int8, reldatabase::int8, relfilenode::int8) = (space, database, node) "
            "AND (relblocknumber = block OR is_limit_block AND relblocknumber <= block)",
            "could not read a WAL summary",
        )
        unseen -= {Block(*(int(value or 0) for value in row)) for row in rows}
    return not unseen


def _overlap(span: WalRange, summary: Summary) -> bool:
    return span.timeline == summary.timeline and span.start_lsn < summary.end_lsn and summary.start_lsn < span.end_lsn


def _is_distinctive(lsn: int, segment_bytes: int) -> bool:
    """Whether two histories are unlikely to both have a checkpoint at `lsn`.

    The first page of a WAL segment does not qualify, since every backup starts a new segment.
    """
    return lsn % segment_bytes >= WAL_PAGE_BYTES
