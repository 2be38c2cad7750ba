"""Finds the WAL in a stopped server's pg_wal that an archive lacks, and tells whether it is of the archive's history.

Names prove nothing, since a copy writes other WAL under the same ones. A segment counts only if its records go on from
the archive's, or from those of another segment that counts.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby

from bbpipe.pgformats.lsn import WalPoint
from bbpipe.pgformats.wal import NO_END, History, history_name, segment_name
from bbpipe.pgformats.wal.walk import Outline, Walk
from bbpipe.repository.wal.archive import UNREADABLE, WalArchive
from bbpipe.repository.wal.index import Index
from bbpipe.repository.wal.names import timeline_of
from bbpipe.repository.wal.pg_wal import (
    goes_on_after_fault,
    is_marked,
    is_ready,
    own_history,
    walk_file,
    written_segments,
)


@dataclass
class SurvivingWal:
    archive: WalArchive
    outlines: dict[str, Outline] = field(default_factory=dict)
    """By name and in order, the segments that go on from the archive's WAL, and have more than it has of them."""
    histories: dict[int, History] = field(default_factory=dict)
    """The histories of their timelines, where the archive lacks those."""
    folders: dict[str, str] = field(default_factory=dict)
    """Where each of these files lies, by its name."""
    unproved: list[str] = field(default_factory=list)
    """For each timeline with WAL that may be newer than the archive's, but is not seen to go on from it, its first."""
    damaged: list[str] = field(default_factory=list)
    """The segments that go on from the archive's WAL, and have records beyond a fault."""
    foreign: list[str] = field(default_factory=list)
    """For each timeline whose WAL contradicts the archive's, the file that shows it."""

    def __str__(self) -> str:
        first, *later = self.outlines
        return f"{first} to {later[-1]}" if later else first

    def along(self, history: History, start_lsn: int = 0, end_lsn: int = NO_END) -> "SurvivingWal":
        """The part that a recovery between those LSNs reads. At a fork, that is the new timeline's segment."""
        outlines = {
            name: each
            for name, each in self.outlines.items()
            if start_lsn < each.lsn + each.segment_bytes <= history.ends.get(each.timeline, 0) and each.lsn < end_lsn
        }
        histories = {timeline: each for timeline, each in self.histories.items() if timeline in history.ends}
        return SurvivingWal(self.archive, outlines, histories, self.folders)


class _Contradiction(Exception):
    """Its argument is the name of the file."""


def find_surviving(
    archive: WalArchive,
    folders: Sequence[str],
    *,
    copied_at: WalPoint | None = None,
    is_vouched_for: bool = False,
    below_timeline: float = math.inf,
) -> SurvivingWal:
    """Of two files with one name, that in the earlier folder counts.

    `copied_at` is the start of the backup from which the folder's server was made, if it was. WAL that the user has
    vouched for needs no proof, but still must not contradict the archive.
    """
    found, segment_bytes = SurvivingWal(archive), 0
    for folder in reversed(folders):
        for name, header in written_segments(folder).items():
            if header.system_id == archive.system_id and timeline_of(name) < below_timeline:
                found.folders[name], segment_bytes = folder, header.segment_bytes
    inquiry = _Inquiry(Index(archive, segment_bytes), found, folders, copied_at, is_vouched_for)
    for timeline, names in groupby(sorted(found.folders), timeline_of):
        try:
            inquiry.add_timeline(timeline, list(names))
        except _Contradiction as error:
            found.foreign.append(str(error))
    return found


@dataclass
class _Inquiry:
    index: Index
    found: SurvivingWal
    folders: Sequence[str]
    copied_at: WalPoint | None
    is_vouched_for: bool

    def add_timeline(self, timeline: int, names: list[str]) -> None:
        history_folder = next((each for each in self.folders if own_history(each, timeline)), self.folders[0])
        history, archived = own_history(history_folder, timeline), self.index.known_history(timeline)
        if history and archived and history != archived:
            raise _Contradiction(history_name(timeline))
        newest = next(self.index.descending(timeline), None)
        # A copy takes a new timeline too, perhaps with the very same history, but does not archive that here.
        has_archived_history = archived and is_marked(history_folder, history_name(timeline))
        if timeline > 1 and not (newest or has_archived_history or self.is_vouched_for):
            if is_ready(history_folder, history_name(timeline)) or not self._has_left_behind(history):
                self.found.unproved.append(names[0])
            return
        new: dict[str, Outline] = {}
        for name in names:
            stored = self.index.find(name)
            if stored and stored.length is None:
                continue
            if self._is_anchored(name, new, history or archived) or self.is_vouched_for:
                if outline := self._outline(name, new):
                    new[name] = outline
            elif (not newest or name > newest.segment) and not self._has_moved_on(timeline):
                self.found.unproved.append(name)
                break
        self.found.outlines |= new
        for name, outline in new.items():
            walk = None if outline.is_complete else self._walk(name)
            if walk and goes_on_after_fault(self.found.folders[name], name, walk):
                self.found.damaged.append(name)
        if new and history and not archived:
            self.found.histories[timeline] = history
            self.found.folders[history_name(timeline)] = history_folder

    def _has_moved_on(self, timeline: int) -> bool:
        """Whether the folder's own server has left that timeline for one that the archive has."""
        later = (each for each in self.index.timelines if each > timeline)
        return any(own_history(folder, each) for each in later for folder in self.folders)

    def _has_left_behind(self, history: History | None) -> bool:
        """Whether the archive has gone on for whole segments from where that timeline branched off."""
        for timeline, fork_lsn in list(history.ends.items())[:-1] if history else ():
            last = next(self.index.descending(timeline), None)
            if last and self.index.start_of(last.segment).lsn > fork_lsn:
                return True
        return False

    def _is_anchored(self, name: str, new: dict[str, Outline], history: History | None) -> bool:
        """Whether there is known WAL to compare the segment with: a part of it, or the segment before."""
        start = self.index.start_of(name)
        timeline = history.timeline_at(start.lsn - 1) if history else start.timeline
        before = self._known(self.index.name_at(timeline, max(0, start.lsn - 1)), new)
        if (part := self._known(name, new)) and part.records:
            return True
        if not (before and before.is_complete):
            return False
        # A copy goes on from its backup's end just as its source does. Only one that archives has taken over.
        copied_at = self.copied_at if self.copied_at and self.copied_at.timeline == start.timeline else None
        is_where_copied = copied_at and any(each.start_lsn == copied_at.lsn for each in before.backup_ends)
        return not is_where_copied or is_ready(self.found.folders[name], name)

    def _outline(self, name: str, new: dict[str, Outline]) -> Outline | None:
        """The segment's outline, unless the archive has all its records. Raises if they contradict the archive's."""
        if not (walk := self._walk(name)):
            return None
        if part := self._known(name, new):
            if not walk.is_complete and walk.records <= part.records:
                return None
            if not walk.holds(part):
                raise _Contradiction(name)
        before_name = segment_name(walk.first_timeline, max(0, walk.start.lsn - 1), walk.segment_bytes)
        before = self._known(before_name, new)
        if walk.is_reset or not (before and before.is_complete):
            return walk.outline(None)
        own_before = None if before_name in new else self._walk(before_name)
        outline = walk.outline(before, is_foreign=own_before is not None and not own_before.holds(before))
        after = self._known(self.index.name_at(outline.timeline, outline.lsn + outline.segment_bytes), new)
        if outline.is_foreign or (after and outline.is_complete and not after.follows(outline)):
            raise _Contradiction(name)
        return outline

    def _known(self, name: str, new: dict[str, Outline]) -> Outline | None:
        if outline := new.get(name) or self.found.outlines.get(name):
            return outline
        with suppress(*UNREADABLE):
            return self.index.outline(stored) if (stored := self.index.find(name)) else None
        return None

    def _walk(self, name: str) -> Walk | None:
        folder = self.found.folders.get(name)
        return walk_file(folder, name, self.index.archive.system_id) if folder else None
