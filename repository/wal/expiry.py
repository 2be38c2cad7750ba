"""Removes the WAL that no backup can use, and that no run holds."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress

from bbpipe.pgformats.lsn import WalPoint
from bbpipe.pipeline.quantities import DAY_SECONDS
from bbpipe.repository.known_backup import KnownBackup
from bbpipe.repository.retention import WalNeed
from bbpipe.repository.stores.base import LockedError, in_parallel
from bbpipe.repository.wal.alone import mark_name
from bbpipe.repository.wal.index import Index
from bbpipe.repository.wal.names import BACKUP_HISTORY, HISTORY, MARKS_FOLDER, SEGMENT_FOLDER, SPARE, STORED_SEGMENT


class WalExpiry:
    """`needs` has all the backups in the archive's place that stay, and that may be of its cluster.

    Without one, the WAL waits for the cluster's first backup, unless another cluster has taken over.
    """

    def __init__(
        self, index: Index, needs: Mapping[KnownBackup, WalNeed], held: Sequence[WalPoint], *, is_succeeded: bool
    ) -> None:
        self.index = index
        self.held = held
        self.is_succeeded = is_succeeded
        self._needs = {backup: self._settled(backup, need) for backup, need in needs.items()}

    def needing(self, need: WalNeed) -> list[KnownBackup]:
        return [backup for backup, own in self._needs.items() if own is need]

    def need_own(self, backup: KnownBackup) -> None:
        self._needs[backup] = max(self._needs[backup], WalNeed.OWN)

    def mark(self) -> None:
        """Say in the archive what is about to be given up. Backups that began alike have their marks in common."""
        starts = [*(each.start for each in self.needing(WalNeed.ALL) if each.start), *self.held]

        def is_given_up(backup: KnownBackup) -> bool:
            assert backup.start
            history = self.index.history(backup.start.timeline)
            return not any(history.holds(start) and start.lsn <= backup.start.lsn for start in starts)

        whole, parents = self.needing(WalNeed.OWN), list(filter(is_given_up, self.needing(WalNeed.NONE)))
        whole_names = set(map(mark_name, whole))
        only_parents = [each for each in parents if not (each.has_wal or mark_name(each) in whole_names)]
        self.index.alone.add([*filter(is_given_up, whole), *parents], only_parents)

    def remove(self, *, dry_run: bool) -> tuple[int, int]:
        """Return the number of segments, and their stored bytes."""
        index, kept = self.index, list(self._needs)
        if self.is_succeeded and not (kept or self.held):
            if not dry_run:
                index.alone.remove_all()
            return _Removal(index).remove(dry_run=dry_run)
        if not (any(each.is_finished and each.system_id and each.start for each in kept) and index.segment_bytes):
            return 0, 0
        counts = [_UnusedWal(era, self).remove(dry_run=dry_run) for era in index.eras]
        if not dry_run and all(each.id for each in kept if each.is_finished):
            index.alone.remove_others(kept)
        return sum(segments for segments, _ in counts), sum(stored_bytes for _, stored_bytes in counts)

    def _settled(self, backup: KnownBackup, need: WalNeed) -> WalNeed:
        if not (backup.start and backup.end):
            return WalNeed.ALL
        if need is WalNeed.AS_SO_FAR:
            return WalNeed.OWN if self.index.alone.is_alone(backup) else WalNeed.ALL
        return need


def _segment_of(name: str) -> str:
    """The segment that a stored segment or a backup's history file is named after."""
    return name[:24]


class _Removal:
    """Removes a whole archive. A subclass spares some of it."""

    def __init__(self, index: Index) -> None:
        self._index = index

    def remove(self, *, dry_run: bool) -> tuple[int, int]:
        """Return the number of segments, and their stored bytes."""
        index = self._index
        folders = list(filter(self._may_be_unused, index.folder_names))
        marked = set(index.archive.marked_segments())
        unused_marks: set[str] = set()
        segments = stored_bytes = 0
        for folder in folders:
            items = index.archive.items_in(folder)
            names = [name for name, item in items.items() if self._is_unused(name, item.modified_seconds)]
            names = self._unlocked(folder, names)
            if not dry_run:
                names = self._remove(folder, names)
            segments += len({_segment_of(name) for name in names if STORED_SEGMENT.fullmatch(name)})
            stored_bytes += sum(items[name].size for name in names)
            # A segment keeps its mark for as long as any of its objects stays.
            staying = {_segment_of(name) for name in items.keys() - names}
            unused_marks |= marked & ({_segment_of(name) for name in names} - staying)
        if not dry_run:
            self._remove(MARKS_FOLDER, sorted(unused_marks))
            index.archive.store.remove_if_empty()
        return segments, stored_bytes

    def _unlocked(self, folder: str, names: list[str]) -> list[str]:
        """Ask about each object, since a legal hold or an earlier, longer retention may lie on any."""
        store = self._index.archive.store.child(folder)
        locks = in_parallel(store, store.lock_on, names)
        return [name for name, lock in zip(names, locks, strict=True) if not lock]

    def _remove(self, folder: str, names: list[str]) -> list[str]:
        """Return the names that the store has let go."""
        store = self._index.archive.store.child(folder)

        def remove(name: str) -> str | None:
            with suppress(LockedError):
                store.remove([name])
                return name
            return None

        removed = list(filter(None, in_parallel(store, remove, names)))
        if removed:
            store.remove_if_empty()
        return removed

    def _may_be_unused(self, folder: str) -> bool:
        return bool(SEGMENT_FOLDER.fullmatch(folder) or HISTORY.fullmatch(folder))

    def _is_unused(self, name: str, stored_seconds: float) -> bool:
        return any(kind.fullmatch(name) for kind in (STORED_SEGMENT, BACKUP_HISTORY, HISTORY, SPARE))


class _UnusedWal(_Removal):
    def __init__(self, index: Index, expiry: WalExpiry) -> None:
        super().__init__(index)
        kept = expiry.needing(WalNeed.ALL)
        self._starts = [backup.start for backup in kept if backup.start]
        self._held = expiry.held
        self._alone = expiry.needing(WalNeed.OWN)
        # A backup that does not show its start began shortly before its first file, or at a standby's restartpoint.
        unknown = [backup.stored.written_seconds - DAY_SECONDS for backup in kept if not backup.start]
        self._spared_seconds = min(unknown, default=math.inf)
        # No timeline of a cluster that has been succeeded is in use.
        written = (backup.stored.written_seconds for backup in kept)
        self._oldest_seconds = min(written, default=math.inf if expiry.is_succeeded else 0)

    def _may_be_unused(self, folder: str) -> bool:
        return bool(SEGMENT_FOLDER.fullmatch(folder)) and not self._is_usable(self._index.start_of(f"{folder}00000000"))

    def _is_unused(self, name: str, stored_seconds: float) -> bool:
        if not (super()._is_unused(name, stored_seconds) and self._index.shows(name)):
            return False
        start = self._index.start_of(_segment_of(name))
        if self._is_usable(start) or stored_seconds >= self._spared_seconds:
            return False
        if any(self._is_own(start, backup) for backup in self._alone):
            return False
        # A timeline that leads neither to a backup nor from one may be the one in use, whose first backup is to come.
        return self._leads_to_backup(start) or stored_seconds < self._oldest_seconds

    def _is_usable(self, segment: WalPoint) -> bool:
        history = self._index.known_history(segment.timeline)
        for start in (*self._starts, *self._held):
            # Without its history file, a timeline may descend from any earlier one.
            descends = history.holds(start) if history else start.timeline <= segment.timeline
            if descends and start.lsn < segment.lsn + self._index.segment_bytes:
                return True
        return False

    def _is_own(self, segment: WalPoint, backup: KnownBackup) -> bool:
        """Even a backup that holds its WAL keeps its last segment, which joins it to a restored server's WAL."""
        assert backup.start and backup.end
        first_lsn = backup.end.lsn - 1 if backup.has_wal else backup.start.lsn
        if not first_lsn - self._index.segment_bytes < segment.lsn <= backup.end.lsn:
            return False
        # Where a timeline begins inside a segment, the archive may have only the new timeline's file.
        ours, its = self._index.known_history(backup.end.timeline), self._index.known_history(segment.timeline)
        return not (ours and its) or segment.timeline in ours.ends or its.holds(backup.end)

    def _leads_to_backup(self, segment: WalPoint) -> bool:
        return any(
            self._index.history(start.timeline).holds(segment) and segment.lsn < start.lsn for start in self._starts
        )
