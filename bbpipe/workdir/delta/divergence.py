"""Finds out whether a stopped directory has WAL that a running server does not have, and from which point on.

A delta's pages come right either way. This decides whether a plain refresh may compare them, whether the hosts may be
swapped, and what becomes of the WAL.
"""

from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile

from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.lsn import WalPoint, WalRange, format_lsn
from bbpipe.pgformats.wal import NO_END, History, segment_start
from bbpipe.pgformats.wal.reader import HEADER_BYTES, WAL_PAGE_BYTES, is_page_at, read_records
from bbpipe.pipeline.errors import RunError
from bbpipe.server.history import read_history
from bbpipe.server.lineage.proof import Server
from bbpipe.server.lineage.wal_sources import ReadWal, wal_in_directory

SAMPLE_BYTES, STEP_BYTES = 8 * WAL_PAGE_BYTES, 1 << 20


@dataclass(frozen=True)
class Parting:
    """The last point that a directory and a server are known to share."""

    point: WalPoint
    is_certain: bool
    """If False, the server no longer has the WAL that would show whether they have parted at all."""


def lead_over(server: Server, end: WalPoint) -> str | None:
    """If a directory whose WAL ends at `end` is ahead of the server, say how, in words that can follow "it"."""
    timeline = max(server.history.ends)
    if end.timeline > timeline:
        return f"is on timeline {end.timeline}, and the source only on timeline {timeline}"
    if end.timeline == timeline and end.lsn > (reached_lsn := _received_lsn(server)):
        return (
            f"has reached {format_lsn(end.lsn)} on timeline {timeline}, and the source only {format_lsn(reached_lsn)}"
        )
    return None


def find_parting(server: Server, directory: bytes, wal_folder: bytes, end: WalPoint) -> Parting | None:
    """Return None if all the directory's WAL, which ends at `end`, is in the server's past."""
    history = _own_history(directory, end.timeline, server.history)
    fork_lsn = _fork_lsn(history, server.history)
    shared_lsn = min(fork_lsn, end.lsn, _received_lsn(server))
    segment_bytes = server.cluster.wal_segment_bytes
    pair = _WalPair(wal_in_directory(wal_folder, history, segment_bytes), server.read_wal, history, segment_bytes)
    # A copy that is started without a signal file goes its own way without a new timeline.
    is_same = pair.agrees_before(shared_lsn)
    if is_same is False:
        shared_lsn = pair.first_difference(shared_lsn)
    elif shared_lsn == end.lsn and (is_same or end.lsn == fork_lsn):
        return None
    return Parting(WalPoint(history.timeline_at(shared_lsn - 1), shared_lsn), is_certain=shared_lsn < end.lsn)


def _received_lsn(server: Server) -> int:
    query = "SELECT coalesce(pg_last_wal_receive_lsn() - '0/0', 0) WHERE pg_is_in_recovery()"
    return max([server.reached_lsn, *(int(lsn or 0) for [lsn] in server.connection.query(query))])


def _own_history(directory: bytes, timeline: int, servers: History) -> History:
    """The directory's history, or the server's if it has lost that file. The WAL is compared in any case."""
    with suppress(RunError, FormatError):
        return read_history(directory, timeline)
    return History({each: end for each, end in servers.ends.items() if each < timeline} | {timeline: NO_END})


def _fork_lsn(ours: History, theirs: History) -> int:
    """The LSN up to which two histories are on the same timelines."""
    lsn = 0
    for (timeline, end), (their_timeline, their_end) in zip(ours.ends.items(), theirs.ends.items(), strict=False):
        if timeline != their_timeline:
            break
        lsn = min(end, their_end)
        if end != their_end:
            break
    return lsn


@dataclass(frozen=True)
class _WalPair:
    read_ours: ReadWal
    read_theirs: ReadWal
    history: History
    segment_bytes: int

    def agrees_before(self, lsn: int) -> bool | None:
        """Whether both have the same last few pages before the LSN, or None if one of them lacks those."""
        segment_lsn = segment_start(lsn - 1, self.segment_bytes)
        # Only a segment's first page is sure to have a header: after a WAL switch, the rest is zeros.
        if not all(is_page_at(each, segment_lsn) for each in self._read(segment_lsn, segment_lsn + HEADER_BYTES, lsn)):
            return None
        # Those zeros are alike on all servers, so a sample that ends with the segment takes in all of it.
        sample_bytes = SAMPLE_BYTES if lsn % self.segment_bytes else self.segment_bytes
        ours, theirs = self._read(max(segment_lsn, lsn - sample_bytes), lsn, lsn)
        return ours == theirs

    def first_difference(self, differing_lsn: int) -> int:
        """The end of the last record before the LSN that both have, as far back as both have WAL."""
        start = segment_start(differing_lsn - 1, self.segment_bytes)
        while self._starts_apart(start) and self.agrees_before(start - self.segment_bytes + WAL_PAGE_BYTES) is not None:
            start -= self.segment_bytes
        for lsn in range(start, differing_lsn, STEP_BYTES):
            ours, theirs = self._read(lsn, min(lsn + STEP_BYTES, differing_lsn), differing_lsn)
            if ours != theirs:
                pairs = zip(read_records(ours, lsn), read_records(theirs, lsn), strict=False)
                shared = takewhile(lambda pair: pair[0] == pair[1], pairs)
                return max((record.end_lsn for record, _ in shared), default=lsn)
        return start

    def _starts_apart(self, segment_lsn: int) -> bool:
        return segment_lsn > 0 and self.agrees_before(segment_lsn + WAL_PAGE_BYTES) is False

    def _read(self, start_lsn: int, end_lsn: int, up_to_lsn: int) -> tuple[bytes, bytes]:
        """Read within one segment, from its file on the timeline that leads to `up_to_lsn`."""
        last_lsn = min(up_to_lsn, segment_start(start_lsn, self.segment_bytes) + self.segment_bytes) - 1
        span = WalRange(self.history.timeline_at(last_lsn), start_lsn, end_lsn)
        return self.read_ours(span) or b"", self.read_theirs(span) or b""
