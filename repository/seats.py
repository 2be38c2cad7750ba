"""Applies the calendar rules to the backups of one series."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress

from bbpipe.pgformats.wal import History
from bbpipe.repository.cluster import Cluster
from bbpipe.repository.known_backup import KnownBackup
from bbpipe.repository.periods import Dated, Period, Seat, SeatKind, seats
from bbpipe.repository.recovery.expired import is_only_parent
from bbpipe.repository.recovery.fitness import fault_of, is_foreign, lacks_wal, lies_on, trail_from
from bbpipe.repository.recovery.timelines import in_use_at, timelines_of
from bbpipe.repository.retention import Keep, WalNeed
from bbpipe.repository.wal.archive import UNREADABLE


def calendar_keeps(
    series: Mapping[KnownBackup, Cluster], calendar: Mapping[Period, int], now_seconds: float
) -> Iterator[tuple[list[KnownBackup], Keep]]:
    """`series` has the backups of a cluster and of those that it has succeeded, oldest first."""
    histories = {cluster: _history_in_use(cluster) for cluster in set(series.values())}
    twins: dict[object, list[KnownBackup]] = defaultdict(list)
    for backup, cluster in series.items():
        if not is_only_parent(cluster, backup):
            twins[backup.moment].append(backup)
    copies, dated = [], []
    for backups in twins.values():
        # Of an incremental backup and the merge of its chain, the merge is taken, so that the chain can go.
        sound = [each for each in backups if _is_sound(series[each], each)]
        best = max(reversed(sound or backups), key=lambda each: not each.parent)
        history = histories[series[best]]
        copies.append([each for each in backups if each.id == best.id])
        dated.append(Dated(best.started_seconds, bool(sound), history is not None and not lies_on(best, history)))
    for period, count in calendar.items():
        for seat in seats(dated, period, count, now_seconds):
            name = "oldest" if seat.kind is SeatKind.OLDEST else seat.period
            yield (
                copies[seat.position],
                Keep(period.value, _reason(period, seat), WalNeed.OWN, seat.until_seconds, name),
            )


def _reason(period: Period, seat: Seat) -> str:
    match seat.kind:
        case SeatKind.LAST:
            return f"it is the {period} backup of {seat.period}"
        case SeatKind.OLDEST:
            return f"it is the oldest, and there are not enough {period} backups yet"
        case SeatKind.STAND_IN:
            return f"it is the last of {seat.period}, which has no backup that is seen to be sound"


def _is_sound(cluster: Cluster, backup: KnownBackup) -> bool:
    if fault_of(cluster, backup):
        return False
    return not (lacks_wal(backup) and cluster.index and is_foreign(trail_from(cluster.index, backup), backup))


def _history_in_use(cluster: Cluster) -> History | None:
    """Only an archive tells how the timelines are related."""
    with suppress(*UNREADABLE):
        if index := cluster.index:
            return index.known_history(in_use_at(timelines_of(index, cluster.backups, only_recent=True)).number)
    return None
