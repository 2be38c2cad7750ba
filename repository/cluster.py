"""What a place holds of one cluster, and the evidence that one cluster has taken over from another."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice

from bbpipe.pgformats.wal.events import MICROSECONDS
from bbpipe.pipeline.files import lies_below, lies_in
from bbpipe.repository.catalog import Catalog
from bbpipe.repository.known_backup import KnownBackup
from bbpipe.repository.stores.base import Store
from bbpipe.repository.wal.archive import UNREADABLE, StoredSegment, WalArchive
from bbpipe.repository.wal.index import Index

_SEGMENTS_SEARCHED_FOR_RESET = 8


@dataclass(eq=False, kw_only=True)
class Cluster:
    system_id: int | None
    """None if no backup shows it."""
    home: Store
    """The place with its archive, or else the one with its backups."""
    catalog: Catalog
    backups: list[KnownBackup]
    """The finished ones, oldest first. Those that do not show their cluster are among them."""
    archive: WalArchive | None
    named_chain: Sequence[KnownBackup] = ()
    """The chain that the user has named, if any. Its last backup is then the only one in `backups`."""
    successor: "Cluster | None" = None
    rivals: list["Cluster"] = field(default_factory=list)
    """The other clusters in the place that may be in use."""
    first_backup_seconds: float | None = None
    """When its first backup in this place started, though that may have expired since."""

    @cached_property
    def index(self) -> Index | None:
        """None unless the archive has a segment."""
        index = Index(self.archive) if self.archive else None
        return index if index and index.newest() else None

    @property
    def is_in_use(self) -> bool:
        """False once it has been succeeded, and for mere WAL from before the time of the place's other clusters."""
        if self.successor or not self.system_id:
            return False
        return bool(self.backups) or not self.rivals or any(self in each.rivals for each in self.rivals)

    def successors(self) -> Iterator["Cluster"]:
        seen = [self]
        while (successor := seen[-1].successor) and successor not in seen:
            seen.append(successor)
            yield successor

    def has_backup_in(self, folder: Store) -> bool:
        return any(lies_below(each.location, folder.location) for each in self.backups)

    def concerns(self, folder: Store) -> bool:
        return lies_in(self.home.location, folder.location) or self.has_backup_in(folder)

    def chain_of(self, backup: KnownBackup) -> Sequence[KnownBackup]:
        return self.named_chain or self.catalog.chain(backup)

    @property
    def major(self) -> int | None:
        return next(filter(None, (each.major for each in reversed(self.backups))), None)

    @cached_property
    def active_seconds(self) -> float:
        """The last sign of its use: a backup's start, or an archived commit."""
        return max([self._last_commit_seconds(), *(each.started_seconds for each in self.backups)])

    def carries_on(self, earlier: "Cluster") -> bool:
        """Whether this cluster is seen to be the earlier one after pg_upgrade, which goes on from the same LSN."""
        majors, first = (earlier.major, self.major), next((each.start for each in self.backups if each.start), None)
        if not (majors[0] and majors[1] and first and self.first_backup_seconds):
            return False
        if earlier.active_seconds >= self.first_backup_seconds + 1 or first.lsn < earlier.reached_lsn:
            return False
        # Two unrelated clusters have the same version more often than not, so that takes more evidence.
        return majors[1] > majors[0] or (majors[1] == majors[0] and self._begins_wal_after(earlier.reached_lsn))

    @cached_property
    def reached_lsn(self) -> int:
        lsns = [each.reached_lsn for each in self.backups[-1:]]
        with suppress(*UNREADABLE):
            if self.index and (newest := self.index.newest()):
                lsns.append(self.index.start_of(newest.segment).lsn)
        return max(lsns, default=0)

    def _begins_wal_after(self, lsn: int) -> bool:
        """Whether its archived WAL begins anew there. A cluster that got there by itself has the segment before."""
        with suppress(*UNREADABLE):
            if (index := self.index) and lsn >= 2 * index.segment_bytes:
                for stored in islice(index.ascending(1, index.name_at(1, lsn)), _SEGMENTS_SEARCHED_FOR_RESET):
                    if (outline := index.outline(stored)) and outline.previous_lsn == 0:
                        return True
                    if not index.find(index.name_at(1, index.start_of(stored.segment).lsn - 1)):
                        return True
        return False

    def _last_commit_seconds(self) -> float:
        """The highest timeline may be a stray one, so the one that was last archived to counts too."""
        if not ((index := self.index) and (newest := index.newest())):
            return 0
        backed_up = min((each.end.timeline for each in self.backups if each.end), default=0)
        lasts = (next(index.descending(timeline), None) for timeline in index.timelines if timeline >= backed_up)
        last_stored = max([newest, *filter(None, lasts)], key=lambda each: each.item.modified_seconds)
        # Expiry may have left only the backups' own WAL. That need have no commit, and its files' times say nothing.
        own_lsn = max((each.reached_lsn for each in self.backups[-1:] if index.alone.is_alone(each)), default=-1)
        later = (each for each in (newest, last_stored) if own_lsn < 0 or index.start_of(each.segment).lsn > own_lsn)
        return max((_last_commit_up_to(index, each) for each in later), default=0)


def _last_commit_up_to(index: Index, last: StoredSegment) -> float:
    """Copying a place renews the times of its files, so those count only where no commit is found."""
    commits = index.recent_commits(index.descending(last.timeline))
    return commits.latest_microseconds / MICROSECONDS if commits else last.item.modified_seconds
