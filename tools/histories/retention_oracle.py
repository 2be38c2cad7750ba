"""What `expire` must keep, and what it must remove, by the model's own dates."""

import time
from collections.abc import Iterable, Mapping
from pathlib import Path

from histories.oracle import Fault, Kind, Report
from histories.world import Backup, World

PERIODS = {"weekly": "%G-%V", "monthly": "%Y-%m", "yearly": "%Y"}
_UNMODELLED_REASONS = ("needs it", "reaches furthest", "the timeline in use", "a restore would", "cannot be told")
"""The model knows neither the holds, nor which backups bbpipe takes for the last way to some WAL."""


def check_expiry(world: World, report: Report, keep: int) -> list[Backup]:
    """Judges what `expire` says that it keeps and removes. Returns the backups that go."""
    reasons = {Path(entry["location"]).name: entry["reason"] for entry in report["kept"]}
    removed_names = [Path(location).name for location in report["removed"]]
    backups = world.all_backups
    if sorted([*reasons, *removed_names]) != sorted(backup.name for backup in backups):
        raise Fault(Kind.WRONG_BACKUP, f"expire keeps {[*reasons]} and removes {removed_names}: not each backup once")
    named = _with_chains([*_newest(world, keep), *_by_calendar(world), *(each for each in backups if each.is_pinned)])
    if lost := [backup.name for backup in named if backup.name in removed_names]:
        raise Fault(Kind.WRONG_BACKUP, f"expire removes {lost}, which the rules or a pin name")
    reaching = [] if world.has_lost_history else [backup.name for backup in world.backups_that_reach()]
    if reaching and set(reaching) <= set(removed_names):
        raise Fault(Kind.WRONG_BACKUP, f"expire removes {reaching}, and no other backup leads to the archive's end")
    _require_nothing_else(world, reasons, named, keep)
    return [backup for backup in backups if backup.name in removed_names]


def note_expired_wal(world: World, keep: int) -> None:
    """Only the newest backups are still promised all WAL, and the last one from which the archive's end is reached."""
    if not (world.calendar or any(each.is_pinned for each in world.backups)):
        return
    promised = _newest(world, keep)
    if not world.has_lost_history:
        promised += world.backups_that_reach()[-1:]
    for backup in set(world.backups) - set(promised if world.calendar else _with_chains(promised)):
        backup.may_stand_alone = True


def _newest(world: World, keep: int) -> list[Backup]:
    fulls = world.full_backups[-keep:] if keep else []
    return [*(each for each in world.backups if each.chain[0] in fulls), world.backups[-1]]


def _by_calendar(world: World) -> list[Backup]:
    """A wrong clock leaves it open which those are."""
    sound, named = [each for each in world.all_backups if not each.is_doubtful], []
    for period, count in world.calendar.items() if not world.has_had_wrong_clock else ():
        lasts = {time.strftime(PERIODS[period], time.gmtime(each.started_seconds)): each for each in sound}
        named += [*lasts.values()][-count:] + (sound[:1] if len(lasts) < count else [])
    return named


def _with_chains(backups: Iterable[Backup]) -> list[Backup]:
    return list(dict.fromkeys(each for backup in backups for each in backup.chain))


def _require_nothing_else(world: World, reasons: Mapping[str, str], named: list[Backup], keep: int) -> None:
    if world.has_had_wrong_clock or world.has_lost_history or any(each.is_doubtful for each in world.all_backups):
        return
    excused = [each for each in world.all_backups if any(map(reasons.get(each.name, "").count, _UNMODELLED_REASONS))]
    if len(world.full_backups) < keep:
        excused += world.former_backups
    allowed = {each.name for each in (*named, *_with_chains(excused))}
    if surplus := {name: reason for name, reason in reasons.items() if name not in allowed}:
        raise Fault(Kind.WRONG_BACKUP, f"expire keeps {surplus}, which no rule names")
