"""What is asked of bbpipe's deltas: to make right whatever directory a history has left, from a server or a backup."""

from harness.damage import damage_at_random
from histories import oracle
from histories.server import DATA, copy_folder
from histories.steps.copies import COPIES, choose_source, count_kept, some_connections
from histories.steps.writes import WRITES
from histories.world import Count, World


def _has_directory(world: World) -> bool:
    return world.has_sql_source and world.stopped_standby is not None


@COPIES.step(weight=6, when=_has_directory)
def refresh_by_delta(world: World) -> None:
    """It has no reason to refuse, whatever the directory has been through."""
    assert world.standby
    stale, world.standby = world.standby, None
    source = choose_source(world)
    primary = source.server
    options = ["--local", "--set=io.cpu_weight=100"] if world.chance(0.3) else [some_connections(world)]
    if stale.has_been_primary or not primary.descends_from(stale.past[-1]):
        options.append("--force")
    if world.chance(0.5):
        world.say(f"damage the files of {stale.name}")
        damage_at_random(stale.cluster.datadir, world.random)
    report = oracle.run(world, "refresh", primary.cluster.dsn, stale.cluster.datadir, "--delta", "--standby", *options)
    primary.advance()
    count_kept(world, report, Count.DELTA_REFRESHES)
    world.standby = world.new_server(
        stale.folder, primary.past, has_checksums=primary.has_checksums, copied_at=source.start_position
    )
    oracle.check_standby(world, world.standby)


@COPIES.step(weight=2, when=lambda world: world.has_sql_source and world.running_standby)
def crash_and_refresh_by_delta(world: World) -> None:
    assert world.standby
    world.say(f"crash the standby {world.standby.name}")
    world.standby.catch_up(world.primary)
    world.standby.stop("immediate")
    WRITES.play(world, times=3)
    refresh_by_delta(world)


@COPIES.step(weight=3, when=lambda world: world.has_sql_source and not world.backups[-1].may_be_wrong)
def restore_by_delta(world: World) -> None:
    backup = world.random.choice([each for each in world.backups if not each.may_be_wrong][-3:])
    if world.chance(0.4):
        other = world.random.choice(world.backups)
        folder = oracle.restore(world, other, other.location)
    else:
        world.say(f"take a disk snapshot of {world.primary.name}")
        with world.primary.frozen():
            copy_folder(world.primary.folder, folder := world.new_folder("snapshot"))
    if world.chance(0.5):
        world.say(f"damage the files of {folder.name}")
        damage_at_random(folder / DATA, world.random)
    mapping = world.tablespace_options(backup.tablespace, folder)
    readers = f"--set=io.readers={world.random.randint(1, 3)}"
    report = oracle.run(
        world, "restore", backup.location, folder / DATA, "--delta", *world.check_options(backup), *mapping, readers
    )
    count_kept(world, report, Count.DELTA_RESTORES)
    oracle.check_restored(world, backup, folder)
