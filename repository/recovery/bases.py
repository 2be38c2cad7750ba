"""Which backups must stay, so that what can be recovered now still can be afterwards."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress

from bbpipe.repository.cluster import Cluster
from bbpipe.repository.known_backup import KnownBackup
from bbpipe.repository.recovery.fitness import fault_of, has_wal, is_foreign, lies_on, trail_from
from bbpipe.repository.recovery.timelines import in_use_at, timelines_of
from bbpipe.repository.wal.archive import UNREADABLE
from bbpipe.repository.wal.index import Index


def surest(cluster: Cluster, among: Sequence[KnownBackup]) -> list[KnownBackup]:
    """The latest of those that are surest to restore, unless there is none."""
    for backup in reversed(among):
        if not fault_of(cluster, backup):
            return [backup]
    return [max(reversed(among), key=lambda each: (has_wal(cluster, each), not each.is_suspect))] if among else []


def timeline_bases(
    cluster: Cluster, among: Sequence[KnownBackup], since_seconds: float = math.inf
) -> Iterator[KnownBackup]:
    """For each timeline in use at `since_seconds` or later, the backups from which it can be recovered.

    They come newest first, and end with the first that is sure to serve.
    """
    if not (index := cluster.index):
        return
    for history in map(index.history, _in_use(index, cluster.backups, since_seconds)):
        # Without its history, a timeline may go on from any backup.
        is_unknown = history.timeline in index.unreadable_histories
        for backup in reversed(among):
            if backup.end and (is_unknown or lies_on(backup, history)) and not _is_foreign(index, backup):
                yield backup
                if lies_on(backup, history) and not fault_of(cluster, backup):
                    break


def _is_foreign(index: Index, backup: KnownBackup) -> bool:
    with suppress(*UNREADABLE):
        return is_foreign(trail_from(index, backup), backup)
    return False


def _in_use(index: Index, backups: Sequence[KnownBackup], since_seconds: float) -> set[int]:
    timelines = timelines_of(index, backups)
    lasts = filter(None, (next(index.descending(timeline), None) for timeline in index.timelines))
    stored_since = {last.timeline for last in lasts if last.item.modified_seconds >= since_seconds}
    return stored_since | {in_use_at(timelines, seconds).number for seconds in (since_seconds, math.inf)}
