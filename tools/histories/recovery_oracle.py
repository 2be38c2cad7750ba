"""What a recovery from the place must bring back, when it may refuse, and what `status` and `list` must say of it."""

import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path

from harness.account import make_server_dir
from histories import oracle
from histories.oracle import Fault, Kind, Report
from histories.places import WAL_FOLDER
from histories.server import DATA, Moment, Rows, parse_lsn
from histories.world import Backup, Count, World

Excuses = Mapping[str, str]
"""For the code of each finding that may refuse a recovery, what in the history makes that right."""

_OF_THE_ANSWER = ("backup", "timeline", "lsn", "last_commit")
_NOT_FOR_LIST = {"old-timeline"}
_NOTICES = {"old-timeline", "archive-behind", "backup-passed-over"}
_MOST_CHOICES_TRIED = 2


def excuses(world: World, position: int | None = None) -> Excuses:
    """For a recovery to that position in the primary's past, or else to the archive's end."""
    found: dict[str, str] = {}
    if not world.backups_that_reach(position):
        codes = ["wal-gap", "unreachable", *(["wal-damaged"] if world.archive.spoiled else [])]
        found |= dict.fromkeys(codes, "the archive may lack WAL since each backup before the target")
    if world.has_lost_history:
        codes = ["rival-timeline", "rival-backup", "foreign-wal", "wal-gap", "unreachable"]
        found |= dict.fromkeys(codes, "the place may hold two histories")
    if world.has_had_wrong_clock and world.backups and world.backups[-1].end not in world.archive.taken:
        codes = ["foreign-wal", "wal-gap"]
        found |= dict.fromkeys(codes, "a backup that is ahead of the archive may seem older than its last commit")
    promoted = {backup.timeline for backup in world.backups} - {1}
    stored = {Path(name).name for name in world.place.names(WAL_FOLDER)}
    if not world.archive.is_pushed and not all(f"{each:08X}.history" in stored for each in promoted):
        found["rival-timeline"] = "a promoted server was backed up before the service had archived anything of it"
    if world.days_passed and any(name.endswith(".history") for name in stored):
        found["rival-timeline"] = "the files' clock has stood still, so a timeline seems to have begun long ago"
    if any(backup.is_doubtful for backup in world.backups):
        found["may-lack-rows"] = "a parent was accepted without evidence"
    if world.former_backups and not world.backups:
        found["other-cluster"] = "the upgraded cluster has WAL and no backup"
    return found


def excuses_without_archive(world: World) -> Excuses:
    *earlier, last = (parse_lsn(backup.lsns[1]) for backup in world.backups)
    return {"rival-backup": "an earlier backup ends at a later LSN"} if max(earlier, default=0) > last else {}


def check_refusal(world: World, report: Report, allowed: Excuses, folder: Path, earlier: Collection[str] = ()) -> None:
    """It has an excuse, it has copied nothing, and the commands that it prints work.

    Such a command may be refused in turn, but not over a finding that it answers. Those are in `earlier`.
    """
    for error in report["errors"]:
        world.say(f"    {error['code']}: {error['message']}")
        if error["code"] in earlier:
            raise Fault(Kind.DEAD_END, f"a command that was printed is refused again: {error['message']}")
        if error["code"] not in allowed:
            raise Fault(Kind.REFUSAL, f"{error['code']}: {error['message']}")
        world.say(f"    which is allowed: {allowed[error['code']]}")
    if (folder / DATA).exists():
        raise Fault(Kind.BAD_COPY, f"the restore that refused has left {folder.name}/{DATA}")
    world.tally[Count.REFUSALS] += 1

    choices = [(error["code"], choice) for error in report["errors"] for choice in error["choices"]]
    # The seed's later steps must not depend on how many choices there are.
    tried = world.side_random.sample(choices, min(len(choices), 1 if earlier else _MOST_CHOICES_TRIED))
    for code, choice in tried:
        make_server_dir(folder)
        answer = oracle.try_choice(world, choice)
        if answer["errors"]:
            check_refusal(world, answer, allowed, folder, [*earlier, code])
        else:
            check_recovered(world, answer, folder, rows_as_reported(world, answer))
            world.tally[Count.WAYS_ON] += 1


def require_way_on(report: Report) -> None:
    for error in report["errors"]:
        if not error["choices"]:
            raise Fault(Kind.DEAD_END, f"no command is printed for: {error['message']}")


def check_recovered(world: World, report: Report, folder: Path, possible_rows: Sequence[Rows]) -> None:
    """Only a backup whose doubt the user has accepted may give wrong rows."""
    if backup_taken(world, report).may_be_wrong and "may-lack-rows" in _codes(report):
        shutil.rmtree(folder)
    else:
        oracle.check_copy(world, folder, possible_rows)


def backup_taken(world: World, report: Report) -> Backup:
    location = (report["recovery"] or report)["backup"]
    for backup in world.all_backups:
        if backup.location == location:
            return backup
    raise Fault(Kind.WRONG_BACKUP, f"the restore takes {location}, which is no finished backup")


def rows_with_all_that_is_stored(world: World, report: Report) -> list[Rows]:
    """What the plain restore may give: no less than the last commit that a backup or the archive has taken."""
    if world.has_lost_history and world.has_had_wrong_clock:
        # Only time tells which of two histories is the one in use.
        return rows_as_reported(world, report)
    newest = world.newest_stored
    return [each.rows for past in _known_pasts(world) if newest in past for each in past[past.index(newest) :]]


def rows_as_reported(world: World, report: Report) -> list[Rows]:
    """What some server had at the LSN where the report says that recovery stops."""
    backup = backup_taken(world, report)
    lsn = parse_lsn(report["recovery"]["lsn"] if report["recovery"] else backup.lsns[1])
    possible = list(backup.possible_rows) if lsn <= parse_lsn(backup.lsns[1]) else []
    for past in _known_pasts(world):
        for before, after in pairwise([*past, past[-1]]):
            if before.lsn <= lsn and (lsn <= after.lsn or after is before):
                possible += [before.rows, after.rows]
    if not possible:
        raise Fault(Kind.BAD_COPY, f"no server has been at {report['recovery']['lsn']}")
    return possible


def _known_pasts(world: World) -> Iterator[Sequence[Moment]]:
    yield world.primary.past
    yield from world.archive.pasts
    yield from (backup.past for backup in world.backups)


def check_agreement(world: World, restored: Report) -> None:
    """`status` and `list` give the answer that the plain restore has given, which `restored` reports."""
    # The times of the files have not moved on with the clocks.
    ages = [f"--max-age={world.days_passed + 1}d"] if world.days_passed else []
    status = oracle.result_of(world, world.words_for("status", world.place, *ages)).report
    if status["ok"] and restored["errors"]:
        raise Fault(Kind.DISAGREEMENT, f"status is well, but restore says: {restored['errors'][0]['message']}")
    if not status["ok"] and _has_nothing_to_report(world):
        raise Fault(Kind.FALSE_ALARM, f"status says: {status}")

    clusters = oracle.result_of(world, world.words_for("list", world.place, "--wal")).report
    listed = [each for each in clusters if not each["successor"]]
    codes = _codes(restored)
    _require_same_answer("status", status["clusters"], restored, codes)
    # `expire` may have left no WAL, and `list --wal` speaks only of archives.
    if listed or restored["recovery"]:
        _require_same_answer("list", listed, restored, codes - _NOT_FOR_LIST)
    world.tally[Count.AGREEMENTS] += 1


def _require_same_answer(command: str, clusters: Sequence[Report], restored: Report, codes: set[str]) -> None:
    """A restore is of one cluster, and the others speak of each. One that refuses gives only its causes."""
    said: list[tuple[set[str], dict[str, object] | None]]
    if restored["errors"]:
        said = [(_codes(each) - _NOTICES, None) for each in clusters]
    else:
        said = [(_codes(each), _answer(each)) for each in clusters]
    if (wanted := (codes, None if restored["errors"] else _answer(restored))) not in said:
        raise Fault(Kind.DISAGREEMENT, f"{command} says {said}, and restore {wanted}")


def _has_nothing_to_report(world: World) -> bool:
    """The last backup is sound, and the archive goes on from it to the primary's present."""
    if excuses(world) or world.has_had_wrong_clock or world.has_spoiled_backup or world.has_failed_backup:
        return False
    return world.backups[-1] in world.backups_that_reach() and world.primary.past[-1] in world.archive.taken


def _codes(report: Report) -> set[str]:
    return {finding["code"] for finding in report["findings"]}


def _answer(report: Report) -> dict[str, object] | None:
    """A restore that the archive has no part in reports the backup's own end."""
    if recovery := report["recovery"]:
        return {name: recovery[name] for name in _OF_THE_ANSWER}
    if report.get("end_lsn"):
        return {
            "backup": report["backup"],
            "timeline": report["timeline"],
            "lsn": report["end_lsn"],
            "last_commit": None,
        }
    return None
