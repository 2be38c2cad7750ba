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
from bbpipe.repository.known_backup import Member
from bbpipe.repository.names import is_expired
from bbpipe.repository.place import Place
from bbpipe.repository.recovery.bases import surest, timeline_bases
from bbpipe.repository.recovery.fitness import fault_of
from bbpipe.repository.recovery.model import recover
from bbpipe.repository.removal import lock_on
from bbpipe.repository.stores.base import Store
from bbpipe.repository.stores.parallel import in_parallel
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
        self.reasons = {member: _reason_to_leave_alone(catalog, member) for member in catalog.members}
        """For each backup, oldest first, the reason why it stays, or None if it is to be removed."""
        self.findings: list[Problem] = []
        self.untouched: list[Cluster] = []
        """The clusters of which a finding forbids any removal."""
        self._retention = retention
        self._dry_run = dry_run
        left_alone = [member for member, reason in self.reasons.items() if reason]
        self._series: dict[tuple[Cluster, str], list[Member]] = defaultdict(list)
        for cluster in place.clusters:
            for member in cluster.backups:
                if not self.reasons[member] and not is_expired(member.backup.items):
                    self._series[cluster, place.series_of(member.backup.store)].append(member)
        self._hold_places = self._places_with_holds()
        for cluster in place.clusters:
            self._keep_by_rules(cluster, accepted)
        for member in left_alone:
            parents = _guessed_parents(catalog, member, self._series.values())
            self._keep(parents, "an unfinished or unreadable backup may build on it")
        self._keep_held_and_locked()
        staying = [member for member, reason in self.reasons.items() if reason]
        while staying:
            needed = [parent for parent in catalog.possible_parents(staying.pop()) if not self.reasons[parent]]
            self._keep(needed, "a backup that stays builds on it")
            staying += needed

    def held_by_run(self, member: Member) -> str | None:
        """Read the holds anew, and say which keeps this backup."""
        return _held_by(self._holds(), member)

    def _keep(self, members: Iterable[Member], reason: str) -> None:
        for member in members:
            self.reasons[member] = self.reasons[member] or reason

    def _keep_by_rules(self, cluster: Cluster, accepted: Sequence[str]) -> None:
        series = [
            members for (owner, name), members in self._series.items() if owner is cluster and self._counts(owner, name)
        ]
        if not series:
            return
        try:
            recovery = recover(cluster)
            weighed = weigh(recovery.findings, Asker.EXPIRE, accepted)
            self.findings += weighed.notices
            if not weighed.refusals:
                for members in series:
                    self._keep_of_series(cluster, members, series)
                self._keep([recovery.route.backup] if recovery.route else [], "a restore would start from it")
                return
            cause = weighed.refusals[0]
        except (IdentityError, *UNREADABLE) as error:
            cause = error.problems[0]
        message = f"nothing of cluster {cluster.system_id} is removed: {cause.message}"
        self.findings.append(Problem(message, cause.hint, cause.code, cause.facts))
        self.untouched.append(cluster)
        self._keep((each for members in series for each in members), "it cannot be told which backups are needed")

    def _counts(self, cluster: Cluster, series: str) -> bool:
        """False once the rules are met by what the cluster's successors have put into that series since its end."""
        later: list[Member] = []
        for successor in cluster.successors():
            fulls = (each for each in self._series.get((successor, series), []) if not each.parent)
            since = (each for each in fulls if each.started_seconds + 1 > cluster.active_seconds)
            later += [each for each in since if not fault_of(successor, each)]
        if len({each.id or each.location for each in later}) < max(1, self._retention.fulls):
            return True
        since_seconds = self._retention.since_seconds
        return since_seconds is not None and later[0].ended_seconds >= since_seconds

    def _keep_of_series(self, cluster: Cluster, members: list[Member], all_series: list[list[Member]]) -> None:
        count, keep = self._retention.fulls, self._keep
        # A series of incrementals may build on the full backups of another.
        fulls = {full for each in all_series for full in _newest_fulls(each, count)}
        keep(fulls.intersection(members), f"it is one of the newest {count} full backup(s)")
        dependants = (each for each in members if cluster.chain_of(each)[0] in fulls)
        keep(dependants, f"it builds on one of the newest {count} full backup(s)")
        keep(members[-1:], "it is the latest")
        # After a restore to an earlier point, or with a second server on the same cluster, the backup that reaches
        # furthest need not be the latest, and no other backup has its rows.
        keep([max(reversed(members), key=lambda each: each.reached_lsn)], "it reaches furthest in the WAL")
        keep(surest(cluster, members), "each later one may lack rows, or is not seen to hold its WAL")
        keep(timeline_bases(cluster, members), "the timeline in use can be recovered from no later one")
        if (since_seconds := self._retention.since_seconds) is not None:
            before = [each for each in members if max(each.ended_seconds, each.order_seconds) < since_seconds]
            keep(set(members) - set(before), "it lies in the recovery window")
            bases = [*before[-1:], *surest(cluster, before), *timeline_bases(cluster, before, since_seconds)]
            keep(bases, "recovery to the start of the window needs it")

    def _keep_held_and_locked(self) -> None:
        if going := [member for member, reason in self.reasons.items() if not reason]:
            holds, locks = self._holds(), in_parallel(self.place.store, lock_on, [each.backup for each in going])
            for member, lock in zip(going, locks, strict=True):
                self.reasons[member] = _held_by(holds, member) or (lock and f"the store holds it under {lock}")

    def _holds(self) -> Iterable[Hold]:
        return [hold for place in self._hold_places for hold in live_holds(place, dry_run=self._dry_run)]

    def _places_with_holds(self) -> list[Store]:
        """They may lie above the folder that is being expired."""
        places = [cluster.home for cluster, _ in self._series]
        places += [Place.around(members[-1].backup.store).store for members in self._series.values()]
        return list({each.location: each for each in places}.values())


def _held_by(holds: Iterable[Hold], member: Member) -> str | None:
    return next((f"{hold.holder} needs it" for hold in holds if hold.keeps(member)), None)


def _reason_to_leave_alone(catalog: Catalog, member: Member) -> str | None:
    if member.backup.store.is_link:
        return "it lies behind a link"
    if is_expired(member.backup.items):
        return None
    if not member.is_finished:
        return "it is unfinished, and may still be written"
    if not member.backup.manifest:
        return "it has no manifest"
    if member.backup.has_run:
        return "a server has been started on it"
    if member.is_restored:
        return "it is a restored copy, not a backup"
    if flaw := catalog.flaw(member):
        return f"it is damaged, or its chain is: {flaw}"
    return None if member.system_id else "its cluster cannot be told without reading all of it"


def _newest_fulls(members: list[Member], count: int) -> list[Member]:
    """Return the newest `count` full backups with all their copies. Copies of one backup count once.

    A backup with damaged pages is kept while it is among the newest, but takes no sound one's place.
    """
    fulls = [member for member in members if not member.parent]
    sound = [member for member in fulls if member.damaged_pages is None]

    def newest(among: list[Member]) -> list[str]:
        return list(dict.fromkeys(member.id or member.location for member in reversed(among)))[:count]

    kept = {*newest(fulls), *newest(sound)}
    return [member for member in fulls if (member.id or member.location) in kept]


def _guessed_parents(catalog: Catalog, member: Member, series: Iterable[list[Member]]) -> list[Member]:
    """Guess the parents of a backup that is too unfinished or too damaged to name its own."""
    if member.start:
        return []
    with suppress(BbpipeError):
        if claim := read_claim(member.backup.store):
            return catalog.started_at(claim.parent_start) if claim.parent_start else []
    # With no claim to go by, it may build on whichever backup was the latest when it started.
    earlier = ([each for each in members if int(each.order_seconds) <= member.order_seconds] for members in series)
    return [members[-1] for members in earlier if members]
