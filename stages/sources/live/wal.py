"""Takes a backup's WAL from the server's pg_wal, each segment as soon as the server has finished it."""

import os
import time
from collections import defaultdict

from bbpipe.contracts.facts import ClusterInfo
from bbpipe.contracts.news import NeededWal
from bbpipe.contracts.sink import FileSink, put_file
from bbpipe.pgformats.archives import WAL, Entry
from bbpipe.pgformats.lsn import WalPoint, WalRange, format_lsn
from bbpipe.pgformats.tar import Kind
from bbpipe.pgformats.wal import done_marker, parse_segment_name, segment_start, segments_of
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import RunError
from bbpipe.pipeline.reads import Piece, Unreadable
from bbpipe.repository.wal.names import SEGMENT
from bbpipe.stages.sources.live.cluster import LiveCluster

POLL_SECONDS = 0.5
"""How often the server is asked how far its WAL has come."""


class WalFetcher:
    """Works in the session's stage and on its connection, so it needs no further login.

    The replication slot moves on as soon as the sink has a segment. It is a temporary one, which a failed run loses
    anyway, and no later run builds on this one's WAL.
    """

    def __init__(self, cluster: LiveCluster, start: WalPoint, sink: FileSink, context: Context) -> None:
        self._cluster = cluster
        self._sink = sink
        self._context = context
        self._mode = context.wait(ClusterInfo).file_mode
        self._segment_bytes = cluster.control.wal_segment_bytes
        self._first_timeline = start.timeline
        self._next_lsn = segment_start(start.lsn, self._segment_bytes)
        self._finished_lsn = self._next_lsn
        """The server had finished all segments before this when `_names` was listed."""
        self._names: dict[int, list[str]] = {}
        self._asked, self._has_asked = time.monotonic(), False

    def take_finished(self) -> bool:
        """Take the next segment if the server has finished it, and return whether it had."""
        session, is_due = self._cluster.session, time.monotonic() - self._asked > POLL_SECONDS
        if self._next_lsn >= self._finished_lsn and is_due and session.may_release_wal:
            if not self._has_asked:
                # The replication slot was made before the backup's checkpoint, so it holds older WAL too.
                session.release_wal_before(self._next_lsn)
            self._finished_lsn = segment_start(session.finished_lsn(), self._segment_bytes)
            self._asked, self._has_asked = time.monotonic(), True
            if self._next_lsn < self._finished_lsn:
                self._names = self._segments_by_lsn(self._listing())
        if self._next_lsn >= self._finished_lsn:
            return False
        # A standby may have changed its timeline, and only the backup's end tells which it followed.
        self._take_next(self._names.get(self._next_lsn, []))
        session.release_wal_before(self._next_lsn)
        return True

    def take_rest(self, ranges: list[WalRange]) -> None:
        """Take what is left of the WAL of a backup that has ended, and finish the sink."""
        listing = self._listing()
        present = set(listing)
        needed = set(segments_of(ranges, self._segment_bytes))
        # Recovery needs only the new timeline's copy of a segment that two share, but pg_verifybackup reads both.
        shared = {name for each in ranges for name in segments_of([each], self._segment_bytes) if name in present}
        names = self._segments_by_lsn(sorted(needed | shared))
        while self._next_lsn in names:
            self._take_next(names[self._next_lsn])
        for name in listing:
            if name.endswith(".history") and (content := self._cluster.reader.read(_path_of(name))) is not None:
                put_file(self._sink, WAL, name.encode(), content, self._mode)
                self._mark_done(name)
        self._cluster.session.release_wal()
        self._sink.tell(NeededWal(ranges))
        self._sink.finish()

    def _listing(self) -> list[str]:
        return sorted(map(os.fsdecode, self._cluster.files.names_in(b"pg_wal")))

    def _segments_by_lsn(self, names: list[str]) -> dict[int, list[str]]:
        segments = defaultdict(list)
        for name in filter(SEGMENT.fullmatch, names):
            start = parse_segment_name(name, self._segment_bytes)
            if start.timeline >= self._first_timeline:
                segments[start.lsn].append(name)
        return segments

    def _take_next(self, names: list[str]) -> None:
        """Take the next segment, which has a file for each of its timelines."""
        if not names:
            raise _removed(f"the WAL at {format_lsn(self._next_lsn)}")
        for name in names:
            self._copy(name)
        self._next_lsn += self._segment_bytes

    def _copy(self, name: str) -> None:
        path, meter = _path_of(name), self._context.meter
        self._sink.open(Entry(WAL, Kind.FILE, name.encode(), self._segment_bytes, self._mode))
        trouble = None
        for chunk in self._cluster.reader.stream(iter([Piece(path, 0, self._segment_bytes)]), checks_pages=False):
            if isinstance(chunk, Unreadable):
                trouble = chunk.cause
            else:
                self._sink.write([chunk])
                meter.add_bytes(len(chunk))
                meter.add_source_bytes(len(chunk))
        # A segment is recycled by renaming it, so one that still has its name was not reused while it was read.
        if not self._cluster.files.status(path):
            raise _removed(f"WAL segment {name}")
        if trouble:
            raise RunError(trouble, "check the file, its device and the kernel log, then run again")
        self._sink.close()
        self._mark_done(name)

    def _mark_done(self, name: str) -> None:
        put_file(self._sink, WAL, done_marker(name).encode(), b"", self._mode)


def _path_of(name: str) -> bytes:
    return b"pg_wal/" + os.fsencode(name)


def _removed(what: str) -> RunError:
    hint = "leave wal.temporary_slot on, and raise max_slot_wal_keep_size so that it may hold more"
    return RunError(f"the server has removed {what}, which the backup needs", hint)
