"""bbpipe expire: removes old backups, and never one that another needs."""

import argparse

from bbpipe.commands.running import print_json, print_table, store_settings_of
from bbpipe.display.base import Display
from bbpipe.pipeline.errors import EXIT_FAILED, BbpipeError, Problem, RunError, UsageError, encodable, os_failure
from bbpipe.plan.stores import store_at
from bbpipe.repository.catalog import Catalog
from bbpipe.repository.expiry import choose_expired, remove_backup
from bbpipe.repository.location import absolute_location
from bbpipe.repository.member import Member
from bbpipe.repository.stores.base import Store


def main(options: argparse.Namespace) -> int:
    if options.keep < 1:
        raise UsageError("--keep must be at least 1", "the last full backup is never removed")
    place, display = store_at(absolute_location(options.location), store_settings_of(options)), Display(verbose=False)
    catalog = Catalog.of(place)
    warnings, errors = list(catalog.problems()), list[Problem]()
    for problem in warnings:
        display.show_problem("warning", problem)
    reasons = choose_expired(catalog, options.keep)
    if not options.dry_run and not all(reasons.values()):
        _check_again(place, catalog, reasons, options.keep)
        errors = _remove(catalog, reasons)
    for problem in errors:
        display.show_problem("error", problem)
    rows = [(encodable(member.location), reason and encodable(reason)) for member, reason in reasons.items()]
    if options.json:
        kept = [{"location": location, "reason": reason} for location, reason in rows if reason]
        removed = [location for location, reason in rows if not reason]
        print_json(
            {
                "ok": not errors,
                "dry_run": options.dry_run,
                "kept": kept,
                "removed": removed,
                "warnings": warnings,
                "errors": errors,
            }
        )
    elif rows:
        gone = "would remove" if options.dry_run else "removed"
        print_table([["kept" if reason else gone, location, reason or ""] for location, reason in rows])
    return EXIT_FAILED if errors else 0


def _check_again(place: Store, catalog: Catalog, reasons: dict[Member, str | None], keep: int) -> None:
    """Read the catalog again, and raise if a backup that stays has lost part of its chain.

    During the first look, another run may have been removing backups, or may have begun to build on an old one. Any
    backup that the second look would keep is kept too, by an update of `reasons`.
    """
    now = Catalog.of(place)
    reasons_now = {member.location: reason for member, reason in choose_expired(now, keep).items()}
    for member, reason in reasons.items():
        reasons[member] = reason or reasons_now.get(member.location)
    staying = {member.location for member, reason in reasons.items() if reason}
    left = Catalog(member for member in now.members if member.location in staying)
    lost = staying - {member.location for member in left.members if member.is_finished and not left.flaw(member)}
    for member in catalog.members:
        if member.location in lost and member.is_finished and not catalog.flaw(member):
            raise RunError(
                f"{member.location} is to stay, but has just lost a part of its chain, so nothing was removed",
                "see whether something else is changing the place, and run again",
            )


def _remove(catalog: Catalog, reasons: dict[Member, str | None]) -> list[Problem]:
    """Remove the backups that have no reason to stay, and return the errors.

    The newest goes first, so that no incremental backup is ever left without its parent. If one cannot be removed, its
    ancestors stay too, but the other backups are still removed.
    """
    errors = []
    for member in reversed(reasons):
        if not reasons[member]:
            try:
                remove_backup(member.backup)
                continue
            except (BbpipeError, OSError) as error:
                cause = os_failure("remove", member.location, error) if isinstance(error, OSError) else error
                errors.append(Problem(cause.message, cause.hint))
                reasons[member] = "it could not be removed"
        if parent := catalog.parent_of(member):
            reasons[parent] = reasons[parent] or "a backup that stays builds on it"
    return errors
