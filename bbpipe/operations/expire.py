"""Removes old backups and their WAL, and nothing that another backup needs."""

from collections.abc import Iterator
from functools import partial

from bbpipe.operations.requests import Audience, ExpireRequest
from bbpipe.operations.results import ExpiredWal, ExpireReport, KeptBackup
from bbpipe.operations.rules import rules_of, series_meant
from bbpipe.operations.settings import place_of, store_settings_of
from bbpipe.pipeline.errors import (
    BbpipeError,
    Problem,
    RunError,
    UsageError,
    encodable,
    os_failure,
)
from bbpipe.pipeline.files import lies_in
from bbpipe.plan.stores import require_present, store_at
from bbpipe.repository.catalog import Catalog
from bbpipe.repository.cluster import Cluster
from bbpipe.repository.expiry import Expiry
from bbpipe.repository.findings import unknown_codes
from bbpipe.repository.hold import live_holds, remove_lapsed
from bbpipe.repository.pins import Pins
from bbpipe.repository.place import Place
from bbpipe.repository.recovery.fitness import has_wal
from bbpipe.repository.removal import remove_backup, remove_mark
from bbpipe.repository.retention import Keep, RetentionRules, WalNeed
from bbpipe.repository.stores.base import LockedError
from bbpipe.repository.wal.archive import WalArchive
from bbpipe.repository.wal.expiry import WalExpiry
from bbpipe.repository.wal.index import Index


def expire(request: ExpireRequest, audience: Audience) -> tuple[ExpireReport, list[tuple[str, str | None]]]:
    """Return the report, and also all the backups in their order, each with its first reason to stay."""
    job = store_settings_of(request)
    if (rules := rules_of(request, job)).is_empty:
        hint = "give --keep N, --keep-days D or a calendar rule such as --keep-monthly N, or a config with [retention]"
        raise UsageError("expire must be told what to keep", hint)
    UsageError.raise_for(list(unknown_codes(accepted := request.accept or [])))
    store = require_present(store_at(place_of(request, request.place), job))

    def choose() -> Expiry:
        expiry = Expiry(Place(store), rules, accepted, series_meant(request, job, store))
        expiry.keep_held_and_locked(dry_run=request.dry_run)
        return expiry

    expiry, errors = choose(), list[Problem]()
    place = expiry.place
    problems = [*place.catalog.problems(), *place.problems, *_about_rules(expiry, rules), *expiry.findings]
    for problem in (warnings := list(dict.fromkeys(problems))):
        audience.show_problem("warning", problem)
    if not request.dry_run:
        if any(each.successor for each in place.clusters):
            place.record_clusters()
        for problem in _record_rules(expiry):
            audience.show_problem("warning", problem)
            warnings.append(problem)
        if expiry.going:
            _check_again(expiry, choose())
            errors = _remove(expiry)
        errors += _remove_marks(expiry)
    archives = list(_expire_wal(expiry, errors, dry_run=request.dry_run))
    for problem in errors:
        audience.show_problem("error", problem)
    rows = [
        (encodable(backup.location), encodable(keeps[0].reason) if (keeps := expiry.keeps[backup]) else None)
        for backup in expiry.meant
    ]
    report = ExpireReport(
        ok=not errors,
        dry_run=request.dry_run,
        kept=[KeptBackup(location, reason) for location, reason in rows if reason],
        removed=[location for location, reason in rows if not reason],
        wal=archives,
        findings=[each for each in warnings if each.code],
        warnings=warnings,
        errors=errors,
    )
    return report, rows


def _about_rules(expiry: Expiry, given: RetentionRules) -> Iterator[Problem]:
    """Tell of each calendar rule that holds only because an earlier run had it."""
    for series, home in expiry.homes.items():
        for key, count in given.unspoken_of(home.recorded_rules(series)).items():
            flag = f"--{key.replace('_', '-')}"
            yield Problem(
                f"{series} was last expired with {flag} {count}, so that rule still holds",
                f"to end it, give {flag} 0",
            )
        yield from home.problems


def _record_rules(expiry: Expiry) -> Iterator[Problem]:
    for series, home in expiry.homes.items():
        try:
            if not (home.is_presumed or expiry.is_one_backup):
                home.record_rules(series, expiry.rules[series])
        except RunError as error:
            yield Problem(f"`list` and a later `expire` will not know these rules: {error.message}", error.hint)


def _expire_wal(expiry: Expiry, errors: list[Problem], *, dry_run: bool) -> Iterator[ExpiredWal]:
    """Each archive goes by a new look at its own place, which may have backups deeper down, or newer ones."""
    expired = {backup.location for backup in expiry.going}
    chosen = {(backup.location, backup.id): expiry.wal_need(backup) for backup in expiry.keeps}
    clusters = {
        each.archive.store.location: each
        for each in expiry.place.clusters
        if each.archive and each.concerns(expiry.folder)
    }
    homes = {each.home.location for each in clusters.values()}
    stores = (
        each
        for each in expiry.place.survey.wal_places
        if each.location in homes or lies_in(each.location, expiry.folder.location)
    )
    for store in sorted(stores, key=lambda each: each.location):
        try:
            catalog = Place(store).catalog
            if catalog.unseen:
                message = f"no WAL is removed from {store.location}, since {catalog.unseen[0].message}"
                raise RunError(message, catalog.unseen[0].hint)
            kept = [each for each in catalog.backups if not (each.location in expired or each.stored.has_run)]
            holds = live_holds(store, dry_run=dry_run)
            for archive in WalArchive.all_in(store):
                cluster = clusters.get(archive.store.location)
                if not cluster or cluster in expiry.untouched:
                    continue
                own = [each for each in kept if each.system_id in (archive.system_id, None)]
                needs = {each: chosen.get((each.location, each.id), WalNeed.AS_SO_FAR) for each in own}
                held = [
                    each.wal_start for each in holds if each.wal_start and each.system_id in (archive.system_id, None)
                ]
                wal = WalExpiry(Index(archive), needs, held, is_succeeded=bool(cluster.successor))
                if not dry_run:
                    _mark(wal, expiry, cluster)
                yield ExpiredWal(archive.store.location, *wal.remove(dry_run=dry_run))
            if not dry_run:
                remove_lapsed(store)
        except BbpipeError as error:
            errors += error.problems


def _mark(wal: WalExpiry, expiry: Expiry, cluster: Cluster) -> None:
    """`pin` stores its pin and then looks for these marks. So at least one of the two sees the other."""
    wal.mark()
    if parents := wal.needing(WalNeed.NONE):
        pins = expiry.pins()
        for backup in parents:
            if any(each.on(backup) for each in pins):
                wal.need_own(backup)
    marks, wanted = wal.index.alone, [*wal.needing(WalNeed.OWN), *wal.needing(WalNeed.ALL)]
    marks.reprieve(each for each in wanted if marks.is_only_parent(each) and has_wal(cluster, each))


def _check_again(first: Expiry, second: Expiry) -> None:
    """Raise if a backup that stays has lost part of its chain since the first look.

    During that, another run may have been removing backups, or may have begun to build on an old one. Any backup that
    the second look would keep is kept too, by an update of the first one's reasons.
    """
    catalog, now = first.place.catalog, second.place.catalog
    keeps_now = {backup.location: keeps for backup, keeps in second.keeps.items()}
    for backup in first.keeps:
        for keep in keeps_now.get(backup.location, []):
            first.keep([backup], keep)
    staying = {backup.location for backup, keeps in first.keeps.items() if keeps}
    left = Catalog(backup for backup in now.backups if backup.location in staying)
    lost = staying - {backup.location for backup in left.backups if backup.is_finished and not left.flaw(backup)}
    for backup in catalog.backups:
        if backup.location in lost and backup.is_finished and not catalog.flaw(backup):
            raise RunError(
                f"{backup.location} is to stay, but has just lost a part of its chain, so nothing was removed",
                "see whether something else is changing the place, and run again",
            )


def _remove_marks(expiry: Expiry) -> Iterator[Problem]:
    """Remove the marks and the ended pins that earlier runs have had to leave behind."""
    survey = expiry.place.survey
    for store in survey.pin_places:
        Pins(store).remove_ended()
    for store in survey.emptied:
        try:
            if not store.is_link:
                remove_mark(store)
        except BbpipeError as error:
            yield from error.problems


def _remove(expiry: Expiry) -> list[Problem]:
    """Remove the backups that have no reason to stay, and return the errors.

    The newest goes first, so that no incremental backup is ever left without its parent. If one cannot be removed, its
    ancestors stay too, but the other backups are still removed.
    """
    errors = []
    for backup in reversed(expiry.going):
        if expiry.keeps[backup]:
            continue
        try:
            reason = remove_backup(backup.stored, partial(expiry.held_or_pinned, backup))
        except LockedError:
            reason = "the store does not let it be removed yet"
        except (BbpipeError, OSError) as error:
            cause = os_failure("remove", backup.location, error) if isinstance(error, OSError) else error
            errors.append(Problem(cause.message, cause.hint))
            reason = "it could not be removed"
        if reason:
            expiry.keep([backup], Keep("held", reason))
            expiry.keep_parents()
    return errors
