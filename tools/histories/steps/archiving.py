"""Gets the primary's WAL into the archive, by its archive_command or by the service."""

import signal
import subprocess

from harness.archiving import WAL_PROGRAM, pushing_to
from harness.command import Result
from harness.waiting import wait_until
from histories import oracle
from histories.oracle import Fault, Kind
from histories.server import SEGMENT_BYTES, SEGMENT_HEADER_BYTES, Server
from histories.world import Count, Service, World

FLUSHED = "SELECT count(*) FROM pg_stat_replication WHERE application_name = 'bbpipe' AND flush_lsn >= '{}'"
DROP_SLOT = "SELECT count(pg_drop_replication_slot(slot_name)) FROM pg_replication_slots WHERE slot_name = 'archive'"
SLOT_IN_USE = "SELECT count(*) FROM pg_replication_slots WHERE slot_name = 'archive' AND active"


def set_archive_command(world: World, server: Server) -> None:
    options = [*world.keys.for_archivers, *world.place.impatience]
    beside = world.program.with_name(WAL_PROGRAM)
    settings = pushing_to(
        world.place, *options, mode=world.archive.mode, program=beside if beside.exists() else WAL_PROGRAM
    )
    if world.witness:
        settings["archive_command"] = world.witness.watching(settings["archive_command"])
    server.cluster.configure(settings)
    if server.is_running:
        server.execute("SELECT pg_reload_conf()")


def archive_wal(world: World) -> bool:
    """Archives all that is committed. Gives False if the service refused, as it may for a second history."""
    if not (world.archive.is_pushed or world.archive.is_streamed):
        return _run_service(world)
    if world.archive.is_pushed:
        world.say(f"finish a segment, and wait until {world.primary.name} has archived it")
        world.primary.switch_wal()
        note_pushed_wal(world)
    if world.archive.is_streamed:
        _await_service(world)
    return True


def flushed_lsn(world: World) -> str:
    return str(world.primary.value("SELECT pg_current_wal_flush_lsn()::text"))


def has_caught_up(world: World, lsn: str) -> bool:
    """Whether no segment waits for archive_command, and a service that runs has flushed up to there."""
    if world.archive.is_pushed and world.primary.has_backlog:
        return False
    return not world.service or bool(world.primary.value(FLUSHED.format(lsn)))


def note_pushed_wal(world: World) -> None:
    """Waits until archive_command has taken each finished segment."""
    primary = world.primary
    lsn = int(primary.value("SELECT pg_current_wal_flush_lsn() - '0/0'"))
    oracle.await_archiver(primary)
    end_lsn = lsn - lsn % SEGMENT_BYTES + SEGMENT_HEADER_BYTES
    position = max(position for position, moment in enumerate(primary.past, 1) if moment.lsn <= end_lsn)
    world.archive.pasts.append(list(primary.past))
    world.archive.taken.update(primary.past[:position])
    world.note_stored(primary.past[:position])


def _run_service(world: World) -> bool:
    primary = world.primary
    primary.flush()
    world.archive.pasts.append(list(primary.past))
    flushed = FLUSHED.format(flushed_lsn(world))
    options = ["--slot=archive", "--set=archive.partial_seconds=0.02"]
    with world.start_bbpipe("archive", primary.cluster.dsn, world.place, *options) as running:
        wait_until(lambda: running.process.poll() is not None or primary.value(flushed), "the service to catch up")
        running.send_signal(signal.SIGTERM)
        result = running.wait()
    wait_until(lambda: not primary.value(SLOT_IN_USE), "the WAL sender to end")
    primary.value(DROP_SLOT)
    for line in result.stderr.splitlines():
        world.say(f"    {line}")
    if result.returncode == 3 and "two servers" in result.stderr and world.has_lost_history:
        return False
    if result.returncode:
        raise Fault(Kind.REFUSAL, f"exit code {result.returncode}: {result.stderr}")
    _note_streamed_wal(world)
    return True


def _note_streamed_wal(world: World) -> None:
    """The service goes on from the archive's end, even if the server has WAL from before the archive's start."""
    primary = world.primary
    world.archive.taken.update(primary.past[max(primary.wal_from, world.archive.end_in(primary.past)) :])
    world.note_stored(primary.past)


def start_service(world: World) -> None:
    assert world.witness
    options = ["--slot=archive", "--set=archive.partial_seconds=0.3"]
    earlier_flushes = world.witness.flush_count
    with world.impatient():
        running = world.start_bbpipe("archive", world.witness.dsn, world.place, *options)
    world.service = Service(world.cleanup.enter_context(running), earlier_flushes)


def stop_service(world: World, number: signal.Signals) -> None:
    _restart_if_ended(world)
    assert world.service
    running, world.service = world.service.running, None
    world.say(f"send {number.name} to the service")
    running.send_signal(number)
    try:
        result = running.wait(oracle.PATIENCE_SECONDS)
    except subprocess.TimeoutExpired:
        raise Fault(Kind.CRASH, f"the service does not stop\n{running.stderr}") from None
    world.tally[Count.KILLED] += number == signal.SIGKILL
    _note_end(world, result)


def _restart_if_ended(world: World) -> None:
    """As its systemd unit does. The service may give up with exit code 1, and only before it has stored anything."""
    assert world.service and world.witness
    if world.service.running.process.poll() is None:
        return
    result = world.service.running.wait()
    _note_end(world, result)
    if result.returncode != 1 or world.witness.flush_count > world.service.earlier_flushes:
        raise Fault(Kind.JAM, f"the service has ended with exit code {result.returncode}\n{result.stderr[-2000:]}")
    start_service(world)


def _note_end(world: World, result: Result) -> None:
    for line in result.stderr.splitlines()[-12:]:
        world.say(f"    the service said: {line}")
    oracle.require_no_traceback("the service's output", result.stderr)


def _await_service(world: World) -> None:
    primary = world.primary
    world.say("wait until the service has flushed all")
    primary.flush()
    world.archive.pasts.append(list(primary.past))
    lsn = flushed_lsn(world)

    def is_done() -> bool:
        _restart_if_ended(world)
        return bool(primary.value(FLUSHED.format(lsn)))

    try:
        wait_until(is_done, "the service", oracle.PATIENCE_SECONDS)
    except TimeoutError:
        assert world.service
        raise Fault(Kind.JAM, f"the service does not catch up\n{world.service.running.stderr[-2000:]}") from None
    _note_streamed_wal(world)
