"""What a WAL archive means for expiry: which backups a recovery window needs, and which WAL no backup can use."""

from collections.abc import Iterator, Sequence

from bbpipe.pgformats.lsn import WalPoint
from bbpipe.pgformats.wal import History
from bbpipe.repository.member import Member
from bbpipe.repository.survey import in_parallel
from bbpipe.repository.wal.index import Index
from bbpipe.repository.wal.names import BACKUP_HISTORY, POINTS_FOLDER, SEGMENT_FOLDER, STORED_SEGMENT
from bbpipe.repository.wal.trail import Trail

DAY_SECONDS = 86_400


def has_wal_of(index: Index, member: Member) -> bool:
    if not (member.start and member.end and index.segment_bytes):
        return False
    trail = Trail(index, index.history(member.end.timeline))
    return trail.reach_back(member.start.lsn, member.end.lsn) <= member.start.lsn


def histories_used_since(index: Index, seconds: float) -> Iterator[History]:
    """Those of the timelines of which WAL has been stored since then."""
    for timeline in index.timelines:
        if (last := next(index.descending(timeline), None)) and last.item.modified_seconds >= seconds:
            yield index.history(timeline)


class UnusedWal:
    """`kept` are all the backups in the archive's place that stay, and that may be of its cluster."""

    def __init__(self, index: Index, kept: Sequence[Member]) -> None:
        self._index = index
        self._has_backup = any(member.is_finished and member.system_id and member.start for member in kept)
        self._starts = [member.start for member in kept if member.start]
        # A backup that does not show its start began shortly before its first file, or at a standby's restartpoint.
        unknown = [member.backup.written_seconds - DAY_SECONDS for member in kept if not member.start]
        self._spared_seconds = min(unknown, default=float("inf"))
        self._oldest_seconds = min((member.backup.written_seconds for member in kept), default=0)

    def remove(self, *, dry_run: bool) -> tuple[int, int]:
        """Return the number of segments, and their stored bytes."""
        index = self._index
        if not (self._has_backup and index.segment_bytes):
            return 0, 0
        folders = [name for name in index.folder_names if SEGMENT_FOLDER.fullmatch(name) and self._may_be_unused(name)]
        gone: set[str] = set()
        points, count, size = index.archive.segments_with_points(), 0, 0
        for folder in folders:
            items = index.archive.items_in(folder)
            names = [name for name, item in items.items() if self._is_unused(name, item.modified_seconds)]
            count += len({name[:24] for name in names if STORED_SEGMENT.fullmatch(name)})
            size += sum(items[name].size for name in names)
            gone |= set(points) & ({name[:24] for name in names} - {name[:24] for name in items.keys() - names})
            if not dry_run:
                self._remove(folder, names)
        if not dry_run:
            self._remove(POINTS_FOLDER, sorted(gone))
        return count, size

    def _remove(self, folder: str, names: list[str]) -> None:
        store = self._index.archive.store.child(folder)
        in_parallel(store, lambda name: store.remove([name.encode()]), names)
        if names:
            store.remove_if_empty()

    def _may_be_unused(self, folder: str) -> bool:
        return not self._is_usable(self._index.start_of(f"{folder}00000000"))

    def _is_unused(self, name: str, stored_seconds: float) -> bool:
        if not (STORED_SEGMENT.fullmatch(name) or BACKUP_HISTORY.fullmatch(name)):
            return False
        start = self._index.start_of(name[:24])
        if self._is_usable(start) or stored_seconds >= self._spared_seconds:
            return False
        # A timeline that leads neither to a backup nor from one may be the one in use, whose first backup is to come.
        return self._leads_to_backup(start) or stored_seconds < self._oldest_seconds

    def _is_usable(self, segment: WalPoint) -> bool:
        history = self._index.histories.get(segment.timeline)
        for start in self._starts:
            # Without its history file, a timeline may descend from any earlier one.
            descends = history.holds(start) if history else start.timeline <= segment.timeline
            if descends and start.lsn < segment.lsn + self._index.segment_bytes:
                return True
        return False

    def _leads_to_backup(self, segment: WalPoint) -> bool:
        return any(
            self._index.history(start.timeline).holds(segment) and segment.lsn < start.lsn for start in self._starts
        )
