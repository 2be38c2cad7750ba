"""A place: a folder or prefix with backups and their WAL. It knows its clusters, and which succeeded which."""

import os
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property

from msgspec.structs import replace

from bbpipe.pipeline.errors import DamageError, Problem, encodable
from bbpipe.pipeline.files import lies_below, lies_in
from bbpipe.repository.catalog import CLOCK_SLACK_SECONDS, Catalog
from bbpipe.repository.cluster import Cluster
from bbpipe.repository.encryption.keyring import NO_KEYS, Keyring
from bbpipe.repository.known_backup import KnownBackup
from bbpipe.repository.marker import MARKER_NAME, KnownCluster, Marker, read_marker, readable_marker, write_marker
from bbpipe.repository.names import STAMP, WAL_ARCHIVE_NAME
from bbpipe.repository.retention import NO_RULES, RetentionRules
from bbpipe.repository.stores.base import AbsentError, ClosedError, Store, in_parallel
from bbpipe.repository.survey import MAX_DEPTH, PLACE_DEPTH, Survey
from bbpipe.repository.wal.archive import WalArchive

RECENT_BACKUPS = 4


class Place:
    """One look at a place, or at a folder that holds several. Nothing is read until it is asked for, and then once.

    With `is_recent`, a place with one cluster and its WAL archive is read only as far back as its last few backups.
    """

    def __init__(
        self, store: Store, keyring: Keyring = NO_KEYS, *, depth: int = MAX_DEPTH, is_recent: bool = False
    ) -> None:
        self.store = store
        self.location = store.location
        self.keyring = keyring
        self.problems: list[Problem] = []
        """What is wrong with the markers that have been read."""
        self.is_presumed = False
        """Whether `around` has found nothing that makes this folder a place."""
        self.depth = depth
        self._is_recent = is_recent
        self._archives: dict[str, list[WalArchive]] = {}

    @classmethod
    def around(cls, backup: Store, keyring: Keyring = NO_KEYS, series_folder: Store | None = None) -> "Place":
        """Where a backup lies, or is to lie: the nearest folder above it with a marker or a WAL archive.

        Where there is none, it is `series_folder`, the one above {time} in the path of the job that takes the backup.
        """
        for folder in _upwards(backup.parent()):
            with suppress(AbsentError, ClosedError):
                if folder.items(MARKER_NAME) or folder.child(WAL_ARCHIVE_NAME).folders():
                    return cls(folder, keyring)
        folder = series_folder or _unmarked_place(backup)
        place = cls(folder, keyring, depth=backup.location.removeprefix(folder.location.rstrip("/")).count("/"))
        place.is_presumed = not series_folder
        return place

    def whole(self) -> "Place":
        """The place that this folder is a part of: the nearest with a WAL archive, else with a marker, else itself.

        A link ends the search, since a place sees nothing behind one as its own.
        """
        marked = None
        for folder in _upwards(self.store):
            with suppress(AbsentError, ClosedError):
                if folder.child(WAL_ARCHIVE_NAME).folders():
                    marked = folder
                    break
                marked = marked or (folder if folder.items(MARKER_NAME) else None)
            if os.path.islink(folder.location):
                break
        return Place(marked, self.keyring) if marked and marked.location != self.location else self

    @cached_property
    def survey(self) -> Survey:
        return Survey(self.store, self.depth, self.keyring, defers=self._is_recent)

    @cached_property
    def catalog(self) -> Catalog:
        survey, backups, count = self.survey, list[KnownBackup](), RECENT_BACKUPS
        while True:
            survey.look_further(count if survey.deferred and self._has_one_archived_cluster else len(survey.deferred))
            backups += in_parallel(self.store, KnownBackup.of, survey.backups[len(backups) :])
            catalog = Catalog(backups, survey.problems)
            if not survey.deferred:
                return catalog
            if (recent := _whole_chains(catalog)) is not None:
                return Catalog(recent, survey.problems)
            count = max(count, len(backups))

    @property
    def is_one_backup(self) -> bool:
        return [each.location for each in self.catalog.backups] == [self.location]

    @property
    def archives(self) -> list[WalArchive]:
        """Those in it, at any depth."""
        places = sorted(self.survey.wal_places, key=lambda each: each.location)
        return [archive for place in places for archive in self._archives_in(place)]

    def archive_of(self, system_id: int, backup: Store | None = None) -> WalArchive | None:
        """The cluster's nearest archive: from that backup's folder upwards, or else from this place upwards."""
        for folder in _upwards(backup.parent() if backup else self.store):
            for archive in self._archives_in(folder):
                if archive.system_id == system_id:
                    return archive
        return None

    def home_of(self, backup: Store) -> Store:
        """The nearest place around one of the backups that the survey has found."""
        places = [*self.survey.marked_places, *self.survey.wal_places]
        around = (each for each in places if lies_below(backup.location, each.location))
        return max(around, key=lambda each: len(each.location), default=None) or _unmarked_place(backup)

    def place_of(self, backup: Store) -> "Place":
        """As `around`, for a backup that the survey has found. That of a marked place takes no request."""
        if self.store in self.survey.marked_places and self.home_of(backup).location == self.location:
            return self
        return Place.around(backup)

    def series_of(self, backup: Store) -> str:
        """What the backups of one job share: their folder, or their path with {time} for the time in it."""
        top = self.home_of(backup).location.rstrip("/")
        *folders, name = backup.location.removeprefix(f"{top}/").split("/")
        if STAMP.search(name) or not any(map(STAMP.search, folders)):
            return "/".join([top, *folders])
        return "/".join([top, *(STAMP.sub("{time}", each) for each in folders), name])

    @cached_property
    def clusters(self) -> list[Cluster]:
        """A clone has its source's system identifier. So backups count together only by a shared place or archive."""
        found: dict[tuple[str, int | None], Cluster] = {}

        def cluster_for(system_id: int | None, home: Store, archive: WalArchive | None) -> Cluster:
            new = Cluster(system_id=system_id, home=home, catalog=self.catalog, backups=[], archive=archive)
            return found.setdefault((home.location, system_id), new)

        backups = self.catalog.finished()
        own: dict[KnownBackup, Cluster] = {}
        for backup in backups:
            if backup.system_id:
                archive = self.archive_of(backup.system_id, backup.stored.store)
                home = archive.place if archive else self.home_of(backup.stored.store)
                own[backup] = cluster_for(backup.system_id, home, archive)
        for archive in self.archives:
            cluster_for(archive.system_id, archive.place, archive)
        for backup in backups:
            around = [each for each in found.values() if lies_in(backup.location, each.home.location)]
            for cluster in [own[backup]] if backup in own else around:
                cluster.backups.append(backup)
            if backup not in own and not around:
                cluster_for(None, self.home_of(backup.stored.store), None).backups.append(backup)
        for clusters in _by_home(list(found.values())):
            self._relate(clusters)
        return list(found.values())

    def cluster_of_chain(self, chain: Sequence[KnownBackup]) -> Cluster:
        """The cluster as it is seen from backups that the user has named, oldest first."""
        last = chain[-1]
        archive = self.archive_of(last.system_id, last.stored.store) if last.system_id else None
        return Cluster(
            system_id=last.system_id,
            home=archive.place if archive else self.store,
            catalog=Catalog(chain),
            backups=[last],
            archive=archive,
            named_chain=chain,
        )

    def with_neighbours(self, backup: KnownBackup) -> Catalog:
        """The catalog with a backup that was named, perhaps through a link that the survey skips."""
        return Catalog([backup, *(each for each in self.catalog.backups if each.location != backup.location)])

    def knows(self, system_id: int) -> bool:
        return str(system_id) in self._marker_in(self.store).clusters

    def recorded_rules(self, series: str) -> RetentionRules:
        """The rules by which that series of this place was last expired."""
        recorded = {} if self.is_presumed else self._marker_in(self.store).retention
        return recorded.get(self._name_of(series), NO_RULES)

    def record_clusters(self) -> None:
        """Bring the markers up to date, so that a succession is still known when its evidence has expired."""
        for clusters in _by_home(self.clusters):
            marker = self._marker_in(home := clusters[0].home)
            known = dict(marker.clusters)
            for cluster in clusters:
                if cluster.system_id and cluster.first_backup_seconds:
                    known[str(cluster.system_id)] = _entry_for(cluster, known.get(str(cluster.system_id)))
            is_place = home.location == self.location or home in (*self.survey.marked_places, *self.survey.wal_places)
            if known != marker.clusters and (is_place or clusters[0].archive):
                write_marker(home, replace(marker, clusters=known))

    def record_rules(self, series: str, rules: RetentionRules) -> None:
        """A marker that cannot be read is left to the next backup."""
        name = self._name_of(series)
        if (marker := readable_marker(self.store)) and marker.retention.get(name) != rules:
            write_marker(self.store, replace(marker, retention=marker.retention | {name: rules}))

    def retire_rivals(self, folder: Store) -> None:
        """Take the user's word that the cluster with the latest backup has succeeded the others.

        That holds for each place in that folder, and for the one around it.
        """
        live = [each for each in self.clusters if each.backups and not each.successor]
        for clusters in _by_home([each for each in live if each.concerns(folder)]):
            *others, newest = sorted(clusters, key=lambda each: self.catalog.backups.index(each.backups[-1]))
            for cluster in clusters:
                cluster.successor = newest if cluster in others else None
                cluster.rivals = [each for each in cluster.rivals if each not in clusters]

    def _name_of(self, series: str) -> str:
        return encodable(series.removeprefix(self.location.rstrip("/")).lstrip("/")) or "."

    def _relate(self, clusters: list[Cluster]) -> None:
        """Settle, among the clusters of one place, which have been succeeded and which compete."""
        known = self._marker_in(clusters[0].home).clusters if clusters[1:] else {}
        for cluster in clusters:
            starts = [each.started_seconds for each in cluster.backups if each.system_id]
            if entry := known.get(str(cluster.system_id)):
                starts.append(entry.first_backup_seconds)
            cluster.first_backup_seconds = min(starts, default=None)
        for cluster in clusters:
            entry, others = known.get(str(cluster.system_id)), (each for each in clusters if each is not cluster)
            for other in others:
                is_recorded = _recorded_successor(cluster, clusters, known) is other
                if (entry and is_recorded and cluster.active_seconds <= entry.succeeded_seconds) or (
                    not cluster.successor and other.successor is not cluster and other.carries_on(cluster)
                ):
                    cluster.successor = other
        live = [each for each in clusters if not each.successor]
        for cluster in live:
            cluster.rivals = [each for each in live if each is not cluster and not _is_leftover(each, cluster)]

    @cached_property
    def _has_one_archived_cluster(self) -> bool:
        is_one = [each.location for each in self.survey.wal_places] == [self.location] and len(self.archives) == 1
        known = self._marker_in(self.store).clusters.values() if is_one and self.survey.marked_places else ()
        return is_one and sum(not each.successor for each in known) <= 1

    def _archives_in(self, folder: Store) -> list[WalArchive]:
        if folder.location not in self._archives:
            is_surveyed = "survey" in vars(self) and lies_in(folder.location, self.location)
            has_none = is_surveyed and folder.location not in [each.location for each in self.survey.wal_places]
            self._archives[folder.location] = []
            # The keys, or this user, may be allowed no further up.
            with suppress(*(() if is_surveyed else (ClosedError,))):
                self._archives[folder.location] = [] if has_none else WalArchive.all_in(folder, self.keyring)
        return self._archives[folder.location]

    def _marker_in(self, folder: Store) -> Marker:
        """A marker that cannot be read only costs evidence, without which no cluster counts as succeeded."""
        try:
            return read_marker(folder) or Marker()
        except (DamageError, ClosedError) as error:
            self.problems += [each for each in error.problems if each not in self.problems]
            return Marker()


def _upwards(folder: Store) -> Iterator[Store]:
    for _ in range(PLACE_DEPTH):
        yield folder
        if (parent := folder.parent()).location == folder.location:
            return
        folder = parent


def _unmarked_place(backup: Store) -> Store:
    """Where nothing marks the place, it is the folder above the time in the backup's path, or else its parent."""
    parent = backup.parent()
    is_nested = STAMP.search(os.path.basename(parent.location)) and not STAMP.search(os.path.basename(backup.location))
    return parent.parent() if is_nested else parent


def _whole_chains(catalog: Catalog) -> list[KnownBackup] | None:
    """Of the newest backups, those from a sound full one on. None if older ones must be read too."""
    backups, now_seconds = catalog.backups, time.time()
    fulls = [
        each for each in backups if each.is_finished and not (each.parent or each.is_suspect or catalog.flaw(each))
    ]
    if not fulls or any(each.order_seconds > now_seconds + CLOCK_SLACK_SECONDS for each in backups):
        return None
    recent = backups[backups.index(fulls[0]) :]
    return None if any(each.parent and catalog.parent_of(each) not in recent for each in recent) else recent


def _by_home(clusters: list[Cluster]) -> list[list[Cluster]]:
    groups: dict[str, list[Cluster]] = defaultdict(list)
    for cluster in clusters:
        groups[cluster.home.location].append(cluster)
    return list(groups.values())


def _recorded_successor(cluster: Cluster, clusters: list[Cluster], known: dict[str, KnownCluster]) -> Cluster | None:
    """A yearly backup may outlast all that there was of its cluster's successor. The next in line then counts."""
    present, system_id = {str(each.system_id): each for each in clusters}, str(cluster.system_id)
    for _ in known:
        if not ((entry := known.get(system_id)) and entry.successor):
            break
        if (system_id := entry.successor) in present:
            return present[system_id]
    return None


def _is_leftover(cluster: Cluster, beside: Cluster) -> bool:
    """Whether all that there is of a cluster is WAL from before the other's time."""
    return not cluster.backups and cluster.active_seconds < (beside.first_backup_seconds or 0)


def _entry_for(cluster: Cluster, earlier: KnownCluster | None) -> KnownCluster:
    """A cluster's last commits may expire here, and still be in a second place that takes this entry over."""
    assert cluster.first_backup_seconds
    last_seconds = max(cluster.active_seconds, earlier.succeeded_seconds if earlier else 0)
    return KnownCluster(
        first_backup_seconds=earlier.first_backup_seconds if earlier else cluster.first_backup_seconds,
        successor=str(cluster.successor.system_id) if cluster.successor else None,
        succeeded_seconds=last_seconds if cluster.successor else 0,
    )
