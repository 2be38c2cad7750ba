"""Tells which timeline the cluster was on at some time, and which others compete with it.

The highest number is a poor guide: a test restore that was promoted with archiving on takes one too.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

from bbpipe.pgformats.wal import History
from bbpipe.pgformats.wal.events import MICROSECONDS
from bbpipe.repository.known_backup import KnownBackup
from bbpipe.repository.wal.index import Index

_EARLIER_TIMELINES = 2
"""So many timelines before that of the newest backup may still have a server that writes to them."""


@dataclass(frozen=True)
class TimelineUse:
    history: History
    began_seconds: float
    """When it was promoted or, if the archive has lost that, the first sign of it. 0 for the first timeline."""
    active_seconds: float
    """The last sign of its use: its promotion, a commit or a backup."""
    used_lsn: int
    """Where its last commit or backup lies."""
    lived_seconds: float = 0
    """The latest `active_seconds` of this timeline, and of any that has carried it on without a loss."""
    is_archived: bool = True
    """False if only backups show it: the archive has neither its WAL nor its history."""

    @property
    def number(self) -> int:
        return self.history.timeline

    @property
    def is_unused(self) -> bool:
        """Whether it has had no commit and no backup since its promotion."""
        return self.used_lsn < self.history.start_of(self.number)

    def is_part_of(self, other: "TimelineUse") -> bool:
        """Whether the other is this timeline, or goes on from it and leaves out none of its commits."""
        return self.used_lsn < other.history.ends.get(self.number, 0)


class _Sign(NamedTuple):
    """A time and a place at which a timeline was in use."""

    seconds: float
    lsn: int


def timelines_of(index: Index, backups: Sequence[KnownBackup], *, only_recent: bool = False) -> list[TimelineUse]:
    """The timelines that have WAL or a backup, oldest first. `only_recent` leaves out those that backups outdate."""
    own = [point.timeline for backup in backups if (point := backup.end or backup.start)]
    numbers = sorted({*index.timelines, *own})
    if only_recent and own:
        numbers = sorted({*numbers[max(0, numbers.index(own[-1]) - _EARLIER_TIMELINES) :], *own[-2:]})
    found = [TimelineUse(index.history(numbers[0]), 0, 0, 0)]
    if numbers[1:]:
        found = list(filter(None, (_timeline(index, number, backups, max(own, default=0)) for number in numbers)))
    return [
        replace(each, lived_seconds=max(heir.active_seconds for heir in found if each.is_part_of(heir)))
        for each in found
    ]


def in_use_at(timelines: Sequence[TimelineUse], seconds: float = math.inf) -> TimelineUse:
    """The timeline that was last written to by that time, or the one that has carried it on without a loss."""
    begun = [each for each in timelines if each.began_seconds <= seconds] or timelines[:1]
    chosen = max(begun, key=lambda each: (min(each.active_seconds, seconds), each.lived_seconds, each.number))
    while heirs := [each for each in timelines if each.number > chosen.number and chosen.is_part_of(each)]:
        chosen = max(heirs, key=lambda each: (each.lived_seconds, each.number))
    return chosen


def rivals_of(chosen: TimelineUse, timelines: Sequence[TimelineUse]) -> list[TimelineUse]:
    """The timelines with something that the chosen one lacks, the most recently used first."""
    rivals = [each for each in timelines if not each.is_part_of(chosen)]
    return sorted(rivals, key=lambda each: each.active_seconds, reverse=True)


def _timeline(index: Index, number: int, backups: Sequence[KnownBackup], newest_backed_up: int) -> TimelineUse | None:
    history = index.history(number)
    own = [backup for backup in backups if (point := backup.end or backup.start) and point.timeline == number]
    fork_lsn, first_segments = history.start_of(number), list(islice(index.ascending(number), 2))
    if not (first_segments or own):
        return None
    signs = [_Sign(backup.started_seconds, backup.reached_lsn - 1) for backup in own]
    if (sign := _last_commit(index, number, may_be_in_use=number >= newest_backed_up)) and sign.lsn >= fork_lsn:
        signs.append(sign)
    # The record of its promotion may end in its second segment.
    firsts = index.readable_outlines(first_segments[:1]) if number > 1 else []
    if number > 1 and not (firsts and firsts[0].promoted_microseconds):
        firsts += index.readable_outlines(first_segments[1:])
    starts = [each.promoted_microseconds / MICROSECONDS for each in firsts if each.promoted_microseconds]
    if not starts:
        # The segment in which it forked has its parent's commits too.
        its_own = (each.commits for each in firsts if each.commits and each.lsn >= fork_lsn)
        starts = [each.earliest_microseconds / MICROSECONDS for each in its_own] + [sign.seconds for sign in signs]
    began_seconds = min(starts, default=0) if number > 1 else 0
    signs.append(_Sign(began_seconds, fork_lsn - 1))
    active_seconds, used_lsn = max(sign.seconds for sign in signs), max(sign.lsn for sign in signs)
    is_archived = bool(first_segments) or number in index.promoted_timelines
    return TimelineUse(history, began_seconds, active_seconds, used_lsn, is_archived=is_archived)


def _last_commit(index: Index, number: int, *, may_be_in_use: bool) -> _Sign | None:
    """A segment that cannot be read may have commits. That counts, unless a backup has outdated the timeline."""
    for stored in index.descending(number):
        if not (outline := index.readable_outline(stored)):
            return _Sign(stored.item.modified_seconds, index.end_of(stored) - 1) if may_be_in_use else None
        if outline.commits:
            return _Sign(outline.commits.latest_microseconds / MICROSECONDS, outline.commits.last_lsn)
    return None
