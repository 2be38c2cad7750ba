"""A chain is merged into a full backup, on which later ones build."""

from dataclasses import replace

from histories import oracle
from histories.oracle import Fault, Kind
from histories.steps.copies import COPIES, backup_on_latest
from histories.steps.writes import WRITES
from histories.world import Backup, Count, World


def _unmerged(world: World) -> list[Backup]:
    """A backup whose WAL has expired is left out, and so is one whose rows are in doubt."""
    merged_lsns = {each.lsns for each in world.backups if each.is_merged}
    incrementals = (each for each in world.backups if each.parent and each.lsns not in merged_lsns)
    return [each for each in incrementals if not (each.is_doubtful or each.may_stand_alone)]


@COPIES.step(weight=5, when=lambda world: world.has_upkeep and _unmerged(world))
def merge(world: World) -> None:
    origin = world.random.choice(_unmerged(world)[-2:])
    is_latest = origin is world.backups[-1] and not (world.has_lost_history or world.former_backups)
    report = oracle.run(world, "merge", world.place if is_latest and world.chance(0.7) else origin.location)
    if (report["backup"], report["merged"]) != (origin.location, f"{origin.location}-merged"):
        raise Fault(Kind.WRONG_BACKUP, f"it has merged {report['backup']} into {report['merged']}, not {origin.name}")
    merged = replace(origin, location=report["merged"], parent=None, is_merged=True, is_checked=False, is_pinned=False)
    world.backups.insert(world.backups.index(origin) + 1, merged)
    world.tally[Count.MERGES] += 1
    if world.chance(0.4):
        WRITES.play(world)
        backup_on_latest(world)
