"""What befalls the servers: restarts, failovers, returns to an earlier state, wrong clocks."""

from harness.account import make_server_dir
from harness.waiting import wait_until
from histories import oracle
from histories.clock import find_libfaketime
from histories.server import DATA, TABLESPACE, Moment, Server, copy_folder
from histories.steps.archiving import set_archive_command, start_service
from histories.steps.menu import Menu
from histories.steps.writes import WRITES, create_table
from histories.world import Backup, World

EVENTS = Menu()
UNRULY_STEPS = frozenset(
    {"lossy_failover", "go_on_from_backup", "take_snapshot", "take_cold_copy", "go_on_from_snapshot", "change_clock"}
)
"""With an archive_command, a second history would jam the archiver, and rightly so."""


def found_cluster(world: World) -> None:
    """The first step of every history."""
    primary = world.primary
    if world.chance(0.4):
        _enable_checksums(primary)
    if world.has_sql_source and not world.stores:
        world.archive.is_pushed = world.chance(0.4)
    if world.archive.is_pushed:
        world.say(f"archive with archive_command, and archive_mode {world.archive.mode}")
        world.omitted_steps |= UNRULY_STEPS
        set_archive_command(world, primary)
    world.say(f"start {primary.name}, with page checksums {'on' if primary.has_checksums else 'off'}")
    primary.start()
    if world.archive.is_streamed:
        start_service(world)
    if world.chance(0.5):
        location = make_server_dir(primary.folder / TABLESPACE)
        primary.execute(f"CREATE TABLESPACE extra LOCATION '{location}'")
        # A snapshot that replayed this would look for the original's folder.
        primary.execute("CHECKPOINT")
        world.has_tablespace = True
    for _ in range(3):
        create_table(world)
    if world.chance(0.6):
        add_standby(world)


@EVENTS.step(weight=3)
def restart(world: World) -> None:
    server = _any_running(world)
    mode = world.random.choice(["fast", "immediate"])
    world.say(f"{'restart' if mode == 'fast' else 'crash and restart'} {server.name}")
    if mode == "fast":
        oracle.shut_down(server)
    else:
        server.stop(mode)
    server.start()


@EVENTS.step(weight=3, when=lambda world: not world.standby)
def add_standby(world: World) -> None:
    primary, folder = world.primary, world.new_folder("server")
    world.say(f"make the standby {folder.name} with pg_basebackup")
    primary.advance()
    mapping = world.tablespace_options(primary.folder / TABLESPACE, folder)
    primary.cluster.run("pg_basebackup", "-D", folder / DATA, "-c", "fast", "--no-sync", "--no-manifest", *mapping)
    world.standby = world.new_server(
        folder, primary.past, has_checksums=primary.has_checksums, copied_at=primary.position
    )
    world.standby.start_as_standby(primary)
    world.standby.catch_up(primary)


@EVENTS.step(weight=4, when=lambda world: world.running_standby)
def stop_standby(world: World) -> None:
    assert world.standby
    world.say(f"stop the standby {world.standby.name}")
    if world.chance(0.5):
        world.standby.restartpoint(world.primary)
    world.standby.catch_up(world.primary)
    world.standby.stop()


def _standby_can_follow(world: World) -> bool:
    standby, primary = world.stopped_standby, world.primary
    if not standby or oracle.reasons_not_to_follow(primary, standby):
        return False
    return standby.position > primary.wal_from


@EVENTS.step(weight=1, when=_standby_can_follow)
def start_standby(world: World) -> None:
    assert world.standby
    world.say(f"start the standby {world.standby.name}")
    world.standby.start_as_standby(world.primary)
    world.standby.catch_up(world.primary)


@EVENTS.step(weight=2, when=lambda world: world.running_standby)
def clean_failover(world: World) -> None:
    assert world.standby
    world.say(f"fail over to {world.standby.name}, which has caught up")
    world.standby.catch_up(world.primary)
    oracle.shut_down(world.primary)
    _promote_standby(world)


@EVENTS.step(weight=2, when=lambda world: world.stopped_standby and not world.stopped_standby.has_been_primary)
def lossy_failover(world: World) -> None:
    assert world.standby
    world.say(f"lose {world.primary.name}, and fail over to {world.standby.name}, which lags")
    lost_lsn, world.has_lost_history = world.primary.lsn(), True
    world.primary.stop(world.random.choice(["fast", "immediate"]))
    world.standby.start_as_standby(None)
    _promote_standby(world)
    _perhaps_write_past(world, lost_lsn)


def _backups_to_go_back_to(world: World) -> list[Backup]:
    return [backup for backup in world.backups if not backup.may_be_wrong]


@EVENTS.step(weight=3, when=lambda world: len(_backups_to_go_back_to(world)) > 1)
def go_on_from_backup(world: World) -> None:
    *earlier, last = _backups_to_go_back_to(world)
    backup = world.random.choice(earlier) if world.chance(0.75) else last
    world.say(f"restore {backup.name}, to go on from it")
    folder = oracle.restore(world, backup, backup.location)
    # The rows are read from a second copy, so that the new primary stays as it was restored.
    twin = world.new_folder("twin")
    copy_folder(folder, twin)
    past = [*backup.past, Moment(oracle.check_restored(world, backup, twin))]
    server = world.new_server(folder, past, has_checksums=backup.has_checksums, copied_at=backup.start_position)
    _replace_primary(world, server)


@EVENTS.step(weight=2, when=lambda world: not world.snapshot)
def take_snapshot(world: World) -> None:
    world.say(f"take a disk snapshot of {world.primary.name}")
    with world.primary.frozen():
        _keep_files(world)


@EVENTS.step(weight=1, when=lambda world: not world.snapshot)
def take_cold_copy(world: World) -> None:
    world.say(f"stop {world.primary.name}, copy its files, and start it")
    world.primary.stop()
    _keep_files(world)
    world.primary.start()


@EVENTS.step(weight=1.5, when=lambda world: world.snapshot)
@EVENTS.step(weight=4, when=lambda world: world.snapshot and world.lacks_last_backup(world.snapshot))
def go_on_from_snapshot(world: World) -> None:
    assert world.snapshot
    server, world.snapshot = world.snapshot, None
    _replace_primary(world, server)


@EVENTS.step(weight=3)
def recycle_wal(world: World) -> None:
    primary = world.primary
    world.say(f"recycle the WAL of {primary.name}")
    primary.switch_wal()
    primary.checkpoint()
    if world.running_standby:
        world.running_standby.catch_up(primary)
    current = primary.value("SELECT pg_walfile_name(pg_current_wal_insert_lsn())")

    def is_recycled() -> bool:
        # The summarizer holds on to WAL until it has read it, so one checkpoint may not be enough.
        primary.execute("CHECKPOINT")
        if world.archive.is_pushed:
            oracle.await_archiver(primary)
        segments = (primary.cluster.datadir / "pg_wal").glob("?" * len(current))
        return all(segment.name[8:] >= current[8:] for segment in segments)

    primary.execute("ALTER SYSTEM SET wal_keep_size = 0")
    primary.execute("SELECT pg_reload_conf()")
    wait_until(is_recycled, "the WAL to be recycled")
    primary.execute("ALTER SYSTEM RESET wal_keep_size")
    primary.execute("SELECT pg_reload_conf()")
    primary.advance()
    primary.wal_from = primary.position


@EVENTS.step(weight=2, when=lambda world: find_libfaketime())
def change_clock(world: World) -> None:
    """A wrong clock is put right, and a right one goes wrong. At times bbpipe runs on the same host."""
    server = _any_running(world)
    world.has_had_wrong_clock = True
    server.days_ahead = 0 if server.days_ahead else world.random.choice([365, 2, -2, -365])
    world.bbpipe_days_ahead = server.days_ahead if world.chance(0.3) else 0
    world.say(f"restart {server.name}; days ahead: {server.days_ahead} there, {world.bbpipe_days_ahead} for bbpipe")
    server.stop()
    server.start()


@EVENTS.step(weight=1.5, when=lambda world: not world.primary.has_checksums)
def turn_checksums_on(world: World) -> None:
    """A standby that is stopped at the time is forgotten."""
    servers = [world.primary]
    if world.running_standby:
        world.running_standby.catch_up(world.primary)
        servers.append(world.running_standby)
    world.say(f"turn page checksums on in {' and '.join(server.name for server in servers)}")
    for server in servers:
        server.stop()
        _enable_checksums(server)
    for server in servers:
        server.start()


def _any_running(world: World) -> Server:
    return world.running_standby if world.running_standby and world.chance(0.3) else world.primary


def _enable_checksums(server: Server) -> None:
    if not server.has_checksums:
        server.cluster.run("pg_checksums", "--enable", "--no-sync", "-D", server.cluster.datadir)
        server.has_checksums = True


def _keep_files(world: World) -> None:
    primary, folder = world.primary, world.new_folder("snapshot")
    copy_folder(primary.folder, folder)
    world.snapshot = world.new_server(
        folder, primary.past, has_checksums=primary.has_checksums, copied_at=primary.summaries_from
    )
    world.snapshot.wal_from = primary.wal_from


def _promote_standby(world: World) -> None:
    """The old primary has stopped. At times it is kept, so that someone can try to refresh it."""
    assert world.standby
    former, world.primary, world.standby = world.primary, world.standby, None
    world.primary.promote()
    if world.chance(0.4):
        world.standby = former
    else:
        former.remove()


def _replace_primary(world: World, server: Server) -> None:
    """The new primary is of an earlier state. It stays on its timeline, or takes one that may have been used."""
    if world.running_standby:
        stop_standby(world)
    lost_lsn, world.has_lost_history = world.primary.lsn(), True
    world.primary.remove()
    world.primary = server
    if world.chance(0.25):
        world.say(f"go on from {server.name}, on a new timeline")
        server.start_as_standby(None)
        server.promote()
    else:
        world.say(f"go on from {server.name}, on its timeline")
        server.start()
    _perhaps_write_past(world, lost_lsn)


def _perhaps_write_past(world: World, lsn: int) -> None:
    """Once the new primary has passed the LSNs of the lost one, they no longer show that anything was lost.

    Once it has recycled its WAL too, only its WAL summaries do.
    """
    if world.chance(0.8):
        WRITES.play(world)
        world.say("write WAL until the lost primary's LSN has been passed")
        while world.primary.lsn() <= lsn:
            world.primary.switch_wal()
        world.primary.checkpoint()
        if world.chance(0.5):
            recycle_wal(world)
