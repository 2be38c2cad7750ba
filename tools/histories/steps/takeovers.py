"""Copies that take over from the primary and archive on, and standbys that are fed from the archive."""

import time
from collections.abc import Sequence
from pathlib import Path

import psycopg

from harness.waiting import wait_until
from histories import oracle, recovery_oracle
from histories.server import DATA, SEGMENT_BYTES, TABLESPACE, Moment, Rows, Server, format_lsn
from histories.steps.archiving import archive_wal, note_pushed_wal
from histories.steps.copies import COPIES, full_backup, some_connections
from histories.steps.events import stop_standby
from histories.steps.menu import Menu
from histories.steps.recoveries import check_plain_restore, earlier_positions, stop_at
from histories.steps.writes import WRITES, add_rows
from histories.world import Count, World

TAKEOVERS = Menu()
MOST_PROMOTIONS = 5


def _is_pushed(world: World) -> bool:
    return world.archive.is_pushed


def is_orderly(world: World) -> bool:
    """Whether nothing but a gap could make a recovery refuse. A new backup gets past that."""
    return world.has_sql_source and recovery_oracle.excuses(world).keys() <= {"wal-gap", "unreachable", "wal-damaged"}


@COPIES.step(weight=2, when=is_orderly)
@COPIES.step(weight=9, when=lambda world: _is_pushed(world) and is_orderly(world))
def take_over(world: World) -> None:
    if world.running_standby:
        stop_standby(world)
    _archive_since_a_backup(world)
    TAKEOVERS.play(world)
    add_rows(world)
    # The new primary's WAL must get into the archive beside that of all the earlier ones.
    archive_wal(world)
    world.tally[Count.TAKEOVERS] += 1
    if world.chance(0.4):
        check_plain_restore(world)


@COPIES.step(weight=1, when=is_orderly)
@COPIES.step(weight=3, when=lambda world: _is_pushed(world) and is_orderly(world))
@COPIES.step(weight=4, when=lambda world: world.fed_standby and is_orderly(world))
def feed_standby(world: World) -> None:
    """It has no primary to stream from, and was down during whatever has happened since it was last fed."""
    primary = world.primary
    _archive_since_a_backup(world)
    standby = _fed_standby(world)
    with oracle.as_bad_copy(standby):
        standby.start()
        WRITES.play(world)
        primary.switch_wal()
        standby.past = list(primary.past)
        archive_wal(world)
        lsn = format_lsn(standby.past[-1].lsn // SEGMENT_BYTES * SEGMENT_BYTES)
        replayed = f"SELECT pg_last_wal_replay_lsn() >= '{lsn}'"
        wait_until(lambda: standby.value(replayed), f"{standby.name} to replay up to {lsn}", 30)
        oracle.match_rows(world, standby, [primary.rows])
    standby.stop(world.random.choice(["fast", "immediate"]))
    world.tally[Count.FED] += 1


@TAKEOVERS.step(weight=3)
def restore_lost_host(world: World) -> None:
    past, possible_rows = _lose_host(world)
    _go_on(world, _restore(world, world.new_folder("server"), "--replace"), past, possible_rows)


@TAKEOVERS.step(weight=2)
@TAKEOVERS.step(weight=4, when=lambda world: world.fed_standby)
def promote_fed_standby(world: World) -> None:
    standby, world.fed_standby = _fed_standby(world), None
    past, possible_rows = _lose_host(world)
    _go_on(world, standby, past, possible_rows)
    world.tally[Count.FED] += 1


@TAKEOVERS.step(weight=2)
def restore_over_crashed_primary(world: World) -> None:
    """Its pg_wal has survived, so the commits that were never archived must come back too."""
    primary = world.primary
    WRITES.play(world, times=2)
    primary.flush()
    _crash(world)
    _go_on(world, _restore(world, primary.folder, "--replace", "--delta"), primary.past, [primary.rows])


@TAKEOVERS.step(weight=3, when=lambda world: _is_pushed(world) and _positions_to_go_back_to(world))
def go_back_to_a_moment(world: World) -> None:
    past = world.primary.past[: world.random.choice(_positions_to_go_back_to(world))]
    _retire(world)
    server = _restore(world, world.new_folder("server"), "--replace", *stop_at(past[-1]))
    _go_on(world, server, past, [past[-1].rows])


@TAKEOVERS.step(weight=1.5, when=_is_pushed)
def go_back_to_a_backup(world: World) -> None:
    backup = world.random.choice(world.backups_that_reach())
    _retire(world)
    server = _restore(world, world.new_folder("server"), "--replace", location=backup.location)
    # A moment without an LSN marks that the last few before it may not have happened to this server.
    past = [*backup.past, Moment(backup.possible_rows[0])]
    _go_on(world, server, past, backup.possible_rows)


@TAKEOVERS.step(weight=2, when=_is_pushed)
def move_to_a_clone(world: World) -> None:
    primary, folder = world.primary, world.new_folder("server")
    options = [some_connections(world)] if world.chance(0.3) else []
    mapping = world.tablespace_options(primary.folder / TABLESPACE, folder)
    oracle.run(world, "clone", primary.cluster.dsn, folder / DATA, "--replace", *options, *mapping)
    _retire(world)
    server = world.new_server(folder, [], has_checksums=primary.has_checksums, copied_at=0)
    _go_on(world, server, primary.past, [primary.rows])


def _archive_since_a_backup(world: World) -> None:
    archive_wal(world)
    if not world.backups_that_reach():
        full_backup(world)
        archive_wal(world)


def _positions_to_go_back_to(world: World) -> list[int]:
    return [position for position in earlier_positions(world) if world.backups_that_reach(position)]


def _fed_standby(world: World) -> Server:
    """The one that there is, if the archive still leads from it to the primary. Otherwise a new one."""
    standby, primary = world.fed_standby, world.primary
    if standby and primary.descends_from(standby.past[-1]):
        is_kept = any(backup.start_position <= standby.position for backup in world.backups_that_reach())
        if is_kept:
            world.say(f"bring back {standby.name}, which is fed from the archive")
            return standby
    if standby:
        standby.remove()
    world.fed_standby = _restore(world, world.new_folder("fed"), "--standby")
    return world.fed_standby


def _crash(world: World) -> None:
    if world.archive.is_pushed:
        note_pushed_wal(world)
    world.say(f"crash {world.primary.name}")
    world.primary.stop("immediate")


def _lose_host(world: World) -> tuple[list[Moment], list[Rows]]:
    """Gives the past that the archive surely has, and the rows that its end may have."""
    primary = world.primary
    WRITES.play(world, times=world.random.randint(0, 3))
    _crash(world)
    primary.remove()
    end = world.archive.end_in(primary.past)
    return primary.past[:end], [moment.rows for moment in primary.past[end - 1 :]]


def _retire(world: World) -> None:
    """A primary that is shut down archives one more segment."""
    if world.chance(0.5):
        _crash(world)
    else:
        world.say(f"shut {world.primary.name} down")
        world.primary.stop()
    world.primary.remove()
    # The end of a recovery is stored in whole seconds, and must be seen to come after this server's last commit.
    time.sleep(1 - time.time() % 1)


def _restore(world: World, folder: Path, *options: str, location: str | None = None) -> Server:
    """Gives a server that has not been started, and whose past is not known yet."""
    location, mapping = location or str(world.place), []
    if world.has_tablespace:
        # Which path there is to move depends on the backup that will be taken.
        trial = world.new_folder("trial")
        anywhere = [*(each for each in options if each != "--delta"), f"--tablespace-dir={trial}/spaces"]
        plan = oracle.run(world, "restore", location, trial / DATA, *anywhere, "--dry-run")
        mapping = world.tablespace_options(recovery_oracle.backup_taken(world, plan).tablespace, folder)
    report = oracle.run(world, "restore", location, folder / DATA, *options, *mapping, "--set=io.readers=1")
    has_checksums = recovery_oracle.backup_taken(world, report).has_checksums
    return world.new_server(folder, [], has_checksums=has_checksums, copied_at=0)


def _promote(world: World, standby: Server) -> None:
    """A signal that comes just after an unfinished segment was withheld stops the server, which says to try again."""
    for _ in range(MOST_PROMOTIONS - 1):
        known = len(standby.cluster.log())
        try:
            standby.promote()
        except psycopg.OperationalError:
            standby.stop("immediate")
            if "start it, and promote it again" not in standby.cluster.log()[known:]:
                raise
            world.say(f"{standby.name} has stopped, so start it and promote it again")
            standby.start()
            # A server opens just as it asks for that segment, so a signal at once is likely to meet the same moment.
            time.sleep(world.side_random.uniform(0.2, 0.4))
        else:
            return
    standby.promote()


def _go_on(world: World, server: Server, past: Sequence[Moment], possible_rows: Sequence[Rows]) -> None:
    """Makes it the primary. It has been through `past`, and perhaps a little further."""
    world.say(f"go on from {server.name}")
    server.past = list(past)
    with oracle.as_bad_copy(server):
        server.start()
        if server.is_standby:
            _promote(world, server)
        rows = oracle.match_rows(world, server, possible_rows)
    server.past = list(past)
    server.advance(rows)
    server.wal_from = len(past)
    server.checkpoint_at = server.summaries_from = server.position
    world.primary = server
    # A standby that stopped at the last of those moments may have got a record more than the new primary has.
    for standby in filter(None, (world.standby, world.fed_standby)):
        if standby.past[-1] is past[-1]:
            standby.past.append(Moment(standby.rows))
