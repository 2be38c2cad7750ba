"""Gets the primary's WAL into the archive, by its archive_command or by the service."""

import signal

from harness.waiting import wait_until
from histories import oracle
from histories.oracle import Fault, Kind
from histories.server import SEGMENT_BYTES, SEGMENT_HEADER_BYTES
from histories.world import World

FLUSHED = "SELECT count(*) FROM pg_stat_replication WHERE application_name = 'bbpipe' AND flush_lsn >= '{}'"
DROP_SLOT = "SELECT count(pg_drop_replication_slot(slot_name)) FROM pg_replication_slots WHERE slot_name = 'archive'"
SLOT_IN_USE = "SELECT count(*) FROM pg_replication_slots WHERE slot_name = 'archive' AND active"


def archive_wal(world: World) -> bool:
    """Archives all that is committed. Gives False if the service refused, as it may for a second history."""
    if not world.archive.is_pushed:
        return _run_service(world)
    world.say(f"finish a segment, and wait until {world.primary.name} has archived it")
    world.primary.switch_wal()
    note_pushed_wal(world)
    return True


def note_pushed_wal(world: World) -> None:
    """Waits until archive_command has taken each finished segment."""
    primary = world.primary
    flushed_lsn = int(primary.value("SELECT pg_current_wal_flush_lsn() - '0/0'"))
    oracle.await_archiver(primary)
    end_lsn = flushed_lsn - flushed_lsn % SEGMENT_BYTES + SEGMENT_HEADER_BYTES
    position = max(position for position, moment in enumerate(primary.past, 1) if moment.lsn <= end_lsn)
    world.archive.pasts.append(list(primary.past))
    world.archive.taken.update(primary.past[:position])
    world.note_stored(primary.past[:position])


def _run_service(world: World) -> bool:
    primary = world.primary
    primary.flush()
    world.archive.pasts.append(list(primary.past))
    flushed = FLUSHED.format(primary.value("SELECT pg_current_wal_flush_lsn()"))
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
    world.archive.taken.update(primary.past[primary.wal_from :])
    world.note_stored(primary.past)
    return True
