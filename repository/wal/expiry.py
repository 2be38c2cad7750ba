"""Removes the WAL that no backup can use, and that no run holds."""

from collections.abc import Sequence
from contextlib import suppress

from bbpipe.pgformats.lsn import WalPoint
from bbpipe.pipeline.quantities import DAY_SECONDS
from bbpipe.repository.known_backup import KnownBackup
from bbpipe.repository.stores.base import LockedError, in_parallel
from bbpipe.repository.wal.index import Index
from bbpipe.repository.wal.names import BACKUP_HISTORY, HISTORY, MARKS_FOLDER, SEGMENT_FOLDER, SPARE, STORED_SEGMENT


def remove_unused_wal(
    index: Index, kept: Sequence[KnownBackup], held: Sequence[WalPoint], *, is_succeeded: bool, dry_run: bool
) -> tuple[int, int]:
    """Return the number of segments, and their stored bytes.

    `kept` are all the backups in the archive's place that stay, and that may be of its cluster. Without one, the WAL
    waits for the cluster's first backup, unless another cluster has taken over.
    """
    if is_succeeded and not (kept or held):
        return _Removal(index).remove(dry_run=dry_run)
    if not (any(each.is_finished and each.system_id and each.start for each in kept) and index.segment_bytes):
        return 0, 0
    counts = [_UnusedWal(era, kept, held).remove(dry_run=dry_run) for era in index.eras]
    return sum(segments for segments, _ in counts), sum(stored_bytes for _, stored_bytes in counts)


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
    def __init__(self, index: Index, kept: Sequence[KnownBackup], held: Sequence[WalPoint]) -> None:
        super().__init__(index)
        self._starts = [backup.start for backup in kept if backup.start]
        self._held = held
        # A backup that does not show its start began shortly before its first file, or at a standby's restartpoint.
        unknown = [backup.stored.written_seconds - DAY_SECONDS for backup in kept if not backup.start]
        self._spared_seconds = min(unknown, default=float("inf"))
        self._oldest_seconds = min((backup.stored.written_seconds for backup in kept), default=0)

    def _may_be_unused(self, folder: str) -> bool:
        return bool(SEGMENT_FOLDER.fullmatch(folder)) and not self._is_usable(self._index.start_of(f"{folder}00000000"))

    def _is_unused(self, name: str, stored_seconds: float) -> bool:
        if not (super()._is_unused(name, stored_seconds) and self._index.shows(name)):
            return False
        start = self._index.start_of(_segment_of(name))
        if self._is_usable(start) or stored_seconds >= self._spared_seconds:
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

    def _leads_to_backup(self, segment: WalPoint) -> bool:
        return any(
            self._index.history(start.timeline).holds(segment) and segment.lsn < start.lsn for start in self._starts
        )
