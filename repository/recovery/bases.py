"""Which backups must stay, so that what can be recovered now still can be afterwards."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress

from bbpipe.repository.cluster import Cluster
from bbpipe.repository.known_backup import Member
from bbpipe.repository.recovery.fitness import fault_of, has_wal, is_foreign, lies_on, trail_from
from bbpipe.repository.recovery.timelines import in_use_at, timelines_of
from bbpipe.repository.wal.archive import UNREADABLE
from bbpipe.repository.wal.index import Index


def surest(cluster: Cluster, among: Sequence[Member]) -> list[Member]:
    """The latest of those that are surest to restore, unless there is none."""
    for member in reversed(among):
        if not fault_of(cluster, member):
            return [member]
    return [max(reversed(among), key=lambda each: (has_wal(cluster, each), not each.doubt))] if among else []


def timeline_bases(cluster: Cluster, among: Sequence[Member], since_seconds: float = math.inf) -> Iterator[Member]:
    """For each timeline in use at `since_seconds` or later, the backups from which it can be recovered.

    They come newest first, and end with the first that is sure to serve.
    """
    if not (index := cluster.index):
        return
    for history in map(index.history, _in_use(index, cluster.backups, since_seconds)):
        # Without its history, a timeline may go on from any backup.
        is_unknown = history.timeline in index.unreadable_histories
        for member in reversed(among):
            if member.end and (is_unknown or lies_on(member, history)) and not _is_foreign(index, member):
                yield member
                if lies_on(member, history) and not fault_of(cluster, member):
                    break


def _is_foreign(index: Index, member: Member) -> bool:
    with suppress(*UNREADABLE):
        return is_foreign(trail_from(index, member), member)
    return False


def _in_use(index: Index, backups: Sequence[Member], since_seconds: float) -> set[int]:
    timelines = timelines_of(index, backups)
    lasts = filter(None, (next(index.descending(timeline), None) for timeline in index.timelines))
    stored_since = {last.timeline for last in lasts if last.item.modified_seconds >= since_seconds}
    return stored_since | {in_use_at(timelines, seconds).number for seconds in (since_seconds, math.inf)}
