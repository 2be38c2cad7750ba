"""What the releases aa07e96 and 16c52f3 have left still opens whole.

The first stored backups, journals and claims. The second added WAL archives, encryption, ranges and logbooks.
"""

import shutil
import signal
import subprocess
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from harness.account import scratch_dir
from harness.archiving import WAL_PROGRAM, archive_now, await_flush, pushing_to, recovered, service, stored_names
from harness.breaks import kept_paths
from harness.cluster import SMALL_SEGMENTS, Cluster
from harness.command import Running, bbpipe, program_path
from harness.images import MIB
from harness.lives import fill
from harness.marks import mark, marks_in
from harness.postgres import find_postgres
from harness.proof import assert_restores
from harness.relay import Relay
from harness.release import FIRST_RELEASE, SECOND_RELEASE, release_program
from harness.trees import listing
from harness.unreliable import unreliable
from harness.waiting import wait_until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.needs("git", "cc"),
    pytest.mark.skipif(find_postgres().major > 18, reason="the earlier releases know PostgreSQL only up to 18"),
]

LOCAL = "--set=source.type=local"
WITH_SLOT = ["--set=wal.slot=s1", "--set=wal.create_slot=true"]
SLOTS = "SELECT slot_name FROM pg_replication_slots WHERE NOT temporary"


@pytest.fixture(scope="module")
def release(request):
    return release_program(getattr(request, "param", FIRST_RELEASE))


both_releases = pytest.mark.parametrize("release", [FIRST_RELEASE, SECOND_RELEASE], indirect=True)


@pytest.fixture
def source(new_cluster):
    cluster = new_cluster(settings={"autovacuum": "off"})
    cluster.pgbench_init(1)
    return cluster


def change_some_rows(source):
    source.sql("UPDATE pgbench_accounts SET abalance = abalance + 1 WHERE aid % 5000 = 0")


@contextmanager
def held_before_the_end(release, source, command, *arguments, env=None):
    """A run of the release that has been sent all but pg_control."""

    def watch(message):
        if message.kind == b"d" and b"global/pg_control\0" in message.body[:101] and not relay.has_stalled:
            relay.stall()
        return message

    with (
        Relay(source.port, only="BASE_BACKUP", rewrite_message=watch) as relay,
        Running(command, relay.dsn, *arguments, env=env, program=release) as running,
    ):
        assert relay.stalled.wait(120), running.stderr
        yield running


@pytest.mark.parametrize(
    ("store", "options"),
    [("folder", ["--compress=lz4"]), ("folder", [LOCAL]), ("s3", []), ("s3", [LOCAL, "--compress=lz4"])],
    ids=["folder-replication-lz4", "folder-local", "s3-replication", "s3-local-lz4"],
)
def test_backups_restore(store, options, release, s3, postgres, source, workdir):
    """From PostgreSQL 17 on, the last one is an incremental."""
    place = s3.place() if store == "s3" else workdir / "backups"
    bbpipe("backup", source.dsn, f"{place}/1", *options, env=s3.env, program=release)
    parents = [None]
    if postgres.major >= 17:
        change_some_rows(source)
        bbpipe("backup", source.dsn, f"{place}/2", *options, "--incremental-from=latest", env=s3.env, program=release)
        parents.append(f"{place}/1")

    rows = bbpipe("list", place, "--json", env=s3.env).report
    assert [(row["finished"], row["problem"], row["parent"]) for row in rows] == [
        (True, None, each) for each in parents
    ]
    restored = bbpipe(
        "restore", place, workdir / "copy", "--set=io.readers=2", "--accept=may-lack-rows", "--json", env=s3.env
    )
    # A compressed archive can be shared among readers only by its index.
    assert len([stage for stage in restored.report["stages"] if stage["name"].startswith("read-")]) == 2
    assert_restores(postgres, workdir / "copy", source)
    assert ("may lack rows" in restored.stderr) == (postgres.major >= 17)
    following = bbpipe("backup", source.dsn, f"{place}/3", "--incremental-from=latest", "--json", env=s3.env)
    assert (following.report["parent"], "may lack rows" in following.stderr) == (None, postgres.major >= 17)
    removed = bbpipe("expire", place, "--keep=1", "--json", env=s3.env).report["removed"]
    assert removed == [row["location"] for row in rows]


@pytest.mark.pg(17)
@both_releases
def test_broken_clone_goes_on(release, postgres, source, workdir):
    with held_before_the_end(release, source, "clone", workdir, "--slot=s1") as running:
        # The journal takes them in batches, so the largest table may be there long before the rest.
        forks = (path for path in source.datadir.glob("base/*/*") if path.name.isdigit() and path.stat().st_size)
        paths = {str(path.relative_to(source.datadir)) for path in forks}
        wait_until(lambda: paths <= kept_paths(workdir), "all tables to be kept")
        running.send_signal(signal.SIGINT)
        assert "are kept" in running.wait().stderr
    change_some_rows(source)

    report = bbpipe("clone", source.dsn, workdir, "--slot=s1", "--json").report

    assert (report["kept_files"] > 0, report["received_bytes"] < 8 * MIB) == (True, True)
    assert source.sql(SLOTS) == [("s1",)]
    assert_restores(postgres, workdir, source)


@pytest.mark.pg(17)
def test_broken_refresh_goes_on(release, postgres, source):
    standby = source.make_standby()
    standby.restartpoint(source)
    standby.stop()
    change_some_rows(source)
    with held_before_the_end(release, source, "refresh", standby.datadir) as running:
        wait_until(lambda: not (standby.datadir / "global/pg_control").exists(), "the refresh to begin")
        running.send_signal(signal.SIGINT)
        assert running.wait().returncode == 128 + signal.SIGINT
    change_some_rows(source)

    assert bbpipe("refresh", source.dsn, standby.datadir, "--json").report["kept_files"] > 0

    assert_restores(postgres, standby.datadir, source)


@both_releases
def test_broken_restore_goes_on(release, s3, postgres, new_cluster, workdir):
    source = new_cluster()
    # The release enters a file of 64 MiB in its journal at once. A smaller one may wait for the files after it.
    source.sql("CREATE TABLE large AS SELECT repeat('x', 1000) FROM generate_series(1, 60000)")
    place, table, is_over = s3.place(), source.path_of("large"), threading.Event()
    bbpipe("backup", source.dsn, place, "--compress=lz4", env=s3.env, program=release)

    def hold_back_the_wal(method, path):
        if path.endswith("pg_wal.tar") and (workdir / "bbpipe.journal").exists():
            is_over.wait(120)

    with (
        unreliable(s3, hold_back_the_wal) as store,
        Running("restore", place, workdir, env=store.env, program=release) as running,
    ):
        wait_until(lambda: table in kept_paths(workdir), "the table to be kept")
        running.send_signal(signal.SIGTERM)
        assert "are kept" in running.wait().stderr
        is_over.set()
    written_ns = (workdir / table).stat().st_mtime_ns

    report = bbpipe("restore", place, workdir, "--json", env=s3.env).report

    assert (report["kept_files"] > 0, (workdir / table).stat().st_mtime_ns) == (True, written_ns)
    assert_restores(postgres, workdir, source)


@pytest.mark.parametrize("store", ["folder", "s3"])
def test_killed_backup_is_taken_over_or_discarded(store, release, s3, new_cluster, workdir):
    source, location = new_cluster(), s3.place() if store == "s3" else workdir / "backup"

    def leave_a_killed_backup():
        with held_before_the_end(release, source, "backup", location, *WITH_SLOT, env=s3.env) as running:
            wait_until(lambda: source.sql(SLOTS), "the replication slot")
            wait_until(lambda: s3.uploads(location) if store == "s3" else len(listing(location)) > 1, "an archive")
            running.kill()
        wait_until(lambda: not source.sql(f"{SLOTS} AND active"), "the server to notice")

    leave_a_killed_backup()
    bbpipe("discard", location, f"--dsn={source.dsn}", env=s3.env)
    left = s3.keys(location) + s3.uploads(location) if store == "s3" else list(listing(location))
    assert (left, source.sql(SLOTS)) == ([], [])

    leave_a_killed_backup()
    assert "killed run" in bbpipe("backup", source.dsn, location, *WITH_SLOT, env=s3.env).stderr
    assert source.sql(SLOTS) == [("s1",)]
    assert bbpipe("verify", location, "--json", env=s3.env).report["verified_files"] > 900


@pytest.fixture(scope="module", params=["plain", "encrypted"])
def written(request, postgres, key):
    """A place that only 16c52f3 has written to, and whose servers are gone.

    It has a full backup, a second one that is incremental from PostgreSQL 17 on, a failover, and an unfinished segment.
    Marks 1 to 3 are on the first timeline, and 4 and 5 on the second. Each has a restore point.
    """
    program = release_program(SECOND_RELEASE)
    writing, reading = ([key.encrypt_to], [key.identity]) if request.param == "encrypted" else ([], [])
    with scratch_dir() as home:
        place = home / "place"
        settings = pushing_to(place, *writing)
        pushers = map(str, (program_path(WAL_PROGRAM), release_program(SECOND_RELEASE, WAL_PROGRAM)))
        settings["archive_command"] = settings["archive_command"].replace(*pushers)
        with Cluster.create(postgres, home / "first", settings, SMALL_SEGMENTS) as first:
            first.sql("CREATE TABLE marks (number int)")
            fill(first, rows=10_000)
            archive_now(first)
            for number, name in enumerate(["a", "b"], 1):
                mark(first, number)
                options = ["--compress=lz4", "--incremental-from=latest", *writing]
                bbpipe("backup", first.dsn, place / name, *options, program=program)
            second = first.make_standby()
            mark(first, 3)
            second.wait_for_catchup(first)
            first.stop()
            second.promote()
            mark(second, 4)
            archive_now(second)
            with service(second.dsn, place, *writing, program=program) as running:
                mark(second, 5)
                await_flush(second)
                running.send_signal(signal.SIGTERM)
                assert running.wait().returncode == 0
            digest = second.digest()
        assert stored_names(place)[-1].endswith(".partial")
        yield SimpleNamespace(place=place, program=program, writing=writing, reading=reading, digest=digest)


@pytest.fixture
def old(written, workdir):
    """A copy of that place, which a test may change."""
    subprocess.run(["cp", "-a", written.place, workdir], check=True)
    return SimpleNamespace(**{**vars(written), "place": workdir / "place"})


def test_place_is_listed_and_verified(old, postgres):
    backups = bbpipe("list", old.place, "--json").report
    assert [each["problem"] for each in backups] == [None, None]
    assert [each["encrypted"] for each in backups] == [bool(old.writing)] * 2
    assert backups[1]["parent"] == (f"{old.place}/a" if postgres.major >= 17 else None)

    [archive] = bbpipe("list", old.place, "--wal", "--json", *old.reading).report
    assert archive["gaps"] == []
    assert archive["recovery"]["timeline"] == 2
    assert {each["name"] for each in archive["restore_points"]} == {f"after {number}" for number in range(1, 6)}

    [cluster] = bbpipe("status", old.place, "--json").report["clusters"]
    assert cluster["findings"] == []
    assert cluster["recovery"]["backup"] == f"{old.place}/b"

    assert bbpipe("verify", old.place, "--all", "--json", *old.reading).report["verified_segments"] > 5


def test_place_is_recovered_to_its_end_and_goes_on(old, postgres, workdir):
    bbpipe("restore", old.place, workdir / "copy", "--replace", *old.reading)
    with recovered(postgres, workdir / "copy", settings=pushing_to(old.place, *old.writing)) as server:
        assert server.digest() == old.digest
        mark(server, 6)
        bbpipe("backup", server.dsn, old.place / "c", *old.writing)
        mark(server, 7)
        assert archive_now(server).startswith("00000003")
        bbpipe("restore", old.place, workdir / "again", "--no-archive", *old.reading)
        with recovered(postgres, workdir / "again") as again:
            assert marks_in(again) == [1, 2, 3, 4, 5, 6, 7]

        bbpipe("backup", server.dsn, old.place / "d", *old.writing)
        archive_now(server)
    removed = bbpipe("expire", old.place, "--keep=1", "--json").report["removed"]
    assert removed == [f"{old.place}/{name}" for name in "abc"]
    assert {name[:8] for name in stored_names(old.place) if not name.endswith(".history")} == {"00000003"}
    assert bbpipe("status", old.place, "--json").report["ok"]


@pytest.mark.pg(17)
def test_chain_is_built_on(old, postgres, workdir):
    shutil.rmtree(old.place / "bbpipe-wal")
    bbpipe("restore", old.place, workdir / "copy", "--no-archive", *old.reading)
    with recovered(postgres, workdir / "copy") as server:
        mark(server, 6)
        on_top = bbpipe("backup", server.dsn, old.place / "c", "--incremental-from=latest", "--json", *old.writing)
    assert on_top.report["parent"] == f"{old.place}/b", on_top.stderr

    bbpipe("restore", old.place, workdir / "again", "--no-archive", *old.reading)
    with recovered(postgres, workdir / "again") as again:
        assert marks_in(again) == [1, 2, 6]


def test_restore_point_before_the_failover_is_reached(old, postgres, workdir):
    bbpipe("restore", old.place, workdir / "copy", "--no-archive", "--target-name=after 2", *old.reading)
    with recovered(postgres, workdir / "copy") as server:
        assert marks_in(server) == [1, 2]


def test_backup_with_ranges_serves_a_delta_and_is_copied_without_them(old, postgres, workdir):
    bbpipe("restore", old.place / "a", workdir / "copy", *old.reading, program=old.program)

    options = ["--delta", "--no-archive", *old.reading]
    said = bbpipe("restore", old.place / "a", workdir / "copy", *options).stderr
    bbpipe("copy", old.place / "a", workdir / "copied", "--compress=zstd", *old.reading, *old.writing)

    assert "read and compared" in said
    assert b"bbpipe-ranges" not in (workdir / "copied/backup_manifest").read_bytes()
    assert "read and compared" not in bbpipe("restore", workdir / "copied", workdir / "copy", *options).stderr
    with recovered(postgres, workdir / "copy") as server:
        assert marks_in(server) == [1]


@pytest.mark.needs("bwrap")
@pytest.mark.parametrize("written", ["plain"], indirect=True)
def test_logbook_is_read(old, postgres, new_cluster, workdir):
    bbpipe("drill", old.place, workdir / "scratch", "--bindir", postgres.bindir, program=old.program)
    stopped = new_cluster(start=False)
    failed = bbpipe(
        "backup", stopped.dsn, old.place / "{time}", "--set=source.retries=0", program=old.program, check=False
    )
    assert failed.returncode == 1

    status = bbpipe("status", old.place, "--json", check=False).report

    assert status["clusters"][0]["last_drill"]["ok"]
    assert [each["location"] for each in status["failed"]] == [str(old.place)]
