"""What is asked of the WAL archive: to recover to its end or to any moment, whatever state its old objects are in."""

from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

from histories import oracle, recovery_oracle
from histories.oracle import Fault, Kind, Report
from histories.places import overwrite
from histories.server import DATA, SEGMENT_BYTES, Moment, Rows, committed, format_lsn, parse_lsn
from histories.steps.archiving import archive_wal, note_pushed_wal
from histories.steps.copies import COPIES
from histories.world import Backup, Count, World


def recover(world: World) -> None:
    if world.chance(0.3):
        recover_to_the_end(world)
    else:
        recover_to_a_moment(world)


def recover_to_the_end(world: World) -> None:
    """The plain restore. At times the archive is behind the primary, and even behind the last backup."""
    if not world.archive.pasts or world.chance(0.8):
        archive_wal(world)
    elif world.archive.is_pushed:
        note_pushed_wal(world)
    check_plain_restore(world)


def check_plain_restore(world: World) -> None:
    folder, flushes = world.new_folder("recovered"), _flush_count(world)
    report = _restore(world, folder)
    if report["errors"]:
        recovery_oracle.check_refusal(world, report, recovery_oracle.excuses(world), folder)
        recovery_oracle.require_way_on(report)
    else:
        possible_rows = recovery_oracle.rows_with_all_that_is_stored(world, report)
        recovery_oracle.check_recovered(world, report, folder, possible_rows)
        world.tally[Count.PLAIN_RESTORES] += 1
    try:
        recovery_oracle.check_agreement(world, report)
    except Fault as fault:
        # Even an idle server writes WAL now and then, and a service that runs moves the archive's end with it.
        if fault.kind is not Kind.DISAGREEMENT or _flush_count(world) == flushes:
            raise
        world.say(f"    {fault.detail}, which is allowed: the service has stored more meanwhile")


def _flush_count(world: World) -> int:
    return world.witness.flush_count if world.witness else 0


def check_place(world: World) -> None:
    """Each backup restores, and without its archive the place as a whole gives the one that was taken last."""
    *earlier, last = world.backups
    for backup in earlier:
        oracle.check_backup(world, backup)
    if last.may_be_wrong:
        return
    if not world.has_sql_source:
        oracle.check_restored(world, last, oracle.restore(world, last, world.place))
        return
    folder = world.new_folder("restored")
    report = _restore(world, folder, "--no-wal-archive", backup=last)
    if report["errors"]:
        recovery_oracle.check_refusal(world, report, recovery_oracle.excuses_without_archive(world), folder)
        recovery_oracle.require_way_on(report)
        oracle.check_backup(world, last)
    elif (taken := recovery_oracle.backup_taken(world, report)) is not last:
        raise Fault(Kind.WRONG_BACKUP, f"the restore takes {taken.name}, not {last.name}")
    else:
        oracle.check_restored(world, last, folder)


def recover_to_a_moment(world: World) -> None:
    is_archived, primary = archive_wal(world), world.primary
    positions = earlier_positions(world)
    if not positions:
        check_plain_restore(world)
        return
    position = world.random.choice(positions)
    moment = primary.past[position - 1]
    # The archive may have another server's WAL at this moment's LSN, and none of this one's.
    is_disputed = world.has_lost_history and any(
        past[-1] not in primary.past and moment not in past for past in world.archive.pasts
    )
    if (world.chance(0.5) or is_disputed) and not world.has_had_wrong_clock:
        options, possible_rows = [f"--target-time={moment.time}"], _rows_at_time(primary.past, position)
    else:
        options, possible_rows = stop_at(moment), [moment.rows]
    if world.has_lost_history or world.has_had_wrong_clock:
        timeline = int(primary.value("SELECT pg_walfile_name(pg_current_wal_lsn())")[:8], 16)
        options.append(f"--target-timeline={timeline}")

    folder = world.new_folder("recovered")
    report = _restore(world, folder, *options)
    if report["errors"]:
        recovery_oracle.check_refusal(world, report, recovery_oracle.excuses(world, position), folder)
        return
    if is_disputed or not is_archived:
        possible_rows += recovery_oracle.rows_as_reported(world, report)
    recovery_oracle.check_recovered(world, report, folder, possible_rows)
    world.tally[Count.RECOVERIES] += 1


def earlier_positions(world: World) -> list[int]:
    """The positions in the primary's past that a recovery can be asked to stop at. The first third has few backups."""
    past = world.primary.past
    # A restored server's earlier moments are its backup's, whose last few it may not have been through.
    restored_at = max(position for position, moment in enumerate(past, 1) if not moment.lsn)
    later = range(max(restored_at, len(past) // 3) + 1, len(past))
    return [position for position in later if past[position - 1].lsn < past[-1].lsn]


def stop_at(moment: Moment) -> list[str]:
    return [f"--target-lsn={format_lsn(moment.lsn)}", "--target-exclusive"]


def _rows_at_time(past: Sequence[Moment], position: int) -> list[Rows]:
    """A time tells commits apart. A transaction that was prepared between two of them may be there or not."""
    tables = committed(past[position - 1].rows)
    sides = (reversed(past[:position]), past[position:])
    return [each.rows for side in sides for each in takewhile(lambda each: committed(each.rows) == tables, side)]


def restore_options(world: World, folder: Path, backup: Backup | None = None) -> list[str]:
    return [*world.check_options(backup), f"--tablespace-dir={folder}/spaces", "--set=io.readers=1"]


def _restore(world: World, folder: Path, *options: str, backup: Backup | None = None) -> Report:
    arguments = [*options, *restore_options(world, folder, backup)]
    return oracle.attempt(world, "restore", world.place, folder / DATA, *arguments)


def _has_old_objects(world: World) -> bool:
    return world.archive.is_pushed and len(world.backups) > 1 and world.backups[-1] in world.backups_that_reach()


@COPIES.step(weight=5, when=_has_old_objects)
def spoil_old_objects(world: World) -> None:
    """The plain restore needs nothing from before the last backup. The WAL stays spoiled, and a backup is mended."""
    archive_wal(world)
    last = world.backups[-1]
    first_needed = parse_lsn(last.lsns[0]) // SEGMENT_BYTES
    segments = world.place.folder.glob(f"bbpipe-wal/{world.primary.system_id()}/*/{'[0-9A-F]' * 24}")
    old = sorted(path for path in segments if int(path.name[16:], 16) < first_needed)
    for path in world.side_random.sample(old, min(len(old), 3)):
        _spoil(world, path)
    world.archive.spoiled.update(world.primary.past[: last.start_position])
    world.tally[Count.SPOILED] += 1

    unneeded = [backup for backup in world.backups if backup not in last.chain]
    if not (unneeded and world.chance(0.5)):
        check_plain_restore(world)
        return
    path = world.side_random.choice(sorted(Path(world.random.choice(unneeded).location).glob("ba[sc][ek]*")))
    content = path.read_bytes()
    _spoil(world, path)
    world.has_spoiled_backup = True
    check_plain_restore(world)
    world.say(f"mend {path}")
    overwrite(path, content)
    world.has_spoiled_backup = False


def _spoil(world: World, path: Path) -> None:
    content = path.read_bytes()
    ways = {"empty": b"", "cut": content[: len(content) // 2], "put rubbish in": b"\xa5" * len(content)}
    way = world.side_random.choice(list(ways))
    world.say(f"{way} {path}")
    overwrite(path, ways[way])
