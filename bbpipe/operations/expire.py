"""Removes old backups and their WAL, and nothing that another backup needs."""

import time
from collections.abc import Iterator
from functools import partial

from bbpipe.operations.requests import Audience, ExpireRequest
from bbpipe.operations.results import ExpiredWal, ExpireReport, KeptBackup
from bbpipe.operations.settings import place_of, store_settings_of
from bbpipe.pipeline.errors import (
    BbpipeError,
    Problem,
    RunError,
    UsageError,
    encodable,
    os_failure,
)
from bbpipe.pipeline.quantities import DAY_SECONDS
from bbpipe.plan.stores import require_present, store_at
from bbpipe.repository.catalog import Catalog
from bbpipe.repository.expiry import Expiry, Retention
from bbpipe.repository.findings import Code, unknown_codes
from bbpipe.repository.hold import live_holds, remove_lapsed
from bbpipe.repository.place import Place
from bbpipe.repository.removal import remove_backup, remove_mark
from bbpipe.repository.stores.base import LockedError
from bbpipe.repository.wal.archive import WalArchive
from bbpipe.repository.wal.expiry import remove_unused_wal
from bbpipe.repository.wal.index import Index

MAX_DAYS = 100_000


def expire(request: ExpireRequest, audience: Audience) -> tuple[ExpireReport, list[tuple[str, str | None]]]:
    """Return the report, and also all the backups in their order, each with its reason to stay."""
    retention = _retention(request)
    job = store_settings_of(request)
    UsageError.raise_for(list(unknown_codes(accepted := request.accept or [])))
    store = require_present(store_at(place_of(request, request.place), job))

    def choose() -> Expiry:
        place = Place(store)
        if Code.OTHER_CLUSTER in map(str.lower, accepted):
            place.retire_rivals()
        return Expiry(place, retention, accepted, dry_run=request.dry_run)

    expiry, errors = choose(), list[Problem]()
    place, reasons = expiry.place, expiry.reasons
    warnings = list(dict.fromkeys([*place.catalog.problems(), *place.problems, *expiry.findings]))
    for problem in warnings:
        audience.show_problem("warning", problem)
    if not request.dry_run:
        if any(each.successor for each in place.clusters):
            place.record_clusters()
        if not all(reasons.values()):
            _check_again(expiry, choose())
            errors = _remove(expiry)
        errors += _remove_marks(place)
    archives = list(_expire_wal(expiry, errors, dry_run=request.dry_run))
    for problem in errors:
        audience.show_problem("error", problem)
    rows = [(encodable(backup.location), reason and encodable(reason)) for backup, reason in reasons.items()]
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


def _retention(request: ExpireRequest) -> Retention:
    keep, days = request.keep, request.keep_days
    if keep is None and days is None:
        raise UsageError("expire must be told what to keep", "give --keep N, --keep-days D, or both")
    if keep is not None and keep < 1:
        raise UsageError("--keep must be at least 1", "the last full backup is never removed")
    if days is not None and not 0 < days <= MAX_DAYS:
        raise UsageError(
            f"--keep-days must be more than 0, and at most {MAX_DAYS}", "give the days to be able to go back"
        )
    return Retention(keep or 0, None if days is None else time.time() - days * DAY_SECONDS)


def _expire_wal(expiry: Expiry, errors: list[Problem], *, dry_run: bool) -> Iterator[ExpiredWal]:
    """Each archive goes by a new look at its own place, which may have backups deeper down, or newer ones."""
    expired = {backup.location for backup, reason in expiry.reasons.items() if not reason}
    clusters = {each.archive.store.location: each for each in expiry.place.clusters if each.archive}
    for store in sorted(expiry.place.survey.wal_places, key=lambda each: each.location):
        try:
            catalog = Place(store).catalog
            if catalog.unseen:
                message = f"no WAL is removed from {store.location}, since {catalog.unseen[0].message}"
                raise RunError(message, catalog.unseen[0].hint)
            kept = [each for each in catalog.backups if not (each.location in expired or each.stored.has_run)]
            holds = live_holds(store, dry_run=dry_run)
            for archive in WalArchive.all_in(store):
                if (cluster := clusters.get(archive.store.location)) in (None, *expiry.untouched):
                    continue
                own = [each for each in kept if each.system_id in (archive.system_id, None)]
                held = [
                    each.wal_start for each in holds if each.wal_start and each.system_id in (archive.system_id, None)
                ]
                is_succeeded = bool(cluster and cluster.successor)
                removed = remove_unused_wal(Index(archive), own, held, is_succeeded=is_succeeded, dry_run=dry_run)
                yield ExpiredWal(archive.store.location, *removed)
            if not dry_run:
                remove_lapsed(store)
        except BbpipeError as error:
            errors += error.problems


def _check_again(first: Expiry, second: Expiry) -> None:
    """Raise if a backup that stays has lost part of its chain since the first look.

    During that, another run may have been removing backups, or may have begun to build on an old one. Any backup that
    the second look would keep is kept too, by an update of the first one's reasons.
    """
    catalog, reasons, now = first.place.catalog, first.reasons, second.place.catalog
    reasons_now = {backup.location: reason for backup, reason in second.reasons.items()}
    for backup, reason in reasons.items():
        reasons[backup] = reason or reasons_now.get(backup.location)
    staying = {backup.location for backup, reason in reasons.items() if reason}
    left = Catalog(backup for backup in now.backups if backup.location in staying)
    lost = staying - {backup.location for backup in left.backups if backup.is_finished and not left.flaw(backup)}
    for backup in catalog.backups:
        if backup.location in lost and backup.is_finished and not catalog.flaw(backup):
            raise RunError(
                f"{backup.location} is to stay, but has just lost a part of its chain, so nothing was removed",
                "see whether something else is changing the place, and run again",
            )


def _remove_marks(place: Place) -> Iterator[Problem]:
    """Remove the marks that earlier runs have had to leave behind."""
    for store in place.survey.emptied:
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
    errors, catalog, reasons = [], expiry.place.catalog, expiry.reasons
    for backup in reversed(reasons):
        if not reasons[backup]:
            try:
                reasons[backup] = remove_backup(backup.stored, partial(expiry.held_by_run, backup))
            except LockedError:
                reasons[backup] = "the store does not let it be removed yet"
            except (BbpipeError, OSError) as error:
                cause = os_failure("remove", backup.location, error) if isinstance(error, OSError) else error
                errors.append(Problem(cause.message, cause.hint))
                reasons[backup] = "it could not be removed"
        if reasons[backup] and (parent := catalog.parent_of(backup)):
            reasons[parent] = reasons[parent] or "a backup that stays builds on it"
    return errors
