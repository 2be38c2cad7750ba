"""Compares a WAL archive with its copy, since names alone would let the WAL of two servers be mixed."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from bbpipe.pipeline.errors import DamageError, Problem
from bbpipe.repository.stores.base import AbsentError, ClosedError
from bbpipe.repository.wal.archive import StoredSegment
from bbpipe.repository.wal.index import Index
from bbpipe.repository.wal.names import HISTORY, timeline_of
from bbpipe.repository.wal.taken import OtherWalError, other_content


class Comparison:
    def __init__(self, original: Index, copy: Index) -> None:
        self.damage: list[Problem] = []
        """The objects that could not be compared because they are damaged."""
        self._original = original
        self._copy = copy

    def require_same_wal(self) -> None:
        """Raise OtherWalError unless the history files agree, and the last segments that both have of each timeline."""
        for name in filter(HISTORY.fullmatch, set(self._original.folder_names) & set(self._copy.folder_names)):
            with self._reading():
                original, copy = (each.archive.history(timeline_of(name)) for each in (self._original, self._copy))
                if original and copy and original != copy:
                    raise self._other_wal(name)
        for timeline in self._original.timelines:
            for ours, theirs in self._shared(timeline):
                with self._reading():
                    if not self._agree(ours, theirs):
                        raise self._other_wal(theirs.name)
                    # An unfinished segment may be too short to show a difference.
                    if ours.length is None and theirs.length is None:
                        break

    def unproved_timelines(self) -> list[int]:
        """The timelines of which both archives have segments, but none in common."""
        return [
            timeline
            for timeline in self._original.timelines
            if any(self._original.descending(timeline))
            and any(self._copy.descending(timeline))
            and not any(self._shared(timeline))
        ]

    def _shared(self, timeline: int) -> Iterator[tuple[StoredSegment, StoredSegment]]:
        for theirs in self._copy.descending(timeline):
            if ours := self._original.find(theirs.segment):
                yield ours, theirs

    def _agree(self, ours: StoredSegment, theirs: StoredSegment) -> bool:
        pairs = sorted([(self._original, ours), (self._copy, theirs)], key=lambda pair: pair[1].rank)
        lesser, fuller = (index.archive.outline(stored.name, stored.item.size) for index, stored in pairs)
        if ours.rank == theirs.rank:
            return (lesser.digest, lesser.edges) == (fuller.digest, fuller.edges)
        index, stored = pairs[1]
        return index.archive.holds(stored.name, lesser)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """An object may have expired meanwhile, or a lifecycle rule may have moved it to where it cannot be read."""
        try:
            with suppress(AbsentError, ClosedError):
                yield
        except OtherWalError:
            raise
        except DamageError as error:
            self.damage += error.problems

    def _other_wal(self, name: str) -> OtherWalError:
        return other_content(self._copy.archive, name, "the second place holds another server's WAL; copy to a new one")
