"""Chooses the backups that are no longer wanted."""

import time
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import pairwise

from bbpipe.pipeline.errors import BbpipeError, IdentityError, Problem
from bbpipe.pipeline.files import lies_in
from bbpipe.pipeline.quantities import DAY_SECONDS
from bbpipe.repository.catalog import Catalog
from bbpipe.repository.claim import read_claim
from bbpipe.repository.cluster import Cluster
from bbpipe.repository.findings import Asker, Code, weigh
from bbpipe.repository.hold import Hold, live_holds
from bbpipe.repository.known_backup import KnownBackup
from bbpipe.repository.names import is_expired
from bbpipe.repository.pins import Pins, pinned_reason
from bbpipe.repository.place import Place
from bbpipe.repository.recovery.bases import surest, timeline_bases
from bbpipe.repository.recovery.fitness import fault_of
from bbpipe.repository.recovery.model import recover
from bbpipe.repository.removal import lock_on
from bbpipe.repository.retention import NO_RULES, Keep, RetentionRules, WalNeed, kept_until
from bbpipe.repository.seats import calendar_keeps
from bbpipe.repository.stores.base import Store, in_parallel
from bbpipe.repository.wal.archive import UNREADABLE

_PARENT_REASON = "a backup that stays builds on it"
_EVIDENCE = Keep("evidence", "its audit shows that a backup which stays may lack rows", WalNeed.OWN)


class Expiry:
    """The constructor chooses by the rules and the pins, and changes nothing.

    A backup counts, or is newly chosen for removal, only if it is seen to be sound.
    """

    def __init__(
        self, folder: Place, rules: RetentionRules, accepted: Sequence[str] = (), only_series: str | None = None
    ) -> None:
        """The rules are for the backups in `folder`, or just for one series there. Any others in its place stay."""
        self.folder = folder.store
        self.place = place = folder.whole()
        if Code.OTHER_CLUSTER in map(str.lower, accepted):
            place.retire_rivals(self.folder)
        catalog = place.catalog
        self.meant = [
            backup
            for backup in catalog.backups
            if lies_in(backup.location, folder.location) and only_series in (None, self._series_of(backup))
        ]
        self.keeps: dict[KnownBackup, list[Keep]] = {backup: [] for backup in catalog.backups}
        """For each backup, oldest first, the reasons why it stays. One that has none is to be removed."""
        self.findings: list[Problem] = []
        self.untouched: list[Cluster] = []
        """The clusters of which a finding forbids any removal."""
        self._now_seconds = time.time()
        self.keep(set(catalog.backups) - set(self.meant), Keep("elsewhere", "the rules are not for its series"))
        for backup in self.meant:
            if keep := _reason_to_leave_alone(catalog, backup):
                self.keep([backup], keep)
        left_alone = [backup for backup, keeps in self.keeps.items() if keeps]
        self._series: dict[tuple[Cluster, str], list[KnownBackup]] = defaultdict(list)
        for cluster in place.clusters:
            for backup in cluster.backups:
                if not self.keeps[backup] and not is_expired(backup.stored.items):
                    self._series[cluster, self._series_of(backup)].append(backup)
        last_of_series = {self._series_of(backup): backup for backup in self.meant}
        self.homes = {name: place.place_of(backup.stored.store) for name, backup in last_of_series.items()}
        """The place of each series. It may lie above the folder that is being expired."""
        self.rules = {name: rules.after(home.recorded_rules(name)) for name, home in self.homes.items()}
        """The rules that hold for each series."""
        for cluster in place.clusters:
            self._keep_by_rules(cluster, accepted)
        self._keep_by_calendar()
        self._keep_pinned()
        for backup in left_alone:
            parents = guessed_parents(catalog, backup, self._series.values())
            self.keep(parents, Keep("parent", "an unfinished or unreadable backup may build on it"))
        self.keep_parents()

    @property
    def is_one_backup(self) -> bool:
        """Whether the folder is that of a backup, which then passes for the latest of its series."""
        return [each.location for each in self.meant] == [self.folder.location]

    @property
    def going(self) -> list[KnownBackup]:
        return [backup for backup, keeps in self.keeps.items() if not keeps]

    def wal_need(self, backup: KnownBackup) -> WalNeed:
        return max((each.wal for each in self.keeps[backup]), default=WalNeed.NONE)

    def rules_of(self, backup: KnownBackup) -> RetentionRules:
        return self.rules.get(self._series_of(backup), NO_RULES)

    def keep(self, backups: Iterable[KnownBackup], keep: Keep) -> None:
        for backup in backups:
            if keep not in self.keeps[backup]:
                self.keeps[backup].append(keep)

    def keep_held_and_locked(self, *, dry_run: bool) -> None:
        if going := self.going:
            holds = self._holds(dry_run=dry_run)
            locks = in_parallel(self.place.store, lock_on, [each.stored for each in going])
            for backup, lock in zip(going, locks, strict=True):
                if reason := held_reason(holds, backup):
                    self.keep([backup], Keep("held", reason))
                elif lock:
                    self.keep([backup], Keep("locked", f"the store holds it under {lock}"))
            self.keep_parents()

    def keep_parents(self) -> None:
        """Keep all that a kept backup builds on, for as long as that one, and the backup that shows it to lack rows.

        Such a parent keeps no WAL. Only where no calendar rule is in force does it keep what its child would.
        """
        staying = [backup for backup, keeps in self.keeps.items() if keeps]
        while staying:
            child = staying.pop()
            has_window = self.wal_need(child) > WalNeed.OWN and not self.rules_of(child).calendar
            wal = WalNeed.AS_SO_FAR if has_window else WalNeed.NONE
            if (auditor := child.disproved_by) and _EVIDENCE not in self.keeps[auditor]:
                self.keeps[auditor].insert(0, _EVIDENCE)
                staying.append(auditor)
            for parent in self.place.catalog.possible_parents(child):
                if self._raise_to(parent, Keep("parent", _PARENT_REASON, wal, kept_until(self.keeps[child]))):
                    staying.append(parent)

    def pins(self) -> list[Pins]:
        """Read the pins anew."""
        return [Pins(each) for each in _distinct([*self._shared_places, *self.place.survey.pin_places])]

    def held_or_pinned(self, backup: KnownBackup) -> str | None:
        """Read the holds and the pins anew, and say which keeps this backup."""
        return held_reason(self._holds(dry_run=False), backup) or pinned_reason(self.pins(), backup)

    def _raise_to(self, parent: KnownBackup, keep: Keep) -> bool:
        """A parent has one such reason for all its children, and that comes last. Return whether it has changed."""
        keeps = self.keeps[parent]
        if earlier := next((each for each in keeps if each.reason == _PARENT_REASON), None):
            keep = Keep(keep.rule, keep.reason, max(keep.wal, earlier.wal), kept_until([keep, earlier]))
            keeps.remove(earlier)
        keeps.append(keep)
        return keep != earlier

    def _series_of(self, backup: KnownBackup) -> str:
        return self.place.series_of(backup.stored.store)

    def _keep_by_rules(self, cluster: Cluster, accepted: Sequence[str]) -> None:
        series = {
            name: backups
            for (owner, name), backups in self._series.items()
            if owner is cluster and not self.rules[name].is_empty and self._counts(owner, name)
        }
        if not series:
            return
        try:
            recovery = recover(cluster)
            weighed = weigh(recovery.findings, Asker.EXPIRE, accepted)
            self.findings += weighed.notices
            if not weighed.refusals:
                # A series of incrementals may build on the full backups of another.
                fulls = {full for name in series for full in _newest_fulls(series[name], self.rules[name].keep or 0)}
                for name, backups in series.items():
                    self._keep_of_series(cluster, backups, fulls, self.rules[name])
                if (route := recovery.route) and self.wal_need(route.backup) < WalNeed.ALL:
                    self.keep([route.backup], Keep("restore", "a restore would start from it", WalNeed.ALL))
                return
            cause = weighed.refusals[0]
        except (IdentityError, *UNREADABLE) as error:
            cause = error.problems[0]
        message = f"nothing of cluster {cluster.system_id} is removed: {cause.message}"
        self.findings.append(Problem(message, cause.hint, cause.code, cause.facts))
        self.untouched.append(cluster)
        for backups in series.values():
            self.keep(backups, Keep("undecided", "it cannot be told which backups are needed"))

    def _counts(self, cluster: Cluster, series: str) -> bool:
        """False once `keep` and `keep_days` are met by what the cluster's successors have put into that series."""
        later: list[KnownBackup] = []
        for successor in cluster.successors():
            fulls = (each for each in self._series.get((successor, series), []) if not each.parent)
            since = (each for each in fulls if each.started_seconds + 1 > cluster.active_seconds)
            later += [each for each in since if not fault_of(successor, each)]
        rules = self.rules[series]
        if len({each.moment for each in later}) < (rules.keep or 1):
            return True
        return bool(rules.keep_days and later[0].ended_seconds >= self._now_seconds - rules.keep_days * DAY_SECONDS)

    def _keep_of_series(
        self, cluster: Cluster, backups: list[KnownBackup], fulls: set[KnownBackup], rules: RetentionRules
    ) -> None:
        def keep(among: Iterable[KnownBackup], rule: str, reason: str, until_seconds: float | None = None) -> None:
            self.keep(among, Keep(rule, reason, WalNeed.ALL, until_seconds))

        newest = f"one of the newest {rules.keep} full backup(s)"
        keep(fulls.intersection(backups), "keep", f"it is {newest}")
        dependants = (each for each in backups if each.parent and cluster.chain_of(each)[0] in fulls)
        keep(dependants, "keep", f"it builds on {newest}")
        keep(backups[-1:], "latest", "it is the latest")
        # After a restore to an earlier point, or with a second server on the same cluster, the backup that reaches
        # furthest need not be the latest, and no other backup has its rows.
        furthest = max(reversed(backups), key=lambda each: each.reached_lsn)
        for among, rule, reason in (
            ([furthest], "furthest", "it reaches furthest in the WAL"),
            (surest(cluster, backups), "sound", "each later one may lack rows, or is not seen to hold its WAL"),
            (timeline_bases(cluster, backups), "timeline", "the timeline in use can be recovered from no later one"),
        ):
            keep((each for each in among if each is not backups[-1]), rule, reason)
        if not rules.keep_days:
            return
        window_seconds = rules.keep_days * DAY_SECONDS
        since_seconds = self._now_seconds - window_seconds
        before = [each for each in backups if _window_seconds(each) < since_seconds]
        bases = {*before[-1:], *surest(cluster, before), *timeline_bases(cluster, before, since_seconds)}
        # A backup serves until the start of the window has passed the next one.
        for backup, following in pairwise([*backups, backups[-1]]):
            until_seconds = max(_window_seconds(backup), _window_seconds(following)) + window_seconds
            if _window_seconds(backup) >= since_seconds:
                keep([backup], "days", "it lies in the recovery window", until_seconds)
            elif backup in bases:
                until = until_seconds if until_seconds > self._now_seconds else None
                keep([backup], "days", "recovery to the start of the window needs it", until)

    def _keep_by_calendar(self) -> None:
        """The periods are counted across an upgrade."""
        lines: dict[tuple[Cluster, str], dict[KnownBackup, Cluster]] = defaultdict(dict)
        for (cluster, name), backups in self._series.items():
            lines[[cluster, *cluster.successors()][-1], name] |= dict.fromkeys(backups, cluster)
        for (_, name), clusters in lines.items():
            if calendar := self.rules[name].calendar:
                in_order = {backup: clusters[backup] for backup in self.keeps if backup in clusters}
                for backups, keep in calendar_keeps(in_order, calendar, self._now_seconds):
                    self.keep(backups, keep)

    def _keep_pinned(self) -> None:
        pins = self.pins()
        for backup in self.keeps:
            if not is_expired(backup.stored.items) and (reason := pinned_reason(pins, backup)):
                self.keep([backup], Keep("pinned", reason, WalNeed.OWN))

    def _holds(self, *, dry_run: bool) -> list[Hold]:
        return [hold for place in self._shared_places for hold in live_holds(place, dry_run=dry_run)]

    @cached_property
    def _shared_places(self) -> list[Store]:
        """Those in which others say what they need of these backups."""
        return _distinct(
            [*(cluster.home for cluster, _ in self._series), *(each.store for each in self.homes.values())]
        )


def held_reason(holds: Iterable[Hold], backup: KnownBackup) -> str | None:
    return next((f"{hold.holder} needs it" for hold in holds if hold.keeps(backup)), None)


def _distinct(stores: Iterable[Store]) -> list[Store]:
    return list({each.location: each for each in stores}.values())


def _window_seconds(backup: KnownBackup) -> float:
    """The time by which a backup is in the recovery window: the later of two clocks."""
    return max(backup.ended_seconds, backup.order_seconds)


def _reason_to_leave_alone(catalog: Catalog, backup: KnownBackup) -> Keep | None:
    if backup.stored.store.is_link:
        return Keep("unmanaged", "it lies behind a link")
    if is_expired(backup.stored.items):
        return None
    if not backup.is_finished:
        return Keep("unfinished", "it is unfinished, and may still be written")
    if not backup.stored.manifest:
        return Keep("unmanaged", "it has no manifest")
    if backup.stored.has_run:
        return Keep("unmanaged", "a server has been started on it")
    if backup.is_restored:
        return Keep("unmanaged", "it is a restored copy, not a backup")
    if flaw := catalog.flaw(backup):
        return Keep("damaged", f"it is damaged, or its chain is: {flaw}")
    return None if backup.system_id else Keep("unmanaged", "its cluster cannot be told without reading all of it")


def _newest_fulls(backups: list[KnownBackup], count: int) -> list[KnownBackup]:
    """Return the newest `count` full backups with all their copies. Copies, and merges of one chain, count once.

    A backup with damaged pages is kept while it is among the newest, but takes no sound one's place.
    """
    fulls = [backup for backup in backups if not backup.parent]
    sound = [backup for backup in fulls if backup.damaged_pages is None]

    def newest(among: list[KnownBackup]) -> list[Hashable]:
        return list(dict.fromkeys(backup.moment for backup in reversed(among)))[:count]

    kept = {*newest(fulls), *newest(sound)}
    return [backup for backup in fulls if backup.moment in kept]


def guessed_parents(catalog: Catalog, backup: KnownBackup, series: Iterable[list[KnownBackup]]) -> list[KnownBackup]:
    """Guess the parents of a backup that is too unfinished or too damaged to name its own."""
    if backup.start:
        return []
    with suppress(BbpipeError):
        if claim := read_claim(backup.stored.store):
            return catalog.started_at(claim.parent_start) if claim.parent_start else []
    # With no claim to go by, it may build on whichever backup was the latest when it started.
    earlier = ([each for each in backups if int(each.order_seconds) <= backup.order_seconds] for backups in series)
    return [backups[-1] for backups in earlier if backups]
