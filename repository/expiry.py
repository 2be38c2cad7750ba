"""Chooses the backups that are no longer wanted."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from bbpipe.pipeline.errors import BbpipeError, IdentityError, Problem
from bbpipe.repository.catalog import Catalog
from bbpipe.repository.claim import read_claim
from bbpipe.repository.cluster import Cluster
from bbpipe.repository.findings import Asker, weigh
from bbpipe.repository.hold import Hold, live_holds
from bbpipe.repository.known_backup import KnownBackup
from bbpipe.repository.names import is_expired
from bbpipe.repository.place import Place
from bbpipe.repository.recovery.bases import surest, timeline_bases
from bbpipe.repository.recovery.fitness import fault_of
from bbpipe.repository.recovery.model import recover
from bbpipe.repository.removal import lock_on
from bbpipe.repository.stores.base import Store, in_parallel
from bbpipe.repository.wal.archive import UNREADABLE


@dataclass(frozen=True)
class Retention:
    """What is kept for each cluster in each series: all that either rule asks for."""

    fulls: int = 0
    since_seconds: float | None = None
    """The start of the recovery window."""


class Expiry:
    """The constructor chooses. A backup counts, or is newly chosen for removal, only if it is seen to be sound."""

    def __init__(self, place: Place, retention: Retention, accepted: Sequence[str] = (), *, dry_run: bool) -> None:
        catalog = place.catalog
        self.place = place
        self.reasons = {backup: _reason_to_leave_alone(catalog, backup) for backup in catalog.backups}
        """For each backup, oldest first, the reason why it stays, or None if it is to be removed."""
        self.findings: list[Problem] = []
        self.untouched: list[Cluster] = []
        """The clusters of which a finding forbids any removal."""
        self._retention = retention
        self._dry_run = dry_run
        left_alone = [backup for backup, reason in self.reasons.items() if reason]
        self._series: dict[tuple[Cluster, str], list[KnownBackup]] = defaultdict(list)
        for cluster in place.clusters:
            for backup in cluster.backups:
                if not self.reasons[backup] and not is_expired(backup.stored.items):
                    self._series[cluster, place.series_of(backup.stored.store)].append(backup)
        self._hold_places = self._places_with_holds()
        for cluster in place.clusters:
            self._keep_by_rules(cluster, accepted)
        for backup in left_alone:
            parents = _guessed_parents(catalog, backup, self._series.values())
            self._keep(parents, "an unfinished or unreadable backup may build on it")
        self._keep_held_and_locked()
        staying = [backup for backup, reason in self.reasons.items() if reason]
        while staying:
            needed = [parent for parent in catalog.possible_parents(staying.pop()) if not self.reasons[parent]]
            self._keep(needed, "a backup that stays builds on it")
            staying += needed

    def held_by_run(self, backup: KnownBackup) -> str | None:
        """Read the holds anew, and say which keeps this backup."""
        return _held_by(self._holds(), backup)

    def _keep(self, backups: Iterable[KnownBackup], reason: str) -> None:
        for backup in backups:
            self.reasons[backup] = self.reasons[backup] or reason

    def _keep_by_rules(self, cluster: Cluster, accepted: Sequence[str]) -> None:
        series = [
            backups for (owner, name), backups in self._series.items() if owner is cluster and self._counts(owner, name)
        ]
        if not series:
            return
        try:
            recovery = recover(cluster)
            weighed = weigh(recovery.findings, Asker.EXPIRE, accepted)
            self.findings += weighed.notices
            if not weighed.refusals:
                for backups in series:
                    self._keep_of_series(cluster, backups, series)
                self._keep([recovery.route.backup] if recovery.route else [], "a restore would start from it")
                return
            cause = weighed.refusals[0]
        except (IdentityError, *UNREADABLE) as error:
            cause = error.problems[0]
        message = f"nothing of cluster {cluster.system_id} is removed: {cause.message}"
        self.findings.append(Problem(message, cause.hint, cause.code, cause.facts))
        self.untouched.append(cluster)
        self._keep((each for backups in series for each in backups), "it cannot be told which backups are needed")

    def _counts(self, cluster: Cluster, series: str) -> bool:
        """False once the rules are met by what the cluster's successors have put into that series since its end."""
        later: list[KnownBackup] = []
        for successor in cluster.successors():
            fulls = (each for each in self._series.get((successor, series), []) if not each.parent)
            since = (each for each in fulls if each.started_seconds + 1 > cluster.active_seconds)
            later += [each for each in since if not fault_of(successor, each)]
        if len({each.id or each.location for each in later}) < max(1, self._retention.fulls):
            return True
        since_seconds = self._retention.since_seconds
        return since_seconds is not None and later[0].ended_seconds >= since_seconds

    def _keep_of_series(
        self, cluster: Cluster, backups: list[KnownBackup], all_series: list[list[KnownBackup]]
    ) -> None:
        count, keep = self._retention.fulls, self._keep
        # A series of incrementals may build on the full backups of another.
        fulls = {full for each in all_series for full in _newest_fulls(each, count)}
        keep(fulls.intersection(backups), f"it is one of the newest {count} full backup(s)")
        dependants = (each for each in backups if cluster.chain_of(each)[0] in fulls)
        keep(dependants, f"it builds on one of the newest {count} full backup(s)")
        keep(backups[-1:], "it is the latest")
        # After a restore to an earlier point, or with a second server on the same cluster, the backup that reaches
        # furthest need not be the latest, and no other backup has its rows.
        keep([max(reversed(backups), key=lambda each: each.reached_lsn)], "it reaches furthest in the WAL")
        keep(surest(cluster, backups), "each later one may lack rows, or is not seen to hold its WAL")
        keep(timeline_bases(cluster, backups), "the timeline in use can be recovered from no later one")
        if (since_seconds := self._retention.since_seconds) is not None:
            before = [each for each in backups if max(each.ended_seconds, each.order_seconds) < since_seconds]
            keep(set(backups) - set(before), "it lies in the recovery window")
            bases = [*before[-1:], *surest(cluster, before), *timeline_bases(cluster, before, since_seconds)]
            keep(bases, "recovery to the start of the window needs it")

    def _keep_held_and_locked(self) -> None:
        if going := [backup for backup, reason in self.reasons.items() if not reason]:
            holds, locks = self._holds(), in_parallel(self.place.store, lock_on, [each.stored for each in going])
            for backup, lock in zip(going, locks, strict=True):
                self.reasons[backup] = _held_by(holds, backup) or (lock and f"the store holds it under {lock}")

    def _holds(self) -> Iterable[Hold]:
        return [hold for place in self._hold_places for hold in live_holds(place, dry_run=self._dry_run)]

    def _places_with_holds(self) -> list[Store]:
        """They may lie above the folder that is being expired."""
        places = [cluster.home for cluster, _ in self._series]
        places += [Place.around(backups[-1].stored.store).store for backups in self._series.values()]
        return list({each.location: each for each in places}.values())


def _held_by(holds: Iterable[Hold], backup: KnownBackup) -> str | None:
    return next((f"{hold.holder} needs it" for hold in holds if hold.keeps(backup)), None)


def _reason_to_leave_alone(catalog: Catalog, backup: KnownBackup) -> str | None:
    if backup.stored.store.is_link:
        return "it lies behind a link"
    if is_expired(backup.stored.items):
        return None
    if not backup.is_finished:
        return "it is unfinished, and may still be written"
    if not backup.stored.manifest:
        return "it has no manifest"
    if backup.stored.has_run:
        return "a server has been started on it"
    if backup.is_restored:
        return "it is a restored copy, not a backup"
    if flaw := catalog.flaw(backup):
        return f"it is damaged, or its chain is: {flaw}"
    return None if backup.system_id else "its cluster cannot be told without reading all of it"


def _newest_fulls(backups: list[KnownBackup], count: int) -> list[KnownBackup]:
    """Return the newest `count` full backups with all their copies. Copies of one backup count once.

    A backup with damaged pages is kept while it is among the newest, but takes no sound one's place.
    """
    fulls = [backup for backup in backups if not backup.parent]
    sound = [backup for backup in fulls if backup.damaged_pages is None]

    def newest(among: list[KnownBackup]) -> list[str]:
        return list(dict.fromkeys(backup.id or backup.location for backup in reversed(among)))[:count]

    kept = {*newest(fulls), *newest(sound)}
    return [backup for backup in fulls if (backup.id or backup.location) in kept]


def _guessed_parents(catalog: Catalog, backup: KnownBackup, series: Iterable[list[KnownBackup]]) -> list[KnownBackup]:
    """Guess the parents of a backup that is too unfinished or too damaged to name its own."""
    if backup.start:
        return []
    with suppress(BbpipeError):
        if claim := read_claim(backup.stored.store):
            return catalog.started_at(claim.parent_start) if claim.parent_start else []
    # With no claim to go by, it may build on whichever backup was the latest when it started.
    earlier = ([each for each in backups if int(each.order_seconds) <= backup.order_seconds] for backups in series)
    return [backups[-1] for backups in earlier if backups]
