"""The steps of a history whose store has trouble: what befalls the archivers, and what is asked of bbpipe meanwhile."""

import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psycopg

from harness.waiting import wait_until
from histories import oracle, recovery_oracle, store_oracle
from histories.places import CLAIM, Trouble
from histories.server import DATA, Moment
from histories.steps import archiving, copies, events, recoveries, takeovers
from histories.steps.menu import Menu
from histories.world import Count, World

MISHAPS, JOBS, CALM_JOBS = Menu(), Menu(), Menu()
"""Mishaps and jobs come in trouble and without it."""
UNFIT_STEPS = frozenset({"go_back_to_a_moment", "go_back_to_a_backup", "move_to_a_clone"})
"""They abandon acknowledged WAL, which `expire` may then remove."""
MEETING_SECONDS = 3


def choose_trouble(world: World) -> Trouble | None:
    """None if the place can have none of those that are allowed. The kinds that it has had least come first."""
    allowed = [each for each in world.place.troubles if each.name not in world.omitted_steps]
    if not allowed:
        return None
    trouble = world.random.choice([each for each in allowed if each.name not in world.past_troubles] or allowed)
    faults = world.random.sample(trouble.faults, min(len(trouble.faults), world.random.choice([1, 1, 3])))
    return replace(trouble, faults=faults, share=world.random.choice([1, 1, 0.3]), spares_reads=world.chance(0.4))


def offer_wal(world: World) -> None:
    """Finishes some segments, and gives the archivers a while to meet the trouble with them."""
    primary, failed_before = world.primary, world.place.failed_requests
    count = world.random.randint(1, 3)
    world.say(f"finish {count} segments")
    for _ in range(count):
        primary.switch_wal()
    primary.flush()
    if world.trouble and world.trouble.spares_archivers:
        archiving.archive_wal(world)
        return
    lsn, failures = archiving.flushed_lsn(world), "SELECT failed_count FROM pg_stat_archiver"
    failures_before = primary.value(failures)

    def has_met_it() -> bool:
        has_failed = world.place.failed_requests > failed_before + 3 or primary.value(failures) > failures_before
        return has_failed or archiving.has_caught_up(world, lsn)

    with suppress(TimeoutError):
        wait_until(has_met_it, "the archivers", MEETING_SECONDS)


def _can_fail_over(world: World) -> bool:
    """The standby has all the WAL that the archive may lack."""
    standby = world.running_standby
    return bool(standby and standby.wal_from <= world.archive.end_in(world.primary.past))


MISHAPS.step(weight=5)(events.restart)
MISHAPS.step(weight=2, when=lambda world: not world.standby)(events.add_standby)


@MISHAPS.step(weight=5, when=_can_fail_over)
def fail_over(world: World) -> None:
    events.clean_failover(world)
    if world.standby:
        world.standby.remove()
        world.standby = None
    world.tally[Count.FAILOVERS] += 1


@MISHAPS.step(weight=2, when=lambda world: world.archive.is_pushed)
def kill_workers(world: World) -> None:
    assert world.offspring
    world.say("kill the workers of bbpipe-wal")
    for pid, title in world.offspring.titles().items():
        if title.startswith("bbpipe-wal: worker"):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
            world.tally[Count.KILLED] += 1


@MISHAPS.step(weight=3, when=lambda world: world.service)
def restart_service(world: World) -> None:
    archiving.stop_service(world, world.random.choice([signal.SIGTERM, signal.SIGKILL]))
    archiving.start_service(world)


def _can_recycle(world: World) -> bool:
    return not (world.trouble and world.archive.is_pushed)


@MISHAPS.step(weight=2.5, when=lambda world: world.service and _can_recycle(world))
def invalidate_slot(world: World) -> None:
    """Unless there is an archive_command too, this leaves a gap."""
    primary = world.primary
    archiving.stop_service(world, signal.SIGKILL)
    wait_until(lambda: not primary.value(archiving.SLOT_IN_USE), "the WAL sender to end")
    world.say("let the replication slot hold no WAL")
    primary.execute("ALTER SYSTEM SET max_slot_wal_keep_size = 0")
    primary.switch_wal()
    events.recycle_wal(world)
    primary.execute("ALTER SYSTEM RESET max_slot_wal_keep_size")
    primary.execute("SELECT pg_reload_conf()")
    world.tally[Count.LOST_SLOTS] += primary.value(
        "SELECT count(*) FROM pg_replication_slots WHERE wal_status = 'lost'"
    )
    archiving.start_service(world)


@JOBS.step(weight=4)
def back_up(world: World) -> None:
    try_backup(world, world.random.choice([copies.full_backup, copies.backup_on_latest]))


@JOBS.step(weight=4, when=lambda world: not world.trouble)
@CALM_JOBS.step(weight=2)
def back_up_into_trouble(world: World) -> None:
    """The trouble begins once the backup has claimed its folder."""
    trouble, known, has_ended = choose_trouble(world), set(world.place.names()), threading.Event()

    def strike() -> None:
        while trouble and not has_ended.wait(0.05):
            if any(name.endswith(CLAIM) for name in set(world.place.names()) - known):
                world.begin_trouble(trouble)
                return

    striker = threading.Thread(target=strike)
    striker.start()
    try:
        with world.impatient():
            back_up(world)
    finally:
        has_ended.set()
        striker.join()


def try_backup(world: World, take: Callable[[World], None]) -> None:
    count = len(world.backups)
    with store_oracle.excusing_refusal(world):
        take(world)
    world.has_failed_backup = len(world.backups) == count
    if not world.has_failed_backup:
        store_oracle.check_stored(world, world.backups[-1])
        if world.keys.for_backups and world.keys.last_plain_segment is None:
            world.keys.last_plain_segment = world.primary.value("SELECT pg_walfile_name(pg_current_wal_insert_lsn())")
        if world.trouble:
            world.troubled_backups.append(world.backups[-1])
        return
    # If only the answers were lost, the backup is whole. The model cannot tell its rows, so it has to go.
    for name in store_oracle.finished_backups(world) - {backup.name for backup in world.backups}:
        world.say(f"    remove {name}, which is finished all the same")
        for each in world.place.names(f"{name}/"):
            world.place.remove(each)


@JOBS.step(weight=0.5)
@JOBS.step(weight=6, when=lambda world: len(world.full_backups) > 1)
@CALM_JOBS.step(weight=4, when=lambda world: len(world.full_backups) > 1)
def expire(world: World) -> None:
    store_oracle.check_promises(world)
    removed = []
    with store_oracle.excusing_refusal(world):
        removed = oracle.run(world, "expire", world.place, "--keep=1")["removed"]
    store_oracle.note_expiry(world, 1, removed)


def _leads_to_the_present(world: World) -> bool:
    """The archive has no gap after some backup, and will get none, since the primary has all the WAL that it lacks."""
    return bool(world.backups_that_reach()) and world.primary.wal_from <= world.archive.end_in(world.primary.past)


@JOBS.step(weight=2, when=lambda world: world.trouble and _leads_to_the_present(world))
def restore_in_trouble(world: World) -> None:
    folder = world.new_folder("recovered")
    with store_oracle.excusing_refusal(world):
        report = oracle.run(world, "restore", world.place, folder / DATA, *recoveries.restore_options(world, folder))
        _recover_despite_trouble(world, folder, report)


@CALM_JOBS.step(weight=3, when=lambda world: world.backups_that_reach())
def recover_into_trouble(world: World) -> None:
    """The trouble begins between the restore and the server's start."""
    folder = world.new_folder("recovered")
    with world.impatient():
        report = oracle.run(world, "restore", world.place, folder / DATA, *recoveries.restore_options(world, folder))
    if trouble := choose_trouble(world):
        world.begin_trouble(trouble)
    _recover_despite_trouble(world, folder, report)


def _recover_despite_trouble(world: World, folder: Path, report: oracle.Report) -> None:
    """The server may stop, and then goes on once the trouble is over. It may not open with less than is stored."""
    possible_rows = recovery_oracle.rows_with_all_that_is_stored(world, report)
    copy = world.new_server(folder, [Moment({})], has_checksums=False, copied_at=0)
    world.say(f"start {copy.name}")
    with oracle.as_bad_copy(copy):
        try:
            copy.start()
        except (RuntimeError, psycopg.OperationalError):
            copy.stop("immediate")
            world.say("    it has stopped")
            world.end_trouble()
            copy.start()
        oracle.match_rows(world, copy, possible_rows)
    copy.remove()
    world.tally[Count.TROUBLED_RECOVERIES] += 1


CALM_JOBS.step(weight=1)(recoveries.recover_to_a_moment)
CALM_JOBS.step(weight=2, when=takeovers.is_orderly)(takeovers.take_over)
CALM_JOBS.step(weight=1, when=takeovers.is_orderly)(takeovers.feed_standby)


def change_keys(world: World) -> None:
    """The backup job gets a new key, which may be its first. The archivers are told too, or must learn of it."""
    keys, tells_archivers = world.keys, world.chance(0.4)
    world.say(f"give a new key to the backup job{' and to the archivers' if tells_archivers else ' alone'}")
    keys.add(world.home / f"key{world.new_number()}", tells_archivers=tells_archivers)
    if world.fed_standby:
        world.fed_standby.remove()
        world.fed_standby = None
    if tells_archivers:
        for server in filter(None, (world.primary, world.standby)) if world.archive.is_pushed else ():
            archiving.set_archive_command(world, server)
        if world.service:
            restart_service(world)
    back_up(world)
    world.tally[Count.KEY_CHANGES] += 1


def stop_everything(world: World) -> None:
    """At times the store has trouble, and a backlog is waiting for it."""
    if world.chance(0.4) and (trouble := choose_trouble(world)):
        world.begin_trouble(trouble)
        offer_wal(world)
    for server in world.servers:
        if server.is_running:
            world.say(f"shut {server.name} down")
            oracle.shut_down(server)
    if world.service:
        archiving.stop_service(world, signal.SIGTERM)
