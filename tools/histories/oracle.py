"""What bbpipe must do, and what it may. It is judged by PostgreSQL and the model, never by its own checks."""

import os
import shlex
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from enum import Enum
from pathlib import Path
from typing import Any

import psycopg

from harness.command import Result, Running
from harness.waiting import wait_until
from histories.places import WAL_FOLDER
from histories.server import DATA, PREPARED, Moment, Rows, Server, Table, committed, table_prepared_by
from histories.world import Backup, Count, World

Report = dict[str, Any]
"""What a command prints with --json."""

COMMAND_SECONDS = 120
PATIENCE_SECONDS = 45
"""How long to wait for what should take seconds. It allows for a loaded machine."""


class Kind(Enum):
    BAD_COPY = "bad copy"
    BAD_LINEAGE = "bad copy, built on what is no ancestor"
    REFUSAL = "refused for no reason"
    NEEDLESS_FULL = "full backup for no reason"
    NEEDLESS_READ = "compared for no reason"
    WRONG_BACKUP = "wrong backup chosen"
    DEAD_END = "refused with no way on"
    DISAGREEMENT = "commands disagree"
    FALSE_ALARM = "alarm for no reason"
    JAM = "archiving has stopped"
    SPOILED_ARCHIVE = "a separate copy archives"
    LOST = "acknowledged, but not stored"
    PLAIN_TEXT = "stored in plain text"
    HELD_UP = "a shutdown is held up"
    LEFT_OVER = "a process is left"
    CRASH = "crash or hang"


class Fault(Exception):
    """bbpipe has broken a promise."""

    def __init__(self, kind: Kind, detail: str) -> None:
        super().__init__(f"{kind.value}: {detail}")
        self.kind = kind
        self.detail = detail


class Refusal(Fault):
    def __init__(self, detail: str, exit_code: int) -> None:
        super().__init__(Kind.REFUSAL, detail)
        self.exit_code = exit_code


def run(world: World, command: str, *args: object) -> Report:
    """Runs a command that has no reason to fail."""
    report = unless_refused(world, attempt(world, command, *args), reasons=[])
    assert report is not None
    return report


def attempt(world: World, command: str, *args: object) -> Report:
    """Runs a command that may be refused."""
    return _report_in(world, result_of(world, world.words_for(command, *args)))


def result_of(world: World, words: Sequence[str]) -> Result:
    try:
        return _without_crash(world.run_command(words, COMMAND_SECONDS))
    except subprocess.TimeoutExpired:
        raise Fault(Kind.CRASH, f"no end after {COMMAND_SECONDS} s") from None


def ended(running: Running) -> Result:
    try:
        return _without_crash(running.wait(COMMAND_SECONDS))
    except subprocess.TimeoutExpired:
        raise Fault(Kind.CRASH, f"no end after {COMMAND_SECONDS} s\n{running.stderr}") from None


def _without_crash(result: Result) -> Result:
    if result.returncode not in (0, 1, 2, 3):
        raise Fault(Kind.CRASH, f"exit code {result.returncode}\n{result.stderr}")
    require_no_traceback("its output", result.stderr + result.stdout)
    return result


def require_no_traceback(where: str, said: str) -> None:
    for sign in ("Traceback (most recent", "internal error"):
        if sign in said:
            raise Fault(Kind.CRASH, f"{where} has a traceback\n{said[max(0, said.index(sign) - 300) :][:5000]}")


def shut_down(server: Server) -> None:
    """No archiver holds up a fast shutdown."""
    os.kill(server.cluster.pid, signal.SIGINT)
    try:
        wait_until(lambda: not server.cluster.is_alive, "the shutdown", PATIENCE_SECONDS)
    except TimeoutError:
        raise Fault(Kind.HELD_UP, f"{server.name} still runs\n{log_end(server)}") from None
    server.stop()


def finished(world: World, running: Running) -> Report:
    return _report_in(world, ended(running))


def _report_in(world: World, result: Result) -> Report:
    """It must have errors if and only if the command failed."""
    report: Report = result.report
    for warning in report.get("warnings", []):
        world.say(f"    warning: {warning['message']}")
    if bool(result.returncode) != bool(report.get("errors")):
        raise Fault(Kind.CRASH, f"exit code {result.returncode} with the errors {report.get('errors')}")
    return report | {"exit_code": result.returncode}


def outcome(world: World, running: Running, reasons: Sequence[str]) -> Report | None:
    """Waits for a command. Gives None if it refused, which it may only if the history has given it `reasons`."""
    return unless_refused(world, finished(world, running), reasons)


def unless_refused(world: World, report: Report, reasons: Sequence[str]) -> Report | None:
    if not report.get("errors"):
        return report
    refusal = report["errors"][0]["message"]
    if not reasons:
        raise Refusal(refusal, report["exit_code"])
    world.say(f"    {refusal}")
    world.say(f"    which is allowed: {'; '.join(reasons)}")
    world.tally[Count.REFUSALS] += 1
    return None


def try_choice(world: World, choice: Report) -> Report:
    """Runs a command that a refusal has printed, just as it is."""
    world.say(f"try what it has printed, to {choice['outcome']}")
    return _report_in(world, result_of(world, shlex.split(choice["command"])[1:]))


def reasons_not_to_build_on(source: Server, start_position: int, end: Moment, has_checksums: bool) -> list[str]:
    """Why the source may be unable to bring up to date a backup or a standby that spans that time."""
    reasons = []
    if not source.descends_from(end):
        reasons.append("the source has taken another way")
    if start_position < source.summaries_from:
        reasons.append("the source's WAL summaries do not reach back so far")
    if has_checksums != source.has_checksums:
        reasons.append("the page checksum setting differs")
    return reasons


def reasons_to_refuse_parent(world: World, source: Server, parent: Backup) -> list[str]:
    if not world.has_upkeep:
        return reasons_not_to_use_summaries(source, parent)
    return ["page checksums have been turned on"] if source.has_checksums and not parent.has_checksums else []


def reasons_not_to_use_summaries(source: Server, parent: Backup) -> list[str]:
    return reasons_not_to_build_on(source, parent.start_position, parent.end, parent.has_checksums)


def reasons_not_to_follow(source: Server, standby: Server) -> list[str]:
    reasons = []
    if not source.descends_from(standby.past[-1]):
        reasons.append("the source has taken another way")
    if standby.has_checksums != source.has_checksums:
        reasons.append("the page checksum setting differs")
    if standby.has_been_primary:
        reasons.append("the standby has been a primary")
    return reasons


def reasons_to_refuse_refresh(world: World, source: Server, standby: Server, report: Report) -> list[str]:
    """A refresh goes by summaries or by comparing. Only its `report` tells if the summaries have proved too little."""
    reasons = reasons_not_to_follow(source, standby)
    is_unproved = any("nothing shows" in error["message"] for error in report.get("errors", []))
    if is_unproved or not world.has_summaries or standby.checkpoint_at < source.summaries_from:
        if standby.position <= source.wal_from:
            reasons.append("neither the source's WAL summaries nor its WAL show that it descends from the standby")
        if any(standby.cluster.datadir.glob("pg_wal/archive_status/*.ready")):
            reasons.append("the standby has WAL that it has not archived")
    return reasons


def must_build_on_latest(world: World, source: Server) -> bool:
    """Whether `latest` has no reason to take a full backup."""
    if not world.backups or world.has_cold_objects:
        return False
    can_compare = world.has_upkeep and not (world.trouble or reasons_to_refuse_parent(world, source, world.backups[-1]))
    return can_compare or can_use_summaries(world, source, world.backups[-1])


def can_use_summaries(world: World, source: Server, parent: Backup) -> bool:
    """Whether they will do, and that can be proved."""
    if not world.has_summaries or reasons_not_to_use_summaries(source, parent) or parent.is_doubtful:
        return False
    return is_easy_to_prove(source, parent)


def is_easy_to_prove(source: Server, backup: Backup) -> bool:
    """Whether the source is the postmaster that gave the backup, or still has its WAL from that time."""
    return backup.postmaster_pid == source.cluster.pid or backup.start_position >= source.wal_from


def check_standby(world: World, standby: Server) -> None:
    """It starts as it is, catches up, and then has the primary's rows. It is left running."""
    with as_bad_copy(standby):
        standby.start()
        standby.catch_up(world.primary)
        match_rows(world, standby, [world.primary.rows])


def check_copy(world: World, folder: Path, possible_rows: Sequence[Rows]) -> Rows:
    """It starts by itself and has one of those sets of rows, which is returned. This uses up the copy."""
    copy = world.new_server(folder, [Moment({})], has_checksums=False, copied_at=0)
    with as_bad_copy(copy), _leaving_archive_alone(world, copy):
        copy.start()
        rows = match_rows(world, copy, possible_rows)
        if PREPARED in rows:
            _commit_prepared(world, copy, rows)
    copy.remove()
    return rows


def _commit_prepared(world: World, copy: Server, rows: Rows) -> None:
    expected = dict(committed(rows))
    for number, count in rows[PREPARED].items():
        copy.execute(f"COMMIT PREPARED '{number} {count}'")
        expected |= table_prepared_by(number, count)
    if (found := _read_rows(copy)) != expected:
        raise Fault(Kind.BAD_COPY, f"after COMMIT PREPARED in {copy.name}, {_difference(found, expected)}")
    world.tally[Count.PREPARED] += 1


@contextmanager
def _leaving_archive_alone(world: World, copy: Server) -> Iterator[None]:
    """After the block, the copy finishes a segment and shuts down, which waits for any archiver.

    Beside a service that runs, nothing tells who has added to the archive.
    """
    if not world.archive.is_pushed or world.archive.is_streamed:
        yield
        return
    await_archiver(world.primary)
    before = set(world.place.names(WAL_FOLDER))
    yield
    copy.switch_wal()
    copy.stop()
    if added := set(world.place.names(WAL_FOLDER)) - before:
        raise Fault(Kind.SPOILED_ARCHIVE, f"{copy.name} has stored {sorted(added)}")
    if "archive command failed" in copy.cluster.log():
        raise Fault(Kind.SPOILED_ARCHIVE, f"{copy.name} has tried to archive\n{log_end(copy)}")
    world.tally[Count.BYSTANDERS] += 1


def await_archiver(server: Server) -> None:
    """Its archive_command takes each segment that is finished."""
    if server.value("SHOW archive_mode") == "off":
        raise Fault(Kind.JAM, f"{server.name} has archive_mode off")
    for _ in range(PATIENCE_SECONDS):
        with suppress(TimeoutError):
            wait_until(lambda: not server.has_backlog, "the archiver", 1)
            return
        # After three failures, PostgreSQL waits a minute before it tries again. A reload cuts that short.
        server.execute("SELECT pg_reload_conf()")
    raise Fault(Kind.JAM, f"{server.name} cannot archive\n{log_end(server)}")


def restore(world: World, backup: Backup, location: object) -> Path:
    """Restores from a location, which must give that backup. Returns the copy's folder."""
    folder = world.new_folder("restored")
    mapping = world.tablespace_options(backup.tablespace, folder)
    report = run(
        world,
        "restore",
        location,
        folder / DATA,
        *world.check_options(backup),
        *mapping,
        "--set=io.readers=1",
    )
    if (report["start_lsn"], report["end_lsn"]) != backup.lsns:
        raise Fault(Kind.WRONG_BACKUP, f"the restore starts at {report['start_lsn']}, so it is not of {backup.name}")
    return folder


def check_restored(world: World, backup: Backup, folder: Path) -> Rows:
    with blaming_lineage(all(each.parent_is_ancestor for each in backup.trusted_chain)):
        rows = check_copy(world, folder, backup.possible_rows)
    backup.is_checked = True
    return rows


def check_backup(world: World, backup: Backup) -> None:
    """Restores it and checks the rows, unless that has been done since the place last changed."""
    if not (backup.is_checked or backup.may_be_wrong):
        check_restored(world, backup, restore(world, backup, backup.location))


@contextmanager
def blaming_lineage(is_built_on_ancestor: bool) -> Iterator[None]:
    """Tells a bad copy that was built on the wrong thing from one that was built wrongly."""
    try:
        yield
    except Fault as fault:
        if fault.kind is Kind.BAD_COPY and not is_built_on_ancestor:
            raise Fault(Kind.BAD_LINEAGE, fault.detail) from None
        raise


@contextmanager
def as_bad_copy(copy: Server) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, TimeoutError, psycopg.Error) as error:
        cause = str(error).partition("\n")[0]
        raise Fault(Kind.BAD_COPY, f"{copy.name} does not work: {cause}\n{log_end(copy)}") from None


def log_end(server: Server) -> str:
    return "\n".join(server.cluster.log().splitlines()[-12:])


def match_rows(world: World, copy: Server, possible_rows: Sequence[Rows]) -> Rows:
    """A standby does not show its prepared transactions."""
    found = _read_rows(copy)
    if copy.is_standby:
        possible_rows = list(map(committed, possible_rows))
    if found not in possible_rows:
        raise Fault(Kind.BAD_COPY, f"in {copy.name}, {_difference(found, possible_rows[0])}")
    world.say(f"    {copy.name} has the right rows")
    world.tally[Count.COPIES] += 1
    return found


def _read_rows(copy: Server) -> Rows:
    """Reads each table by itself, and again through its index, which relies on the visibility map."""
    rows = {}
    with copy.cluster.connect() as connection:
        connection.execute("SET enable_seqscan = off; SET enable_bitmapscan = off")
        for (name,) in connection.execute("SELECT tablename FROM pg_tables WHERE schemaname = 'public'").fetchall():
            indexed_ids = [row[0] for row in connection.execute(f"SELECT id FROM {name} ORDER BY id").fetchall()]
            stored = connection.execute(f"SELECT id, mark FROM {name}").fetchall()
            if sorted(row[0] for row in stored) != indexed_ids or len(set(indexed_ids)) != len(indexed_ids):
                counts = f"{len(stored)} and {len(indexed_ids)}"
                raise Fault(Kind.BAD_COPY, f"in {copy.name}, {name} and its index have different rows ({counts})")
            rows[name] = dict(stored)
        if gids := connection.execute("SELECT gid FROM pg_prepared_xacts").fetchall():
            rows[PREPARED] = {int(number): int(count) for number, count in (gid.split() for (gid,) in gids)}
    return rows


def _difference(found: Rows, expected: Rows) -> str:
    if found.keys() != expected.keys():
        return f"the tables are {sorted(found)}, not {sorted(expected)}"
    return "; ".join(
        f"{name} lacks {_count_absent(table, found[name])} of its {len(table)} rows, "
        f"and has {_count_absent(found[name], table)} that it should not"
        for name, table in expected.items()
        if table != found[name]
    )


def _count_absent(rows: Table, other: Table) -> int:
    return len(rows.items() - other.items())
