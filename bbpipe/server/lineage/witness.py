"""Collects a `Witness`: what a running server, or a stopped server's directory, shows of its history."""

import hashlib
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import islice

from msgspec.structs import replace

from bbpipe.contracts.facts import ClusterInfo
from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.lsn import WalPoint, WalRange
from bbpipe.pgformats.relations import MAIN_FORK
from bbpipe.pgformats.summary import parse_summary_name, summary_rows
from bbpipe.pgformats.wal import History
from bbpipe.pgformats.wal.reader import WAL_PAGE_BYTES, read_records
from bbpipe.pgformats.wal.records import COMMITS, ONLINE_CHECKPOINT, REDO_POINT, SHUTDOWN_CHECKPOINT, WalRecord
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import RunError
from bbpipe.repository.record import Block, Summary, WalSample, Witness
from bbpipe.server import commands, summaries
from bbpipe.server.beside import Beside
from bbpipe.server.connection import Connection
from bbpipe.server.lineage.wal_sources import ReadWal, wal_from_sender

MAX_SUMMARIES = 16
DIGESTED_ROWS = 10_000
WINDOW_BYTES = 64 << 10
"""How much of the WAL before a copy's end is examined."""
MAX_BLOCKS = 32


def postmaster_of(connection: Connection) -> str:
    """The postmaster's start time, which tells one run of a server from any other."""
    return connection.value("SELECT extract(epoch FROM pg_postmaster_start_time())")


def server_witness(connection: Connection, history: History, end_lsn: int, known: Sequence[Summary] = ()) -> Witness:
    """Collect what the server shows over SQL, up to `end_lsn`. The `known` summaries are not read again."""
    digests = {WalRange(each.timeline, each.start_lsn, each.end_lsn): each.digest for each in known}
    summarizer_lsn = summaries.summarizer_state(connection).pending_lsn
    return Witness(
        postmaster=postmaster_of(connection),
        summaries=_last_summaries(
            summaries.available(connection, history),
            end_lsn,
            lambda span: digests[span] if span in digests else digest_on_server(connection, span),
        ),
        summarizer_lsn=summarizer_lsn,
        # A copy of a primary begins with a checkpoint of its own, and ends if the server stops.
        is_unbroken=not commands.is_standby(connection),
    )


class ReplicationWitness:
    """Takes the witness of a BASE_BACKUP, on the SQL connection beside it and on a WAL sender of its own."""

    def __init__(self, beside: Beside) -> None:
        self._beside = beside

    def open(self, context: Context) -> None:
        self._beside.open(context)

    def witness(self, start: WalPoint, end: WalPoint, context: Context) -> Witness:
        """Collect the witness of a backup that has just ended.

        Whatever cannot be had is left out, which only makes a later proof harder.
        """
        witness, cluster = Witness(), context.wait(ClusterInfo)
        with suppress(RunError):
            witness = server_witness(self._beside.connection, summaries.announced_history(context), end.lsn)
        with suppress(RunError), Connection(self._beside.endpoint, context) as connection:
            now, history = commands.identify(connection), commands.current_history(connection)
            if now.system_id == cluster.system_id and now.lsn >= end.lsn and history.holds(end):
                read_wal = wal_from_sender(connection)
                witness = with_wal(witness, read_wal, history, start, end, cluster.wal_segment_bytes)
        return witness


def digest_on_server(connection: Connection, span: WalRange) -> str:
    rows = (
        "SELECT concat_ws(' ', reltablespace, reldatabase, relfilenode, relforknumber, relblocknumber, "
        f"is_limit_block::int) AS line FROM {summaries.contents_of(span)} LIMIT {DIGESTED_ROWS}"
    )
    query = f"SELECT left(encode(sha256(string_agg(line, ',')::bytea), 'hex'), 16) FROM ({rows}) AS first_rows"
    return connection.value(query, "could not read a WAL summary")


def digest_in_file(data: bytes) -> str:
    """Compute from a summary file the digest that `digest_on_server` gives. Raises FormatError."""
    lines = [
        f"{relation.tablespace} {relation.database} {relation.filenode} {relation.fork} {block} {1 if is_limit else 0}"
        for relation, block, is_limit in islice(summary_rows(data), DIGESTED_ROWS)
    ]
    return _digest(",".join(lines).encode()) if lines else ""


def summaries_in_directory(
    wal_path: bytes, history: History, end_lsn: int, known: Sequence[Summary]
) -> tuple[Summary, ...]:
    """Return a stopped server's last summaries. They follow on from the `known` ones of the backup it came from."""
    folder = os.path.join(wal_path, b"summaries")
    names = {span: name for name in os.listdir(folder) if (span := parse_summary_name(name))}
    digests = {WalRange(each.timeline, each.start_lsn, each.end_lsn): each.digest for each in known}

    def digest(span: WalRange) -> str:
        if span in digests:
            return digests[span]
        with open(os.path.join(folder, names[span]), "rb") as file:
            return digest_in_file(file.read())

    return _last_summaries(summaries.on_history({*names, *digests}, history), end_lsn, digest)


def _last_summaries(spans: Sequence[WalRange], end_lsn: int, digest: Callable[[WalRange], str]) -> tuple[Summary, ...]:
    """Return the last summaries that end before `end_lsn`, going back until one lists a block or there is a gap.

    Empty summaries alone would prove little, since they look alike on all servers.
    """
    found: list[Summary] = []
    for span in reversed([each for each in spans if each.end_lsn < end_lsn][-MAX_SUMMARIES:]):
        if found and (found[0].digest or found[0].start_lsn != span.end_lsn):
            break
        found.insert(0, Summary(span.timeline, span.start_lsn, span.end_lsn, digest(span)))
    return tuple(found)


def with_wal(
    witness: Witness, read: ReadWal, history: History, start: WalPoint, end: WalPoint, segment_bytes: int
) -> Witness:
    """Add to the witness what the WAL of a copy from `start` to `end` shows, as far as that WAL can be read."""
    last_range = history.ranges(start, end.lsn)[-1]
    # A copy that ends at a segment boundary may end in the padding after a WAL switch, so read the whole segment.
    length = WINDOW_BYTES if end.lsn % segment_bytes else segment_bytes
    low = _page_start(max(last_range.start_lsn, end.lsn - length))
    data = (read(WalRange(last_range.timeline, low, end.lsn)) if low < end.lsn else None) or b""
    skipped = _page_start(max(0, len(data.rstrip(b"\0")) - WINDOW_BYTES))
    records = [each for each in read_records(data[skipped:], low + skipped) if each.lsn >= start.lsn]
    blocks = _changed_blocks(records)
    checkpoint_lsn = max([start.lsn, *(each.end_lsn for each in witness.summaries)])
    checkpoint = None if witness.is_unbroken else record_at(read, history, checkpoint_lsn, end.lsn)
    # If the witness lists every block changed since the checkpoint, a branch there does no harm: a server passes the
    # proof only if its summaries list those blocks too, and then they are all copied again.
    lists_all = bool(records) and records[0].lsn <= checkpoint_lsn and len(blocks) <= MAX_BLOCKS
    return replace(
        witness,
        samples=tuple(map(sample_of, _records_to_sample(records))),
        blocks=tuple(blocks[-MAX_BLOCKS:]),
        is_unbroken=witness.is_unbroken or lists_all or bool(checkpoint and checkpoint.kind == REDO_POINT),
    )


def record_at(read: ReadWal, history: History, lsn: int, end_lsn: int) -> WalRecord | None:
    """Return the short WAL record that begins at `lsn`, if it can be read. No WAL past `end_lsn` is looked at."""
    if lsn >= end_lsn:
        return None
    low = _page_start(lsn)
    data = read(WalRange(history.timeline_at(lsn), low, min(end_lsn, low + 2 * WAL_PAGE_BYTES)))
    return next((record for record in read_records(data or b"", low) if record.lsn == lsn), None)


def has_samples(read: ReadWal, timeline: int, samples: Sequence[WalSample]) -> bool | None:
    """Whether the WAL has all the sampled records, or None if that WAL is not there."""
    low = _page_start(samples[0].lsn)
    data = read(WalRange(timeline, low, samples[-1].end_lsn))
    return None if data is None else set(samples) <= set(map(sample_of, read_records(data, low)))


def sample_of(record: WalRecord) -> WalSample:
    return WalSample(record.lsn, record.end_lsn, _digest(record.data))


def _records_to_sample(records: Sequence[WalRecord]) -> list[WalRecord]:
    """Choose the records to sample: the last one, and one that another history is unlikely to share.

    That is the last record with a time in it, or else the first of a long run. A few records without a time tell
    nothing, so then none is chosen.
    """
    timed = [record for record in records if record.kind in (SHUTDOWN_CHECKPOINT, ONLINE_CHECKPOINT, *COMMITS)]
    if timed:
        return list(dict.fromkeys([timed[-1], records[-1]]))
    if records and records[-1].end_lsn - records[0].lsn > WINDOW_BYTES // 2:
        return [records[0], records[-1]]
    return []


def _changed_blocks(records: Iterable[WalRecord]) -> list[Block]:
    blocks: dict[Block, None] = {}
    for record in records:
        with suppress(FormatError):
            for relation, number in record.blocks():
                if relation.fork == MAIN_FORK:
                    blocks[Block(relation.tablespace, relation.database, relation.filenode, number)] = None
    return list(blocks)


def _page_start(lsn: int) -> int:
    return lsn - lsn % WAL_PAGE_BYTES


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
