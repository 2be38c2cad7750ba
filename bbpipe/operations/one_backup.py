"""Pins, unpins or removes one backup."""

import os
from dataclasses import replace
from functools import cached_property
from typing import Any

from bbpipe.operations.naming import locate, may_be_name
from bbpipe.operations.requests import Audience, OneBackupRequest, PinRequest, RemoveRequest, UnpinRequest
from bbpipe.operations.results import PinReport, RemoveReport
from bbpipe.operations.settings import place_in_config, store_settings_of
from bbpipe.pipeline.errors import Problem, RunError, UsageError, os_failure
from bbpipe.pipeline.files import lies_below
from bbpipe.plan.stores import require_present, store_at
from bbpipe.repository.backup import Backup
from bbpipe.repository.cluster import Cluster
from bbpipe.repository.expiry import guessed_parents, held_reason
from bbpipe.repository.findings import Asker, Code, Finding, unknown_codes, weigh
from bbpipe.repository.hold import live_holds
from bbpipe.repository.known_backup import KnownBackup
from bbpipe.repository.location import Location, absolute_location
from bbpipe.repository.names import is_expired
from bbpipe.repository.pins import Pins, pinned_reason
from bbpipe.repository.place import Place
from bbpipe.repository.recovery.expired import only_parent_finding
from bbpipe.repository.recovery.fitness import fault_of
from bbpipe.repository.recovery.model import recover
from bbpipe.repository.removal import lock_on, remove_backup
from bbpipe.repository.stores.base import LockedError, Store
from bbpipe.repository.survey import PLACE_DEPTH

MAX_NOTE_CHARACTERS = 1000
_LIST_HINT = "`bbpipe list` shows the backups"


def pin(request: PinRequest, audience: Audience) -> PinReport:
    """`expire` marks what it gives up, and then reads the pins. This stores the pin, and then looks for those marks."""
    if len(request.note or "") > MAX_NOTE_CHARACTERS:
        raise UsageError(f"a note has at most {MAX_NOTE_CHARACTERS} characters", "shorten it")
    look = _Look(*_find(request))
    _require_pinnable(look)
    backup, earlier = look.backup, [(each, each.on(look.backup)) for each in look.pins()]
    is_new = not any(names for _, names in earlier)
    if look.cluster and (fault := fault_of(look.cluster, backup)):
        audience.show_problem("warning", Problem(f"{backup.location} is not good: {fault}", _LIST_HINT))
    if is_new or request.note is not None:
        pins = Pins(look.nearest_place)
        name = pins.add(backup, request.note)
        try:
            _require_pinnable(look.again())
        except RunError:
            pins.end([name])
            raise
        for each, names in earlier:
            each.end(names)
    return PinReport(backup=backup.location, pinned=True, changed=is_new)


def unpin(request: UnpinRequest) -> PinReport:
    look = _Look(*_find(request))
    found = [(each, names) for each in look.pins() if (names := each.on(look.backup))]
    for pins, names in found:
        pins.end(names)
    return PinReport(backup=look.backup.location, pinned=False, changed=bool(found))


def remove(request: RemoveRequest, audience: Audience) -> RemoveReport:
    """The WAL is left to the next `expire`."""
    UsageError.raise_for(list(unknown_codes(accepted := request.accept or [])))
    look = _Look(*_find(request))
    backup, weighed = look.backup, weigh([], Asker.EXPIRE)
    if not is_expired(backup.stored.items):
        _require_removable(backup)
        if need := look.need(dry_run=request.dry_run):
            raise RunError(f"{backup.location} is not removed, since {need.message}", need.hint)
        if lock := lock_on(backup.stored):
            raise RunError(f"the store holds {backup.location} under {lock}", "remove it once that has ended")
        weighed = weigh(_last_backup(look), Asker.EXPIRE, accepted)
        weighed.raise_refusals()
    for notice in weighed.notices:
        audience.show_problem("warning", notice)
    if not request.dry_run:
        _remove(look)
    return RemoveReport(backup=backup.location, dry_run=request.dry_run, findings=weighed.notices)


class _Look:
    """One look at a backup, and at its place. `named_place` is the one that the user has given."""

    def __init__(self, store: Store, named_place: Store | None) -> None:
        self._named_place = named_place
        if not (store.exists() and Backup.find(store)):
            raise RunError(f"{store.location} is no backup", f"name one; {_LIST_HINT}")
        self.place = Place.around(store)
        self.nearest_place = self.place.store
        """A pin lies here, where `expire` finds it, whichever folder around the backup it is given."""
        if named_place and lies_below(self.place.location, named_place.location):
            self.place = Place(named_place, depth=PLACE_DEPTH)
        self.place = self.place.whole()
        found = next((each for each in self.place.catalog.backups if each.location == store.location), None)
        if any(each.location == store.location for each in self.place.survey.emptied):
            raise RunError(f"{store.location} has been removed", "`bbpipe expire` clears its folder away")
        if not found:
            hint = "give the path under which `bbpipe list` shows it"
            raise RunError(f"{store.location} is a second name of a backup, or lies too deep in its place", hint)
        self.backup = found

    def again(self) -> "_Look":
        return _Look(self.backup.stored.store, self._named_place)

    @cached_property
    def cluster(self) -> Cluster | None:
        return next((each for each in self.place.clusters if self.backup in each.backups), None)

    def pins(self) -> list[Pins]:
        places = {each.location: each for each in (self.place.store, *self.place.survey.pin_places)}
        return list(map(Pins, places.values()))

    def need(self, *, dry_run: bool) -> Problem | None:
        """Who needs the backup. A run that builds on it holds it until it is a child, so holds are read first."""
        backup = self.backup
        places = {each.location: each for each in (self.place.store, *([self.cluster.home] if self.cluster else []))}
        holds = [hold for place in places.values() for hold in live_holds(place, dry_run=dry_run)]
        if reason := held_reason(holds, backup):
            return Problem(reason, "try again when that has ended")
        if reason := pinned_reason(self.pins(), backup):
            return Problem(reason, "`bbpipe unpin` it first")
        now = self.again()
        if unseen := now.place.catalog.unseen:
            return unseen[0]
        if doubted := next((each for each in now.place.catalog.backups if each.disproved_by is now.backup), None):
            return Problem(f"its audit is all that shows {doubted.location} to lack rows", "remove that one first")
        if children := now.children():
            more = f" and {len(children) - 1} more" if children[1:] else ""
            verb = "builds" if children[-1].is_finished and not more else "may build"
            return Problem(f"{children[-1].location}{more} {verb} on it", "remove the newest of a chain first")
        return None

    def children(self) -> list[KnownBackup]:
        """Those that need this backup. They do not if a sound copy of it lies in the same folder."""
        backup, catalog = self.backup, self.place.catalog
        others = [each for each in catalog.backups if each is not backup and not is_expired(each.stored.items)]
        beside = (each for each in others if os.path.dirname(each.location) == os.path.dirname(backup.location))
        copies = (each for each in beside if backup.id and each.id == backup.id and not each.is_restored)
        if any(each.is_finished and not (each.stored.has_run or catalog.flaw(each)) for each in copies):
            return []
        series = [[each for each in catalog.backups if each.is_finished or each is backup]]
        return [
            each
            for each in others
            if not each.stored.has_run
            and backup in (*catalog.possible_parents(each), *guessed_parents(catalog, each, series))
        ]


def _find(request: OneBackupRequest[Any]) -> tuple[Store, Store | None]:
    """The backup's folder, and the place that the user has given for it, if any."""
    job, first, name = store_settings_of(request), os.fspath(request.backup), request.name
    if not first or name == "":
        raise UsageError("no backup was named", f"give its location, or its place and its name; {_LIST_HINT}")
    place = first if name is not None else None
    if name is None and may_be_name(first) and (place := place_in_config(request)):
        name = first
    location = locate(name, place, job) if name and place else absolute_location(first)
    if Location(location).is_single_tar:
        raise UsageError(f"{location} is not the folder of a backup", _LIST_HINT)
    store = require_present(store_at(absolute_location(location), job))
    return store, store_at(absolute_location(place), job) if place else None


def _require_pinnable(look: _Look) -> None:
    backup, cluster = look.backup, look.cluster
    if is_expired(backup.stored.items):
        raise RunError(f"{backup.location} is being removed", f"pin another; {_LIST_HINT}")
    if not backup.is_finished:
        raise RunError(f"{backup.location} is unfinished", "pin it once it has finished")
    if not backup.id:
        message = f"nothing shows which backup {backup.location} is: {backup.trouble or 'it has no manifest'}"
        raise RunError(message, "`expire` leaves such a backup alone, without a pin")
    if cluster and cluster.index and cluster.index.alone.is_only_parent(backup):
        finding = only_parent_finding(backup)
        raise RunError(finding.message, finding.hint)


def _require_removable(backup: KnownBackup) -> None:
    stored, location = backup.stored, backup.location
    if stored.store.is_link:
        raise RunError(f"{location} lies behind a link, and bbpipe removes nothing there", "remove it by hand")
    if stored.has_run or backup.is_restored:
        raise RunError(f"{location} is a data directory, and not a backup", "if no server needs it, remove it by hand")
    if not backup.is_finished:
        raise RunError(f"{location} is unfinished", "if its run has ended, `bbpipe discard` removes it")
    if stored.is_plain and not (stored.manifest and backup.id):
        raise RunError(f"{location} has no sound manifest to tell which files are its own", "remove it by hand")


def _last_backup(look: _Look) -> list[Finding]:
    """The finding for a backup without which the plain restore would fail, or lose archived commits."""
    backup, cluster = look.backup, look.cluster
    if not cluster or cluster.successor or not (route := recover(cluster).route):
        return []
    others = [each for each in cluster.backups if each is not backup]
    without = recover(replace(cluster, backups=others)).route if others else None
    if without and not (route.way and without.reach.is_short and without.end_lsn < route.end_lsn):
        return []
    what = "the last backup of its cluster that can be restored"
    if without:
        what = "the last backup from which the archive's end can be reached"
    return [Finding(Code.LAST_BACKUP, f"{backup.location} is {what}", "take a new backup first", "remove it even so")]


def _remove(look: _Look) -> None:
    location = look.backup.location

    def reason_to_stay() -> str | None:
        return need.message if (need := look.need(dry_run=False)) else None

    try:
        reason = remove_backup(look.backup.stored, reason_to_stay)
    except LockedError:
        raise RunError(f"the store does not let {location} be removed yet", "try again when it is older") from None
    except OSError as error:
        raise os_failure("remove", location, error) from None
    if reason:
        raise RunError(f"{location} is not removed, since {reason}", _LIST_HINT)
