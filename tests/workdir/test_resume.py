"""A broken clone or restore goes on where it was, and a stale standby is refreshed in place."""

import os
import signal

import pytest

from harness.breaks import break_once_kept, held, kept_paths
from harness.command import Running, bbpipe
from harness.images import MIB
from harness.proof import assert_restores, verifybackup
from harness.relay import Relay
from harness.streams import edit_backup, flip_bit
from harness.trees import listing
from harness.waiting import wait_until

SLOTS = "SELECT slot_name FROM pg_replication_slots WHERE NOT temporary"


@pytest.fixture
def source(new_cluster):
    cluster = new_cluster(settings={"autovacuum": "off"})
    cluster.pgbench_init(2)
    return cluster


@pytest.mark.parametrize("how", ["cut", "restart"])
def test_run_reconnects_and_goes_on(how, postgres, source, workdir):
    has_summaries, table = postgres.major >= 17, source.path_of("pgbench_accounts")
    with held("clone", source, workdir, "--slot=s1", "--standby", "--json") as run:
        wait_until(lambda: table in kept_paths(workdir) if has_summaries else (workdir / table).exists(), "the table")
        source.sql("UPDATE pgbench_accounts SET abalance = 1 WHERE aid % 5000 = 0")
        if how == "restart":
            source.stop("immediate")
        # The relay may already hold all the rest of the backup.
        run.relay.cut()
        run.relay.resume()
        if how == "restart":
            source.start()
        result = run.running.wait()
        report = result.report
        assert (report["ok"], report["attempts"] > 1, "trying again" in result.stderr) == (True, True, True), (
            result.stderr
        )
        assert (report["kept_files"] > 0, "by comparing" in result.stderr) == (True, not has_summaries)
        assert not (workdir / "bbpipe.journal").exists()
        assert_restores(postgres, workdir, source)


def test_error_that_a_retry_cannot_cure_is_not_retried(source, workdir):
    with held("clone", source, workdir, "--json") as run:
        source.stop("immediate")
        source.set_hba("host all all 127.0.0.1/32 trust")
        run.relay.cut()
        run.relay.resume()
        result = run.running.wait()
    assert (result.returncode, "pg_hba.conf" in result.report["errors"][0]["message"]) == (1, True)
    assert result.report["attempts"] <= 4


@pytest.mark.pg(17)
def test_failed_run_says_what_it_kept_and_discard_removes_only_that(source, workdir):
    copy = workdir / "new/copy"
    said = break_once_kept(
        "clone", source, copy, source.path_of("pgbench_accounts"), "--slot=s1", f"--wal-dir={workdir}/wal"
    )
    assert all(
        words in said for words in ("are kept", 'replication slot "s1"', "same command", f"bbpipe discard {copy}")
    )
    assert source.sql(SLOTS) == [("s1",)]
    (copy / "base/mine.txt").touch()
    bbpipe("discard", copy, "--dsn", source.dsn)
    assert (set(listing(workdir)), source.sql(SLOTS)) == (
        {"new", "new/copy", "new/copy/base", "new/copy/base/mine.txt"},
        [],
    )
    assert bbpipe("discard", source.datadir, check=False).returncode == 1


@pytest.mark.slow
def test_next_run_adopts_what_a_killed_one_left_and_a_second_run_is_kept_out(postgres, source, workdir):
    with held("clone", source, workdir, "--slot=s1") as run:
        assert "another run is writing" in bbpipe("clone", source.dsn, workdir, "--slot=s1", check=False).stderr
        run.running.kill()
    wait_until(lambda: not source.sql("TABLE pg_stat_replication"), "the senders to end")
    bbpipe("clone", source.dsn, workdir, "--slot=s1")
    assert_restores(postgres, workdir, source)


@pytest.mark.pg(17)
@pytest.mark.parametrize("obstacle", ["summaries off", "summaries expired", "no SQL", "damaged journal"])
@pytest.mark.slow
def test_without_summaries_it_compares_and_without_sql_it_starts_over(obstacle, postgres, source, workdir):
    break_once_kept("clone", source, workdir, source.path_of("pgbench_accounts"))
    (workdir / "mine.txt").write_text("not bbpipe's")
    source.sql("UPDATE pgbench_accounts SET abalance = 1 WHERE aid % 5000 = 0")
    source.sql("CHECKPOINT")
    if obstacle == "summaries off":
        source.configure({"summarize_wal": "off"})
        source.start()
    elif obstacle == "no SQL":
        source.set_hba("host replication all 127.0.0.1/32 trust")
    elif obstacle == "damaged journal":
        journal = workdir / "bbpipe.journal"
        journal.write_bytes(flip_bit(journal.read_bytes(), journal.stat().st_size - 50))
    else:
        source.start()
        redo = "SELECT summarized_lsn >= redo_lsn FROM pg_get_wal_summarizer_state(), pg_control_checkpoint()"
        wait_until(lambda: source.value(redo), "the summarizer")
        for summary in sorted((source.datadir / "pg_wal/summaries").iterdir())[:-1]:
            summary.unlink()
    result = bbpipe("clone", source.dsn, workdir, "--json")
    starts_over = obstacle == "no SQL"
    assert ("starting over" in result.stderr, "by comparing" in result.stderr) == (starts_over, not starts_over)
    assert (result.report["kept_files"] == 0, result.report["received_bytes"] > 20 * MIB) == (starts_over, starts_over)
    assert (workdir / "mine.txt").read_text() == "not bbpipe's"
    if starts_over:
        (workdir / "mine.txt").unlink()
    assert_restores(postgres, workdir, source)


@pytest.mark.slow
@pytest.mark.pg(17)
def test_another_cluster_is_refused_and_damage_keeps_nothing(postgres, source, new_cluster, workdir):
    break_once_kept("clone", source, workdir / "copy", source.path_of("pgbench_accounts"))
    assert "another cluster" in bbpipe("clone", new_cluster(fresh=True).dsn, workdir / "copy", check=False).stderr
    with edit_backup(source.port, postgres.major, b"PG_VERSION", lambda whole: flip_bit(whole, 512)) as relay:
        assert bbpipe("clone", relay.dsn, workdir / "copy", check=False).returncode == 3
    assert listing(workdir) == {}


@pytest.mark.parametrize("retries", [0, 2])
def test_basebackup_retries_only_if_told_and_leaves_nothing(retries, postgres, source, workdir):
    (workdir / "more.toml").write_text(f"[source]\nretries = {retries}")
    options = {"program": "bbpipe-basebackup", "env": {"BBPIPE_CONFIG": workdir / "more.toml"}, "check": False}
    # A role that may read files would go on over SQL, which this relay does not cut.
    source.sql("CREATE ROLE plain LOGIN REPLICATION")
    with Relay(source.port, only="BASE_BACKUP", cut_after_bytes=MIB) as relay:
        result = bbpipe("-d", f"{relay.dsn} user=plain", "-cfast", "-CSs1", "-D", workdir / "copy", **options)
    assert (result.returncode, result.stderr.count("trying again")) == (1, retries), result.stderr
    assert (os.listdir(workdir), source.sql(SLOTS)) == (["more.toml"], [])


@pytest.mark.parametrize("is_chain", [False, pytest.param(True, marks=pytest.mark.pg(17))])
@pytest.mark.slow
def test_interrupted_restore_writes_no_finished_file_again(is_chain, postgres, source, workdir):
    for number in range(8):
        source.sql(f"CREATE TABLE t{number} AS TABLE pgbench_accounts")
    place, copy = workdir / "place", workdir / "copy"
    bbpipe("backup", source.dsn, place / "1", "--compress=lz4")
    if is_chain:
        source.sql("UPDATE t1 SET abalance = 1 WHERE aid % 5000 = 0; DROP TABLE t2")
        bbpipe("backup", source.dsn, place / "2", "--incremental-from=latest")
    unchanged = {source.path_of(f"t{number}") for number in range(3, 8)}
    with Running("restore", place, copy, "--set=source.max_rate=4MB") as running:
        wait_until(lambda: kept_paths(copy) & unchanged, "a large file to be kept")
        running.send_signal(signal.SIGTERM)
        assert "are kept" in running.wait().stderr
    before = {path: (copy / path).stat() for path in kept_paths(copy) if path != source.path_of("t1")}
    report = bbpipe("restore", place, copy, "--json").report
    large = [path for path, status in before.items() if status.st_size > MIB]
    assert large
    assert all((copy / path).stat().st_mtime_ns == before[path].st_mtime_ns for path in large)
    assert report["kept_files"] >= len(before)
    assert_restores(postgres, copy, source)


@pytest.mark.pg(17)
@pytest.mark.slow
def test_resumed_restore_of_a_chain_writes_a_shortened_file_again(postgres, source, workdir):
    bbpipe("backup", source.dsn, workdir / "place/1")
    source.sql("UPDATE pgbench_accounts SET abalance = 1 WHERE aid = 1")
    bbpipe("backup", source.dsn, workdir / "place/2", "--incremental-from=latest")
    copy = workdir / "copy"

    def large_kept_files():
        return [path for path in kept_paths(copy) if "base/" in path and (copy / path).stat().st_size > 100_000]

    with Running("restore", workdir / "place", copy, "--set=source.max_rate=5MB") as running:
        wait_until(large_kept_files, "a large file to be kept")
        running.send_signal(signal.SIGTERM)
        assert "are kept" in running.wait().stderr
    for path in large_kept_files():
        os.truncate(copy / path, 8192)
    bbpipe("restore", workdir / "place", copy)
    assert_restores(postgres, copy, source)


@pytest.mark.pg(17)
@pytest.mark.parametrize("name", ["base", "base/5", "pg_stat_tmp"])
@pytest.mark.sampled
def test_standby_with_a_linked_folder_is_refused_untouched(name, source, workdir):
    standby = source.make_standby()
    standby.stop()
    (standby.datadir / name).symlink_to((standby.datadir / name).rename(workdir / "other disk"))
    before = listing(standby.datadir)
    result = bbpipe("refresh", source.dsn, standby.datadir, check=False)
    assert (result.returncode, f"{name} is a link" in result.stderr, listing(standby.datadir)) == (1, True, before)


@pytest.mark.slow
@pytest.mark.pg(17)
def test_refresh_keeps_what_is_the_standbys_own(postgres, source, new_cluster, workdir):
    source.add_tablespace("stays", workdir / "stays")
    source.add_tablespace("goes", workdir / "goes")
    source.sql("CREATE TABLE doomed TABLESPACE goes AS SELECT 1; CREATE TABLE t TABLESPACE stays AS SELECT 1")
    source.sql("CREATE DATABASE old")
    copy, mappings = workdir / "copy", [f"-T{workdir}/{name}={workdir}/my-{name}" for name in ("stays", "goes")]
    bbpipe("clone", source.dsn, copy, "--standby", f"--wal-dir={workdir}/wal", *mappings)
    standby = new_cluster.adopt(copy)
    standby.restartpoint(source)
    assert "is running" in bbpipe("refresh", source.dsn, copy, check=False).stderr
    standby.stop()
    standby.configure({"work_mem": "7MB"})
    own = {"server.key": "key", "log/old.log": "log", "base/mine.txt": "note"}
    for name, content in own.items():
        (copy / name).parent.mkdir(exist_ok=True)
        (copy / name).write_text(content)
    while (copy / os.listdir(copy)[-1]).is_dir():  # Each entry is a possible mount point, and the last one counts.
        (copy / f"note{len(os.listdir(copy))}").touch()
    (source.datadir / "sources.log").touch()
    for change in ("DROP TABLE doomed", "DROP TABLESPACE goes", "DROP DATABASE old", "INSERT INTO t VALUES (2)"):
        source.sql(change)
    source.sql("UPDATE pgbench_accounts SET abalance = 1 WHERE aid % 5000 = 0")

    before = listing(workdir)
    bbpipe("refresh", source.dsn, copy, "--dry-run")
    assert listing(workdir) == before
    with held("refresh", source, copy) as run:
        wait_until(lambda: not (copy / "global/pg_control").exists(), "the directory to be unstartable")
        run.interrupt()
    assert bbpipe("clone", source.dsn, copy, check=False).returncode == 2
    report = bbpipe("refresh", source.dsn, copy, "--json").report
    assert report["received_bytes"] < 8 * MIB
    bbpipe("refresh", source.dsn, copy)

    assert {name: (copy / name).read_text() for name in own} == own
    assert not (copy / "sources.log").exists()
    assert [link.readlink().name for link in (*(copy / "pg_tblspc").iterdir(), copy / "pg_wal")] == ["my-stays", "wal"]
    assert (listing(workdir / "my-goes"), len(os.listdir(copy / "base"))) == ({}, 4)
    verifybackup(postgres, copy)
    standby.start().wait_for_catchup(source)
    assert (standby.value("SHOW work_mem"), standby.digest()) == ("7MB", source.digest())


@pytest.mark.pg(17)
@pytest.mark.parametrize("cause", ["system identifier", "diverged", "page checksums"])
@pytest.mark.slow
def test_refresh_refuses_with_the_directory_untouched(cause, source, new_cluster):
    standby, other = source.make_standby(), source
    if cause == "diverged":
        other = source.make_standby()
        other.promote()
        source.sql("CREATE TABLE later AS SELECT 1")
    standby.restartpoint(source)
    standby.stop()
    if cause == "system identifier":
        other = new_cluster(fresh=True)
    elif cause == "page checksums":
        standby.run("pg_checksums", "--disable", "-D", standby.datadir)
    before = listing(standby.datadir), (standby.datadir / "global/pg_control").read_bytes()
    for options in (["--dry-run"], []):
        result = bbpipe("refresh", other.dsn, standby.datadir, *options, check=False)
        assert (result.returncode, cause in result.stderr) == (1, True), result.stderr
    assert (listing(standby.datadir), (standby.datadir / "global/pg_control").read_bytes()) == before
