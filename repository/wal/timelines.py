"""Tells which timeline the cluster was on at some time, and which others compete with it.

The highest number is a poor guide: a test restore that was promoted with archiving on takes one too.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from bbpipe.pgformats.wal import History
from bbpipe.pgformats.wal_events import MICROSECONDS
from bbpipe.repository.member import Member
from bbpipe.repository.wal.index import Index
from bbpipe.repository.wal.trail import Trail


@dataclass(frozen=True)
class TimelineUse:
    history: History
    began_seconds: float
    """When it was promoted or, if the archive has lost that, the first sign of it. 0 for the first timeline."""
    active_seconds: float
    """The last sign of its use: its promotion, a commit or a backup."""
    used_lsn: int
    """Where its last commit or backup lies."""

    @property
    def number(self) -> int:
        return self.history.timeline

    def is_part_of(self, other: "TimelineUse") -> bool:
        """Whether the other is this timeline, or goes on from it and leaves out none of its commits."""
        return self.used_lsn < other.history.ends.get(self.number, 0)


def timelines_of(index: Index, backups: Sequence[Member]) -> list[TimelineUse]:
    """Those that have WAL or a backup, oldest first."""
    numbers = sorted({*index.timelines, *(member.end.timeline for member in backups if member.end)})
    found = (_timeline(index, number, backups, is_alone=len(numbers) == 1) for number in numbers)
    return [timeline for timeline in found if timeline]


def in_use_at(timelines: Sequence[TimelineUse], seconds: float = math.inf) -> TimelineUse:
    """The timeline that was last written to by that time, or the one that has carried it on without a loss."""
    begun = [each for each in timelines if each.began_seconds <= seconds] or timelines[:1]
    chosen = max(begun, key=lambda each: (min(each.active_seconds, seconds), each.active_seconds, each.number))
    while heirs := [each for each in timelines if each.number > chosen.number and chosen.is_part_of(each)]:
        chosen = max(heirs, key=lambda each: (each.active_seconds, each.number))
    return chosen


def rivals_of(chosen: TimelineUse, timelines: Sequence[TimelineUse]) -> list[TimelineUse]:
    """The timelines with something that the chosen one lacks, the most recently used first."""
    rivals = [each for each in timelines if not each.is_part_of(chosen)]
    return sorted(rivals, key=lambda each: each.active_seconds, reverse=True)


def ran_beside(chosen: TimelineUse, rival: TimelineUse) -> bool:
    """Whether an older rival went on beside the chosen timeline for longer than that has been alone since.

    A primary may outlive its failover for a moment. One that does for long may be the real one, beside a test.
    """
    together_seconds = rival.active_seconds - chosen.began_seconds
    return rival.number < chosen.number and together_seconds > max(0, chosen.active_seconds - rival.active_seconds)


def _timeline(index: Index, number: int, backups: Sequence[Member], *, is_alone: bool) -> TimelineUse | None:
    history = index.history(number)
    if is_alone:
        return TimelineUse(history, 0, 0, 0)
    own = [member for member in backups if member.end and member.end.timeline == number]
    trail, fork_lsn = Trail(index, history), history.start_of(number)
    first = next(trail.outlines(index.ascending(number)), None)
    if not (first or own):
        return None
    signs = [(member.started_seconds, member.reached_lsn - 1) for member in own]
    commits = next((each.commits for each in trail.outlines(index.descending(number)) if each.commits), None)
    if commits and commits.last_lsn >= fork_lsn:
        signs.append((commits.latest_microseconds / MICROSECONDS, commits.last_lsn))
    starts = [seconds for seconds, _ in signs]
    if first and first.promoted_microseconds:
        starts = [first.promoted_microseconds / MICROSECONDS]
    elif first and first.commits:
        starts.append(first.commits.earliest_microseconds / MICROSECONDS)
    began_seconds = min(starts, default=0) if number > 1 else 0
    signs.append((began_seconds, fork_lsn - 1))
    return TimelineUse(history, began_seconds, max(seconds for seconds, _ in signs), max(lsn for _, lsn in signs))
