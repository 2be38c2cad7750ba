"""A delta writes nothing that may be another server's, and leaves nothing stale or lost in its own directory."""

import os
import signal
import subprocess

import pytest

from harness.account import give_to_server, make_server_dir
from harness.archiving import switch_wal
from harness.cluster import SMALL_SEGMENTS
from harness.command import bbpipe
from harness.proof import assert_restores, verifybackup
from harness.trees import contents
from harness.waiting import wait_until


@pytest.fixture
def source(new_cluster):
    cluster = new_cluster(settings={"autovacuum": "off"}, initdb_args=SMALL_SEGMENTS)
    cluster.sql("CREATE TABLE t AS SELECT generate_series(1, 999) AS id")
    return cluster


@pytest.mark.slow
def test_copy_whose_links_lead_to_a_stopped_original_is_refused(postgres, source, new_cluster, workdir):
    source.add_tablespace("space", workdir / "space")
    source.sql("ALTER TABLE t SET TABLESPACE space")
    bbpipe("backup", source.dsn, workdir / "backup")
    original, outside = workdir / "original", make_server_dir(workdir / "outside")
    places = [f"--wal-dir={outside}/wal", f"-T{workdir}/space={outside}/space"]
    bbpipe("clone", source.dsn, original, "--standby", *places)
    subprocess.run(["cp", "-a", original, workdir / "never started"], check=True)
    new_cluster.adopt(original).stop()
    subprocess.run(["cp", "-R", original, workdir / "started"], check=True)
    before = contents(outside)
    for copy in (workdir / "never started", workdir / "started"):
        for command in (
            ["restore", workdir / "backup", copy, "--delta"],
            ["refresh", source.dsn, copy, "--delta"],
            ["refresh", source.dsn, copy],
        ):
            result = bbpipe(*command, check=False)
            assert result.returncode == 1
            assert "shared-folder" in result.stderr
    assert contents(outside) == before
    bbpipe("restore", workdir / "backup", workdir / "never started", "--delta", "--dry-run", *places)
    bbpipe("restore", workdir / "backup", workdir / "started", "--delta", "--dry-run", "--accept=shared-folder")
    bbpipe("refresh", source.dsn, original, "--delta")
    assert_restores(postgres, original, source)


@pytest.mark.slow
@pytest.mark.root
def test_server_in_another_container_is_not_taken_for_a_crashed_one(postgres, source):
    standby = source.make_standby(settings={"dynamic_shared_memory_type": "mmap"})
    standby.stop()

    def refresh(*options):
        return bbpipe("refresh", source.dsn, standby.datadir, "--delta", *options, check=False)

    standby.start(wrapper=["unshare", "--ipc"])
    os.killpg(standby.pid, signal.SIGKILL)
    wait_until(lambda: not standby.is_alive, "the server to end")
    wait_until(lambda: "is running" not in refresh("--dry-run").stderr, "its other processes to end")
    result = refresh()
    assert result.returncode == 1
    assert "may-be-running" in result.stderr
    assert refresh("--accept=may-be-running").returncode == 0

    # Here the shared memory that it has left shows that it has ended.
    standby.start()
    os.killpg(standby.pid, signal.SIGKILL)
    wait_until(lambda: not standby.is_alive, "the server to end")
    wait_until(lambda: refresh("--dry-run").returncode == 0, "its other processes to end", 20)
    assert refresh().returncode == 0
    assert_restores(postgres, standby.datadir, source)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["delta", pytest.param("refresh", marks=pytest.mark.pg(17)), "restore"])
def test_extensions_files_in_a_database_are_copied(way, postgres, source, workdir):
    database = os.path.dirname(source.path_of("t"))

    def put(name, text):
        path = make_server_dir((source.datadir / database / name).parent) / os.path.basename(name)
        path.write_text(text)
        give_to_server(path)

    for name in ("index.own", "own/part", "dropped.own"):
        put(name, "old")
    directory = workdir / "directory"
    # Before 17, the server takes any file in a database's folder for a relation's when it checks pages.
    checks = f"--set=source.verify_pages={postgres.major >= 17}".lower()
    bbpipe("clone", source.dsn, directory, "--standby", checks)
    (source.datadir / database / "dropped.own").unlink()
    for name in ("index.own", "own/part", "own/new"):
        put(name, "new")
    if way == "restore":
        bbpipe("backup", source.dsn, workdir / "backup", checks)
        bbpipe("restore", workdir / "backup", directory, "--delta")
    else:
        bbpipe("refresh", source.dsn, directory, *(["--delta"] if way == "delta" else []))
    assert [(directory / database / name).read_text() for name in ("index.own", "own/part", "own/new")] == ["new"] * 3
    if way != "refresh":
        assert not (directory / database / "dropped.own").exists()
        assert list(directory.glob(f"bbpipe.replaced.*/{database}/dropped.own"))
    verifybackup(postgres, directory)
    assert_restores(postgres, directory, source)


def test_wal_of_a_standby_that_may_have_diverged_is_set_aside(postgres, source):
    standby = source.make_standby()
    standby.restartpoint(source)
    standby.stop()
    for _ in range(3):
        switch_wal(source)
        source.sql("CHECKPOINT")
    assert "may have diverged" in bbpipe("refresh", source.dsn, standby.datadir, "--delta").stderr
    assert list(standby.datadir.glob("pg_wal/bbpipe-diverged-*/0*"))
    assert_restores(postgres, standby.datadir, source)
