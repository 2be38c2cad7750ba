"""What is asked of bbpipe: backups, clones that break and are resumed, and refreshes."""

import string
import time
from dataclasses import dataclass
from pathlib import Path

from harness.breaks import held, kept_paths
from harness.command import Running
from harness.waiting import wait_until
from histories import oracle
from histories.oracle import Fault, Kind, Report
from histories.server import DATA, TABLESPACE, Rows, Server, parse_lsn
from histories.steps.events import stop_standby, take_snapshot
from histories.steps.menu import Menu
from histories.steps.writes import WRITES
from histories.world import SMALL_JOB, Backup, BrokenClone, Count, World

COPIES = Menu()
LATEST, PAGES, COMPARE = "latest", "--compress=pages", "--compare"
DAY_SECONDS = 24 * 3600
REDO_QUERY = "SELECT redo_lsn FROM pg_control_checkpoint()"
SESSIONS_QUERY = "SELECT count(*) FROM pg_stat_activity WHERE application_name ~ 'bbpipe'"


@dataclass(frozen=True)
class Source:
    """A server that is ready to be copied, and holds the primary's rows."""

    server: Server
    start_position: int
    is_quiet: bool = False
    """It is a standby with no new restartpoint, so a backup of it may start before the previous one ended."""


def _last_backup_is_hard_to_prove(world: World) -> bool:
    return not oracle.is_easy_to_prove(world.primary, world.backups[-1])


@COPIES.step(weight=1.5)
def full_backup(world: World) -> None:
    _back_up(world, None)


@COPIES.step(weight=5)
@COPIES.step(weight=10, when=lambda world: world.lacks_last_backup(world.primary))
def backup_on_latest(world: World) -> None:
    _back_up(world, LATEST)


@COPIES.step(weight=2, when=lambda world: world.has_incrementals)
@COPIES.step(weight=4, when=lambda world: world.has_incrementals and world.lacks_last_backup(world.primary))
@COPIES.step(weight=4, when=lambda world: world.has_summaries and _last_backup_is_hard_to_prove(world))
def backup_on_named_parent(world: World) -> None:
    _back_up(world, world.random.choice(world.backups[-3:]))


@COPIES.step(weight=1, when=lambda world: world.has_sql_source)
def clone_over_sql(world: World) -> None:
    source, folder = choose_source(world), world.new_folder("clone")
    server = source.server
    options = ["--standby", some_connections(world), *world.tablespace_options(server.folder / TABLESPACE, folder)]
    world.say(f"clone {server.name} into {folder.name} with {options[1]}")
    last_redo = world.primary.value(REDO_QUERY)
    with world.start_bbpipe("clone", server.cluster.dsn, folder / DATA, *options) as running:
        if server is world.primary and world.chance(0.3):
            _write_during(world, running, last_redo)
        oracle.outcome(world, running, [])
    world.primary.advance()
    world.tally[Count.OVER_SQL] += 1
    copy = world.new_server(folder, server.past, has_checksums=server.has_checksums, copied_at=source.start_position)
    oracle.check_standby(world, copy)
    copy.remove()


@COPIES.step(weight=1.5, when=lambda world: world.archive.is_pushed)
def clone_for_tests(world: World) -> None:
    primary, folder = world.primary, world.new_folder("clone")
    options = [some_connections(world)] if world.chance(0.3) else []
    mapping = world.tablespace_options(primary.folder / TABLESPACE, folder)
    oracle.run(world, "clone", primary.cluster.dsn, folder / DATA, "--no-archive", *options, *mapping)
    primary.advance()
    oracle.check_copy(world, folder, [primary.rows])


@COPIES.step(weight=2, when=lambda world: not world.broken_clone)
def break_clone(world: World) -> None:
    source, folder = choose_source(world).server, world.new_folder("clone")
    options = ["--standby"] if world.chance(0.5) or world.archive.is_pushed else []
    mapping = world.tablespace_options(source.folder / TABLESPACE, folder)
    # The cluster is about 9 MB, and the tables come at any point in it.
    after_bytes = world.random.randint(2_000_000, 7_000_000) if world.chance(0.25) else None
    when = f"after {after_bytes:,} bytes" if after_bytes else "just before its end"
    world.say(f"clone {source.name} into {' '.join([folder.name, *options])}, and interrupt that {when}")
    arguments = (*options, *mapping, *SMALL_JOB)
    with held(
        "clone", source.cluster, folder / DATA, *arguments, after_bytes=after_bytes, program=world.program
    ) as run:
        if world.has_summaries:
            _await_journal(folder / DATA)
        run.interrupt()
    world.primary.advance()
    world.broken_clone = BrokenClone(folder, options, world.primary.past[-1])


@COPIES.step(weight=4, when=lambda world: world.broken_clone)
def resume_clone(world: World) -> None:
    assert world.broken_clone
    clone, world.broken_clone = world.broken_clone, None
    source = choose_source(world)
    server, datadir = source.server, clone.folder / DATA
    options = [*clone.options, *world.tablespace_options(server.folder / TABLESPACE, clone.folder)]
    is_ancestor = server.descends_from(clone.end)
    reasons = []
    if server is world.standby and (source.is_quiet or not is_ancestor):
        reasons.append("the source is a standby, and may seem to be behind the kept files")
        options.append("--set=source.retries=1")
    world.say(f"resume {clone.folder.name} from {server.name}")
    report = oracle.unless_refused(
        world, oracle.attempt(world, "clone", server.cluster.dsn, datadir, *options), reasons
    )
    world.primary.advance()
    if not report:
        return
    count_kept(world, report, Count.RESUMES)
    with oracle.blaming_lineage(is_ancestor):
        if not (clone.options or server is world.standby):
            oracle.check_copy(world, clone.folder, [server.rows])
            return
        copy = world.new_server(
            clone.folder, server.past, has_checksums=server.has_checksums, copied_at=source.start_position
        )
        oracle.check_standby(world, copy)
    if world.standby:
        copy.remove()
    else:
        world.say(f"{copy.name} is the standby from now on")
        world.standby = copy


@COPIES.step(weight=6, when=lambda world: world.stopped_standby)
def refresh(world: World) -> None:
    assert world.standby
    primary, stale, world.standby = world.primary, world.standby, None
    primary.advance()
    start_position = primary.position
    world.say(f"refresh {stale.name} from {primary.name}")
    report = oracle.attempt(world, "refresh", primary.cluster.dsn, stale.cluster.datadir)
    if not oracle.unless_refused(world, report, oracle.reasons_to_refuse_refresh(world, primary, stale, report)):
        stale.remove()
        return
    count_kept(world, report, Count.REFRESHES)
    world.standby = world.new_server(
        stale.folder, primary.past, has_checksums=primary.has_checksums, copied_at=start_position
    )
    # It keeps its own settings, which may name a primary that is gone.
    world.standby.follow(primary)
    with oracle.blaming_lineage(primary.descends_from(stale.past[-1])):
        oracle.check_standby(world, world.standby)


@COPIES.step(weight=1.5, when=lambda world: world.running_standby)
def fall_behind_and_refresh(world: World) -> None:
    stop_standby(world)
    WRITES.play(world, times=3)
    refresh(world)


def choose_source(world: World) -> Source:
    primary, standby = world.primary, world.running_standby
    if not standby or world.chance(0.6):
        primary.advance()
        return Source(primary, primary.position)
    # A backup of a standby holds what came before its last restartpoint, and an unknown part of the rest.
    standby.catch_up(primary)
    is_quiet = standby.past[standby.checkpoint_at - 1].rows is primary.rows and world.chance(0.7)
    if not is_quiet:
        standby.restartpoint(primary)
    return Source(standby, standby.checkpoint_at, is_quiet)


def _back_up(world: World, wanted_parent: Backup | str | None) -> None:
    """The parent is a backup to name, `LATEST`, or None for a full backup."""
    source = choose_source(world)
    server = source.server
    # The letter keeps the order of the names from telling the order of the backups.
    name = f"{world.random.choice(string.ascii_lowercase)}{world.new_number()}"
    location = f"{world.place}/{name}"
    options = _backup_options(world, wanted_parent)
    reasons = []
    if isinstance(wanted_parent, Backup):
        reasons = oracle.reasons_to_refuse_parent(world, server, wanted_parent)
    is_behind = source.is_quiet and not world.has_upkeep
    if wanted_parent and is_behind:
        reasons.append("the source is a standby with no new restartpoint")
    must_be_incremental = isinstance(wanted_parent, Backup) or (
        wanted_parent == LATEST and not is_behind and oracle.must_build_on_latest(world, server)
    )

    world.say(f"back up {server.name}")
    first_position, started_seconds = server.position, time.time() + server.days_passed * DAY_SECONDS
    last_redo = world.primary.value(REDO_QUERY)
    if server is world.primary and world.chance(0.2):
        with world.start_bbpipe("backup", server.cluster.dsn, location, *options) as running:
            _write_during(world, running, last_redo)
            answer = oracle.finished(world, running)
    else:
        answer = oracle.attempt(world, "backup", server.cluster.dsn, location, *options)
    if isinstance(wanted_parent, Backup):
        answer = _accept_doubt(world, answer, server, wanted_parent)
    report = oracle.unless_refused(world, answer, reasons)
    world.primary.advance()
    if not report:
        return

    parent = _reported_parent(world, report)
    if must_be_incremental and not parent:
        raise Fault(Kind.NEEDLESS_FULL, f"{name} could have been incremental")
    if any(each["code"] == "missed-pages" for each in report.get("findings", [])):
        raise Fault(Kind.FALSE_ALARM, "the audit has found pages that the summaries missed")
    is_compared = bool(report.get("compared"))
    if parent and is_compared and not source.is_quiet and oracle.can_use_summaries(world, server, parent):
        if COMPARE not in options:
            raise Fault(Kind.NEEDLESS_READ, f"{name} could have gone by the WAL summaries")
        world.tally[Count.AUDITS] += 1
    is_unproven = (
        isinstance(wanted_parent, Backup)
        and not is_compared
        and any("nothing shows" in warning["message"] for warning in report["warnings"])
    )
    world.backups.append(
        Backup(
            location=location,
            parent=parent,
            possible_rows=_rows_at_end(server, first_position, report["end_lsn"]),
            start_position=source.start_position,
            end=server.past[-1],
            past=server.past[: source.start_position] if source.is_quiet else list(server.past),
            lsns=(report["start_lsn"], report["end_lsn"]),
            timeline=report["timeline"],
            has_checksums=server.has_checksums,
            tablespace=server.folder / TABLESPACE,
            postmaster_pid=server.cluster.pid,
            parent_is_ancestor=not parent or server.descends_from(parent.end),
            parent_is_unproven=is_unproven,
            started_seconds=started_seconds,
            is_compared=is_compared,
        )
    )
    world.note_stored(server.past[: source.start_position])
    kind = f"builds on {parent.name}" if parent else "is full"
    world.say(f"    {name} {kind}, {report['start_lsn']} to {report['end_lsn']} on timeline {report['timeline']}")
    if parent:
        world.tally[Count.INCREMENTALS] += 1
        world.tally[Count.COMPARED] += is_compared
        world.tally[Count.STRANGERS] += not world.backups[-1].parent_is_ancestor
        world.tally[Count.ON_MERGED] += parent.is_merged
    if report.get("connections"):
        world.tally[Count.OVER_SQL] += 1
    if PAGES in options:
        world.tally[Count.IN_PAGES] += 1
    if is_unproven:
        world.tally[Count.UNPROVEN] += 1


def _accept_doubt(world: World, report: Report, server: Server, parent: Backup) -> Report:
    """If the parent was refused for lack of evidence, and rightly so, takes the way on that accepts this."""
    error: Report = next(iter(report["errors"]), {})
    if error.get("code") != "may-lack-rows":
        return report
    is_doubt_fair = parent.is_doubtful or not oracle.is_easy_to_prove(server, parent)
    oracle.unless_refused(world, report, ["the server's WAL may not reach back to the parent"] * is_doubt_fair)
    [choice] = [each for each in error["choices"] if "source.accept" in each["settings"]]
    return oracle.try_choice(world, choice)


def _backup_options(world: World, parent: Backup | str | None) -> list[str]:
    options = []
    if world.chance(0.25):
        options += ["--local", "--set=io.cpu_weight=100"]
    elif world.has_sql_source and world.chance(0.4):
        options.append(some_connections(world))
    if world.chance(0.3):
        options.append(f"--compress={world.random.choice(['lz4', 'zstd:1', 'gzip:1'])}")
    elif world.has_pages and world.compression_random.random() < 0.5:
        options.append(PAGES)
    if isinstance(parent, Backup):
        options.append(f"--incremental-from={parent.location}{'/backup_manifest' if world.chance(0.2) else ''}")
    elif parent:
        options.append(f"--incremental-from={parent}")
    if parent and world.has_upkeep and world.chance(0.3):
        options.append(COMPARE)
    return options


def some_connections(world: World) -> str:
    return f"--connections={world.random.randint(1, 3)}"


def _write_during(world: World, running: Running, last_redo: str) -> None:
    """The seed settles what is written, but not where in the backup each write falls."""
    starts_early = world.chance(0.3)

    def is_time() -> bool:
        if running.process.poll() is not None or world.primary.value(REDO_QUERY) != last_redo:
            return True
        return starts_early and world.primary.value(SESSIONS_QUERY) > 0

    wait_until(is_time, "the backup to start")
    world.say(f"once it has {'connected' if starts_early else 'had its checkpoint'}:")
    for _ in range(4):
        time.sleep(world.random.uniform(0, 0.03))
        WRITES.play(world)
        if not world.snapshot and world.chance(0.15) and not world.stores:
            take_snapshot(world)
    world.say("wait for it to end")


def _rows_at_end(server: Server, first_position: int, end_lsn: str) -> list[Rows]:
    """A backup holds all that was committed by its end. Its last WAL segment may hold some of what came later."""
    possible = [server.past[first_position - 1].rows]
    for moment in server.past[first_position:]:
        if moment.lsn <= parse_lsn(end_lsn):
            possible.clear()
        possible.append(moment.rows)
    return possible


def _reported_parent(world: World, report: Report) -> Backup | None:
    if not report["parent"]:
        return None
    for backup in world.backups:
        if backup.location == report["parent"]:
            return backup
    raise Fault(Kind.WRONG_BACKUP, f"it builds on {report['parent']}, which is no finished backup")


def _await_journal(datadir: Path) -> None:
    """Gives a clone that is held up the time to list in its journal the files that it has."""
    wait_until(lambda: kept_paths(datadir), "the clone to keep a file", 20)
    time.sleep(0.3)


def count_kept(world: World, report: Report, count: Count) -> None:
    world.say(f"    it kept {report['kept_files']} files")
    if report["kept_files"]:
        world.tally[count] += 1
