"""The segments that recovery to one timeline would ask the archive for, in order."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from bbpipe.pgformats.lsn import WalPoint
from bbpipe.pgformats.wal import NO_END, History, segment_start
from bbpipe.pgformats.wal.events import BackupEnd, Checkpoint, Commit
from bbpipe.pgformats.wal.walk import Outline
from bbpipe.pipeline.errors import RunError
from bbpipe.repository.wal.archive import UNREADABLE, StoredSegment
from bbpipe.repository.wal.index import Index


class Trail:
    """The archive as seen along one history. A standby's trail has `takes_unfinished` off, as it gets none of those."""

    def __init__(self, index: Index, history: History, *, takes_unfinished: bool = True) -> None:
        self.index = index
        self.history = history
        self.segment_bytes = index.segment_bytes
        self._takes_unfinished = takes_unfinished

    def name_at(self, lsn: int) -> str:
        """The segment that recovery reads for `lsn`. Where a timeline begins inside one, that is the new timeline's."""
        last_lsn = segment_start(lsn, self.segment_bytes) + self.segment_bytes - 1
        return self.index.name_at(self.history.timeline_at(last_lsn), lsn)

    def stored_at(self, lsn: int) -> StoredSegment | None:
        """The object that holds the byte at `lsn`."""
        stored = self.index.find(self.name_at(lsn))
        return stored if stored and self._takes(stored) and lsn < self.index.end_of(stored) else None

    def outline_at(self, lsn: int) -> Outline | None:
        stored = self.stored_at(lsn)
        return self.index.outline(stored) if stored else None

    def forward(self, lsn: int) -> Iterator[Outline]:
        """The outlines from the segment that holds `lsn`, up to one that is missing or does not follow."""
        before = None
        for outline in self.index.outlines(self._adjacent(lsn, self.segment_bytes)):
            if before and not (before.is_complete and outline.follows(before)):
                return
            yield outline
            before = outline

    def newest_first(self, lowest_lsn: int = 0, before_lsn: int = NO_END) -> Iterator[StoredSegment]:
        """Its segments that end by `before_lsn`, down to the one that holds `lowest_lsn`, across any gap."""
        for timeline, end_lsn in reversed(self.history.ends.items()):
            low = segment_start(max(lowest_lsn, self.history.start_of(timeline)), self.segment_bytes)
            high = segment_start(min(end_lsn, before_lsn), self.segment_bytes)
            if low < high:
                first = self.index.name_at(timeline, low)
                for stored in self.index.descending(timeline, self.index.name_at(timeline, high - 1)):
                    if stored.segment < first:
                        break
                    if self._takes(stored):
                        yield stored

    def marked(self, marks: Iterable[str], lowest_lsn: int = 0) -> list[StoredSegment]:
        """Its segments that have one of these marks, from the one that holds `lowest_lsn` on."""
        starts = {name: self.index.start_of(name).lsn for name in marks if self.index.shows(name)}
        lsns = (
            lsn for name, lsn in starts.items() if lsn + self.segment_bytes > lowest_lsn and name == self.name_at(lsn)
        )
        return list(filter(None, map(self.stored_at, lsns)))

    def commits_in(self, outline: Outline) -> list[Commit]:
        """Read a whole segment for its commits."""
        archive = self.index.archive
        if not (found := archive.from_fullest(outline.name, archive.walk)):
            raise RunError(f"{archive.location_of(outline.name)} has just been removed", "run again")
        before = self.outline_at(outline.lsn - 1) if outline.lsn else None
        if before and before.withholds_tail and not before.is_locked:
            before = archive.from_fullest(before.name, archive.whole_outline)
        return found[1].commits(before)

    def last_commit_before(self, lsn: int) -> int | None:
        """The time of the latest commit in the last segment that has any, back to one that is missing or unreadable."""
        with suppress(*UNREADABLE):
            for outline in self.index.outlines(self._adjacent(lsn - 1, -self.segment_bytes)):
                if not outline.commits:
                    continue
                if outline.commits.last_lsn < lsn:
                    return outline.commits.latest_microseconds
                if not outline.is_locked:
                    times = [each.microseconds for each in self.commits_in(outline) if each.lsn < lsn]
                    if times:
                        return max(times)
        return None

    def reach_back(self, start_lsn: int, end_lsn: int) -> int:
        """How far back towards `start_lsn` the WAL before `end_lsn` has no gap. That may be `end_lsn` itself."""
        lsn = end_lsn
        while lsn > start_lsn and self.stored_at(lsn - 1):
            lsn = segment_start(lsn - 1, self.segment_bytes)
        return lsn

    def contradicts(self, checkpoint: Checkpoint) -> bool:
        """Whether the archive has WAL where a backup's last checkpoint lies, but not that checkpoint."""
        outline = self.outline_at(checkpoint.lsn)
        if not outline or checkpoint in outline.checkpoints:
            return False
        # It may cross into the next segment, or be cut off by the end of an unfinished one.
        if not (outline.tail and outline.tail.lsn == checkpoint.lsn):
            return True
        following = self.outline_at(outline.lsn + self.segment_bytes)
        others = following.checkpoints if following else []
        return any(each.lsn == checkpoint.lsn and each != checkpoint for each in others)

    def has_end_of(self, start: WalPoint, end_lsn: int) -> bool:
        """Whether the archive has the record with which a primary ended that backup."""
        outline = self.outline_at(end_lsn - 1)
        return outline is not None and BackupEnd(start.lsn, end_lsn) in outline.backup_ends

    def _takes(self, stored: StoredSegment) -> bool:
        return self._takes_unfinished or stored.length is None

    def _adjacent(self, lsn: int, step: int) -> Iterator[StoredSegment]:
        lsn = segment_start(lsn, self.segment_bytes)
        while lsn >= 0 and (stored := self.stored_at(lsn)):
            yield stored
            lsn += step
