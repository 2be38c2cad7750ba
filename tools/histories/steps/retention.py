"""Time passes, and backups are expired, pinned and removed."""

from pathlib import Path

from histories import oracle, retention_oracle
from histories.clock import find_libfaketime
from histories.oracle import Fault, Kind
from histories.retention_oracle import PERIODS
from histories.steps.archiving import archive_wal
from histories.steps.copies import COPIES, backup_on_latest, full_backup
from histories.steps.writes import WRITES
from histories.world import Backup, Count, World


@COPIES.step(weight=1, when=lambda world: len(world.backups) > 2)
@COPIES.step(weight=4, when=lambda world: len(world.full_backups) > 1)
def expire(world: World) -> None:
    """A place with a marker remembers its calendar rules, so those need not be repeated."""
    is_repeated = world.calendar and not world.is_calendar_remembered
    _expire(world, world.random.choice([1, 1, 2]), _calendar_options(world) if is_repeated else [])


@COPIES.step(weight=2, when=lambda world: world.has_upkeep and find_libfaketime())
def expire_by_calendar(world: World) -> None:
    """Without a few more backups, weeks apart, the rules would have nothing to choose from."""
    for _ in range(world.random.randint(1, 3)):
        _pass_days(world, world.random.choice([1, 7, 20, 31, 200]))
        WRITES.play(world)
        (full_backup if world.chance(0.5) else backup_on_latest)(world)
    if world.chance(0.8):
        archive_wal(world)
    periods = world.random.sample(list(PERIODS), world.random.randint(1, 2))
    world.calendar = {period: world.random.randint(1, 3) for period in periods}
    _expire(world, world.random.choice([0, 0, 1]), _calendar_options(world))
    world.tally[Count.CALENDARS] += 1


@COPIES.step(weight=1, when=lambda world: world.has_upkeep and len(world.all_backups) > 1)
def pin_or_unpin(world: World) -> None:
    backup = world.random.choice(world.all_backups[:-1])
    report = oracle.run(world, "unpin" if backup.is_pinned else "pin", world.place, backup.name)
    if not report["changed"]:
        raise Fault(Kind.DISAGREEMENT, f"that has changed nothing of {backup.name}")
    backup.is_pinned = not backup.is_pinned
    world.tally[Count.PINS] += 1
    (expire if world.chance(0.7) else remove_one)(world)


@COPIES.step(weight=1, when=lambda world: world.has_upkeep and len(world.all_backups) > 1)
def remove_one(world: World) -> None:
    backup = world.random.choice(world.all_backups[:-1])
    is_needed = backup.is_pinned or any(each.parent is backup for each in world.all_backups)
    if not is_needed:
        oracle.check_backup(world, backup)
    report = oracle.attempt(world, "remove", world.place, backup.name)
    if not report.get("errors"):
        if is_needed:
            raise Fault(Kind.WRONG_BACKUP, f"remove has taken {backup.name}, which is pinned or is a parent")
        _forget(world, [backup])
        world.tally[Count.REMOVED] += 1
        return
    error, reasons = report["errors"][0], ["it is pinned, or is a parent"] * is_needed
    if "needs it" in error["message"]:
        reasons.append("the model knows no holds")
    others_reach = not world.has_lost_history and set(world.backups_that_reach()) - {backup}
    if error["code"] == "last-backup" and not others_reach:
        reasons.append("no other backup is sure to reach the archive's end")
    oracle.unless_refused(world, report, reasons)


def _pass_days(world: World, days: int) -> None:
    """Every clock but that of the files goes on. A running server must be restarted to see it."""
    world.say(f"{days} days pass")
    world.days_passed += days
    for server in world.servers:
        server.days_passed = world.days_passed
    for server in filter(None, (world.primary, world.running_standby)):
        server.stop()
        server.start()


def _calendar_options(world: World) -> list[str]:
    return [f"--keep-{period}={world.calendar.get(period, 0)}" for period in PERIODS]


def _expire(world: World, keep: int, options: list[str]) -> None:
    """A backup is checked as late as can be: just before it is removed, or when the history ends."""
    arguments = ["expire", str(world.place), *([f"--keep={keep}"] if keep else []), *options]
    doomed = retention_oracle.check_expiry(world, oracle.run(world, *arguments, "--dry-run"), keep)
    for backup in doomed:
        oracle.check_backup(world, backup)
    if retention_oracle.check_expiry(world, oracle.run(world, *arguments), keep) != doomed:
        raise Fault(Kind.WRONG_BACKUP, "expire removed other backups than its dry run named")
    _forget(world, doomed)
    world.is_calendar_remembered = "bbpipe-place.json" in world.place.names()
    retention_oracle.note_expired_wal(world, keep)
    world.tally[Count.EXPIRED] += len(doomed)


def _forget(world: World, removed: list[Backup]) -> None:
    world.say(f"    removed {[backup.name for backup in removed]}")
    for backup in removed:
        if Path(backup.location).exists():
            raise Fault(Kind.WRONG_BACKUP, f"{backup.name} is said to be removed, but is still there")
        (world.backups if backup in world.backups else world.former_backups).remove(backup)
    for backup in world.backups:
        backup.is_checked = False
