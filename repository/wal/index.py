"""What an archive holds, as its listings show. Only the folders that are asked about are listed, each just once."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import islice

import msgspec

from bbpipe.pgformats.lsn import WalPoint
from bbpipe.pgformats.wal import NO_END, History, parse_segment_name, segment_name, segment_start
from bbpipe.pgformats.wal.walk import Commits, Outline
from bbpipe.pipeline.errors import BbpipeError
from bbpipe.repository.stores.base import in_parallel
from bbpipe.repository.wal.alone import AloneMarks
from bbpipe.repository.wal.archive import UNREADABLE, StoredSegment, WalArchive
from bbpipe.repository.wal.names import HISTORY, SEGMENT_FOLDER, folder_of, timeline_of

_REMEMBERED_FOLDERS, _REMEMBERED_OUTLINES = 16, 256
_SEGMENTS_ASKED_FOR_SIZE = 4
_MOST_AT_ONCE = 128
_SEGMENTS_SEARCHED_FOR_COMMIT = 8
_LAST_NAME = "G"
"""It sorts after every name in hex."""


class Stretch(msgspec.Struct, frozen=True):
    """WAL of which the archive has every segment."""

    start_lsn: int
    end_lsn: int


class Index:
    """Names stand for LSNs only at a given segment size, which pg_resetwal can change. See `eras` for that case."""

    def __init__(
        self, archive: WalArchive, segment_bytes: int | None = None, first: str = "", last: str = _LAST_NAME
    ) -> None:
        """It shows only the segments from the name `first` to `last`."""
        self.archive = archive
        self._segment_bytes = segment_bytes
        self._first, self._last = first, last
        self.fullest_in = lru_cache(_REMEMBERED_FOLDERS)(self._fullest_in)
        self.outline = lru_cache(_REMEMBERED_OUTLINES)(self._outline)
        self.stretches = lru_cache(None)(self._stretches)
        self.unreadable_histories: dict[int, BbpipeError] = {}
        self._minimal_lsns: dict[str, list[int]] = {}

    @cached_property
    def folder_names(self) -> list[str]:
        return self.archive.folder_names()

    @cached_property
    def alone(self) -> AloneMarks:
        return AloneMarks(self.archive, self.folder_names)

    @cached_property
    def timelines(self) -> list[int]:
        """The timelines that have a folder of segments, oldest first."""
        return sorted(set(map(timeline_of, self._segment_folders)))

    @cached_property
    def promoted_timelines(self) -> list[int]:
        """The timelines that have a history file, oldest first."""
        return [timeline_of(name) for name in self.folder_names if HISTORY.fullmatch(name)]

    def histories_after(self, timeline: int) -> list[History]:
        later = [each for each in self.promoted_timelines if each > timeline]
        return list(filter(None, in_parallel(self.archive.store, self.known_history, later)))

    def known_history(self, timeline: int) -> History | None:
        """None if its file is absent, or is among the `unreadable_histories`."""
        if timeline not in (1, *self.promoted_timelines) or timeline in self.unreadable_histories:
            return None
        try:
            return self.archive.history(timeline)
        except UNREADABLE as error:
            self.unreadable_histories[timeline] = error
            return None

    def history(self, timeline: int) -> History:
        """Without its history file, a timeline has no known ancestors."""
        return self.known_history(timeline) or History({timeline: NO_END})

    @property
    def segment_bytes(self) -> int:
        """The size of the newest segments, or 0 if the archive has none."""
        if self._segment_bytes is None:
            self._segment_bytes = self._read_segment_bytes()
        return self._segment_bytes

    @property
    def is_cut_off(self) -> bool:
        """Whether the archive goes on after this era, with another segment size."""
        return self._last != _LAST_NAME

    @cached_property
    def eras(self) -> list["Index"]:
        """An index for each run of segments of one size, oldest first."""

        sizes = map(self._size_of, islice(self.oldest_first(), _SEGMENTS_ASKED_FOR_SIZE))
        if (size := next(filter(None, sizes), None)) in (None, self.segment_bytes):
            return [self]
        stored, eras = list(self.oldest_first()), []
        while stored:
            count = bisect_left(stored, True, key=lambda each: self._size_of(each) not in (None, size))
            last = stored[count - 1].segment if stored[count:] else _LAST_NAME
            eras.append(Index(self.archive, size, stored[0].segment, last))
            stored = stored[count:]
            size = self._size_of(stored[0]) if stored else None
        return eras

    def era_of(self, end: WalPoint) -> "Index":
        """The index for the WAL that leads up to that point, and goes on from it."""
        stored = self.find(self.name_at(end.timeline, end.lsn - 1))
        if stored and self._size_of(stored) in (None, self.segment_bytes):
            return self
        *older, newest = self.eras
        return next((era for era in older if end.lsn <= era.start_of(era._last).lsn + era.segment_bytes), newest)

    def eras_back_to(self, end: WalPoint | None) -> list["Index"]:
        """The eras from the newest back to the one of that point."""
        return [self] if not end or self.era_of(end) is self else self.eras[::-1]

    def oldest_first(self) -> Iterator[StoredSegment]:
        """The segments of all timelines."""
        return (each for timeline in self.timelines for each in self.ascending(timeline))

    def newest(self) -> StoredSegment | None:
        """The last segment of the highest timeline."""
        return next((each for timeline in reversed(self.timelines) for each in self.descending(timeline)), None)

    def name_at(self, timeline: int, lsn: int) -> str:
        return segment_name(timeline, lsn, self.segment_bytes)

    def start_of(self, segment: str) -> WalPoint:
        return parse_segment_name(segment, self.segment_bytes)

    def end_of(self, stored: StoredSegment) -> int:
        return self.start_of(stored.segment).lsn + (self.segment_bytes if stored.length is None else stored.length)

    def find(self, segment: str) -> StoredSegment | None:
        return self.fullest_in(folder_of(segment)).get(segment)

    def folders_of(self, timeline: int) -> list[str]:
        return [name for name in self._segment_folders if timeline_of(name) == timeline]

    def ascending(self, timeline: int, first: str = "") -> Iterator[StoredSegment]:
        """A timeline's segments, from the name `first` on."""
        for folder in self.folders_of(timeline):
            if folder >= folder_of(first):
                yield from (each for each in self.fullest_in(folder).values() if each.segment >= first)

    def descending(self, timeline: int, last: str = _LAST_NAME) -> Iterator[StoredSegment]:
        """A timeline's segments, from the name `last` back."""
        for folder in reversed(self.folders_of(timeline)):
            if folder <= last:
                yield from (each for each in reversed(self.fullest_in(folder).values()) if each.segment <= last)

    def shows(self, name: str) -> bool:
        """Whether a file that is named after a segment belongs to this era."""
        return self._first <= name[:24] <= self._last

    def goes_on_after(self, segment: str) -> bool:
        """Whether the archive shows that the segment was completed on its timeline."""
        start = self.start_of(segment)
        end_lsn = start.lsn + self.segment_bytes
        if end_lsn <= self.history(start.timeline).start_of(start.timeline):
            return False
        if any(self.ascending(start.timeline, self.name_at(start.timeline, end_lsn))):
            return True
        forks = (history.ends.get(start.timeline, 0) for history in self.histories_after(start.timeline))
        return any(end_lsn <= fork_lsn < NO_END for fork_lsn in forks)

    def stretches_along(self, history: History, lowest_lsn: int = 0) -> list[Stretch]:
        """What the archive has of a timeline and its ancestors. This lists all their folders from that LSN on."""
        joined: list[Stretch] = []
        for timeline, end_lsn in history.ends.items():
            low = segment_start(max(lowest_lsn, history.start_of(timeline)), self.segment_bytes)
            high = segment_start(end_lsn, self.segment_bytes)
            for each in self.stretches(timeline, lowest_lsn) if low < high else []:
                if max(low, each.start_lsn) < min(high, each.end_lsn):
                    _extend(joined, Stretch(max(low, each.start_lsn), min(high, each.end_lsn)))
        return joined

    @cached_property
    def minimal_marks(self) -> list[str]:
        """The segments in which wal_level may have been set to minimal."""
        return list(filter(self.shows, self.archive.marked_segments(may_be_minimal=True)))

    def minimal_lsns(self, segments: Sequence[StoredSegment]) -> list[int]:
        """Where in these segments wal_level was set to minimal. Each is read just once, for all timelines."""
        unread = [each for each in segments if each.segment not in self._minimal_lsns]
        self._minimal_lsns |= {each.segment: [] for each in unread}
        self._minimal_lsns |= {each.name: each.minimal_lsns for each in self.readable_outlines(unread)}
        return [lsn for each in segments for lsn in self._minimal_lsns[each.segment]]

    def outlines(self, segments: Iterable[StoredSegment]) -> Iterator[Outline]:
        """Read more and more notes at a time. One that cannot be read is an error only when its turn comes."""

        def read(stored: StoredSegment) -> Outline | BbpipeError | None:
            try:
                return self.outline(stored)
            except BbpipeError as error:
                return error

        remaining, count = iter(segments), 1
        while batch := list(islice(remaining, count)):
            for outline in in_parallel(self.archive.store, read, batch):
                if isinstance(outline, BbpipeError):
                    raise outline
                if not outline:
                    return
                yield outline
            count = min(4 * count, _MOST_AT_ONCE)

    def last_commits(self, newest_first: Iterable[StoredSegment]) -> Commits | None:
        """The commits of the newest of these segments that has any."""
        return next((each.commits for each in self.outlines(newest_first) if each.commits), None)

    def recent_commits(self, newest_first: Iterable[StoredSegment]) -> Commits | None:
        """As `last_commits`, if that segment is one of the newest few, and can be read."""
        with suppress(*UNREADABLE):
            return self.last_commits(islice(newest_first, _SEGMENTS_SEARCHED_FOR_COMMIT))
        return None

    def readable_outlines(self, segments: Iterable[StoredSegment]) -> list[Outline]:
        return list(filter(None, in_parallel(self.archive.store, self.readable_outline, list(segments))))

    def readable_outline(self, stored: StoredSegment) -> Outline | None:
        with suppress(*UNREADABLE):
            return self.outline(stored)
        return None

    @cached_property
    def _segment_folders(self) -> list[str]:
        folders = filter(SEGMENT_FOLDER.fullmatch, self.folder_names)
        return [name for name in folders if folder_of(self._first) <= name <= self._last]

    def _outline(self, stored: StoredSegment) -> Outline | None:
        """Read a listed segment's outline. It is None only for an unfinished segment that has vanished since."""
        if stored.length is None:
            return self.archive.outline(stored.name, stored.item.size)
        return self.archive.from_fullest(
            stored.segment, lambda name: self.archive.outline(name, stored.item.size if name == stored.name else None)
        )

    def _stretches(self, timeline: int, lowest_lsn: int = 0) -> list[Stretch]:
        def within(folder: str) -> list[Stretch]:
            stretches: list[Stretch] = []
            for stored in self.fullest_in(folder).values():
                _extend(stretches, Stretch(self.start_of(stored.segment).lsn, self.end_of(stored)))
            return stretches

        first = folder_of(self.name_at(timeline, lowest_lsn))
        joined: list[Stretch] = []
        for stretches in in_parallel(self.archive.store, within, [*filter(first.__le__, self.folders_of(timeline))]):
            for stretch in stretches:
                _extend(joined, stretch)
        return joined

    def _fullest_in(self, folder: str) -> dict[str, StoredSegment]:
        """For each segment of a folder, in order, the object that holds most of it."""
        return {each.segment: each for each in self.archive.segments_in(folder) if self.shows(each.segment)}

    def _size_of(self, stored: StoredSegment) -> int | None:
        return outline.segment_bytes if (outline := self.readable_outline(stored)) else None

    def _read_segment_bytes(self) -> int:
        trouble = None
        for timeline in reversed(self.timelines):
            for stored in self.descending(timeline):
                try:
                    if outline := self.outline(stored):
                        return outline.segment_bytes
                except UNREADABLE as error:
                    trouble = trouble or error
                    if stored.item.is_archived:
                        raise trouble from None  # All that is older has gone there too.
        if trouble:
            raise trouble
        return 0


def _extend(stretches: list[Stretch], more: Stretch) -> None:
    if stretches and stretches[-1].end_lsn == more.start_lsn:
        more = Stretch(stretches.pop().start_lsn, more.end_lsn)
    stretches.append(more)
