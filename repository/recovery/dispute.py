"""Tells when the timeline that was last written to cannot be trusted to be the real one.

A test restore beside its primary, and a failed primary that has come back beside its successor, leave the same traces:
two timelines with commits of their own. Only time tells them apart, since the wrong one soon falls silent.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from functools import partial
from itertools import takewhile
from typing import NamedTuple

from bbpipe.pgformats.wal import History
from bbpipe.pgformats.wal.events import MICROSECONDS
from bbpipe.pipeline.quantities import DAY_SECONDS
from bbpipe.repository.catalog import format_time
from bbpipe.repository.known_backup import KnownBackup
from bbpipe.repository.recovery.fitness import lies_on
from bbpipe.repository.recovery.timelines import TimelineUse, rivals_of
from bbpipe.repository.wal.index import Index

_UNARCHIVED_SECONDS = 7 * DAY_SECONDS
"""A timeline of which there are only backups wins once it has one from so long after an archived one's last use."""


class Dispute(NamedTuple):
    chosen: TimelineUse
    rival: TimelineUse
    since_seconds: float
    """When the newer of the two branched off."""

    def __str__(self) -> str:
        older, newer = sorted((self.chosen, self.rival), key=lambda each: each.number)
        if older.is_archived and not newer.is_archived:
            return (
                f"the archive has timeline {older.number}, but the backups from {format_time(newer.began_seconds)} on "
                f"include some of timeline {newer.number}, whose server does not archive here"
            )
        if newer.is_unused:
            return (
                f"timeline {newer.number}, begun at {format_time(newer.began_seconds)}, has no commit yet, "
                f"and lacks the last commits of timeline {older.number}"
            )
        until_seconds = min(older.lived_seconds, newer.lived_seconds)
        return (
            f"timelines {older.number} and {newer.number} were written side by side, "
            f"from {format_time(self.since_seconds)} to {format_time(max(until_seconds, self.since_seconds))}"
        )


def first_dispute(
    chosen: TimelineUse, timelines: Sequence[TimelineUse], index: Index, backups: Sequence[KnownBackup]
) -> Dispute | None:
    """The earliest one that is still open.

    A newer timeline wins by a later backup or, unless the other was backed up meanwhile, once it has been in use alone
    for longer than the dispute lasted. An older one needs both, since a failed primary that comes back looks just so.
    """
    disputes = []
    for rival in rivals_of(chosen, timelines):
        # A backup's start is stored in whole seconds, so only their order tells which of two came later.
        since_rival = takewhile(partial(_is_not_only_on, rival.history, chosen.history), reversed(backups))
        own = (each for each in since_rival if lies_on(each, chosen.history) and not lies_on(each, rival.history))
        has_later_backup = any(each.started_seconds >= int(rival.lived_seconds) for each in own)
        if rival.number < chosen.number and rival.is_archived and not chosen.is_archived:
            # That is what a separate copy leaves, if it runs its source's backup job.
            since_seconds = chosen.began_seconds
            is_open = chosen.lived_seconds - rival.lived_seconds < _UNARCHIVED_SECONDS
        elif rival.number < chosen.number:
            # A primary may outlive its failover for a moment. One that does for long may be the real one.
            branch = [each for each in timelines if each.number > rival.number and each.number in chosen.history.ends]
            since_seconds = min((each.began_seconds for each in branch), default=math.inf)
            outlived_seconds = rival.lived_seconds - since_seconds
            # A backup's end is stored as the next whole second.
            ends = (each.ended_seconds - 1 for each in backups if each.end and each.end.timeline == rival.number)
            is_backed_up = max(ends, default=0) > since_seconds
            is_contested = is_backed_up or outlived_seconds > max(0, chosen.lived_seconds - rival.lived_seconds)
            # If nothing has been committed since the rival was left, a test restore may have done that.
            is_untried = rival.number in chosen.history.ends and all(each.is_unused for each in branch)
            is_open = (is_contested and not has_later_backup) or is_untried
        else:
            since_seconds, is_open = rival.began_seconds, not has_later_backup
            if has_later_backup and not rival.is_unused:
                # The silence before a failed primary's return must not count as use.
                alone_seconds = chosen.lived_seconds - _next_use(chosen, rival.lived_seconds, index, backups)
                is_open = rival.lived_seconds - since_seconds >= alone_seconds
        if is_open:
            disputes.append(Dispute(chosen, rival, since_seconds))
    return min(disputes, key=lambda each: each.since_seconds, default=None)


def _is_not_only_on(history: History, other: History, backup: KnownBackup) -> bool:
    return lies_on(backup, other) or not lies_on(backup, history)


def _next_use(timeline: TimelineUse, seconds: float, index: Index, backups: Sequence[KnownBackup]) -> float:
    """The first backup or commit on a timeline after that time. Of each segment, only the last commit is looked at."""
    segments = list(index.ascending(timeline.number))

    def commit_from(first: int) -> float:
        for position in range(first, len(segments)):
            if (outline := index.readable_outline(segments[position])) and outline.commits:
                return outline.commits.latest_microseconds / MICROSECONDS
        return math.inf

    starts = [each.started_seconds for each in backups if each.end and each.end.timeline == timeline.number]
    commit_seconds = commit_from(bisect_right(range(len(segments)), seconds, key=commit_from))
    return min([commit_seconds, *(each for each in starts if each > seconds)])
