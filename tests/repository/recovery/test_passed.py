"""What a server did between the backup and the target cannot make a recovery wrong without a word."""

import shutil
import tarfile

import pytest

from harness.account import make_server_dir
from harness.archiving import archive_now, await_flush, pushing_to, recovered, service, stored_names, switch_wal
from harness.command import Running, bbpipe
from harness.marks import (
    mark,
    marking_server,
    marks_after,
    marks_in,
    recover,
    refusal,
    restore,
    status_findings,
    ways_on,
)
from harness.proof import verifybackup
from harness.relay import Relay
from harness.waiting import wait_until
from histories.clock import clock_environment, find_libfaketime


@pytest.fixture
def place(workdir):
    return workdir / "place"


@pytest.fixture
def source(new_cluster, place):
    return marking_server(new_cluster, place)


@pytest.mark.parametrize("has_commit", [True, False])
@pytest.mark.sampled
def test_time_before_a_drop_database_brings_it_back(has_commit, source, place, postgres, workdir):
    source.sql("CREATE DATABASE app")
    source.sql("CREATE TABLE t AS SELECT generate_series(1, 100)", dbname="app")
    bbpipe("backup", source.dsn, place / "a")
    moment = mark(source, 1).time if has_commit else source.value("SELECT clock_timestamp()::text")
    xid = source.value("SELECT txid_snapshot_xmax(txid_current_snapshot())")
    source.sql("DROP DATABASE app")
    archive_now(source)
    restore(place, workdir, f"--target-time={moment}")
    with recovered(postgres, workdir / "copy") as server:
        assert server.sql("SELECT count(*) FROM t", dbname="app") == [(100,)]
        assert marks_in(server) == [1] * has_commit
    assert "drops a database" in refusal(place, workdir, f"--target-xid={xid}", "--target-exclusive")


@pytest.mark.slow
def test_tablespace_that_replay_would_overwrite_is_refused(source, place, postgres, workdir):
    bbpipe("backup", source.dsn, place / "a")
    before = mark(source, 1)
    source.add_tablespace("space", workdir / "space")
    source.sql("ALTER TABLE marks SET TABLESPACE space")
    mark(source, 2)
    archive_now(source)
    assert "[new-tablespace]" in bbpipe("status", place).stdout
    assert "would overwrite" in refusal(place, workdir, "--target-latest")
    assert "tablespace" not in restore(place, workdir, f"--target-name={before.name}", "--dry-run").stderr
    source.stop()
    shutil.rmtree(workdir / "space")
    earlier, accepting = ways_on(place, workdir, "new-tablespace")
    assert marks_after(postgres, workdir, earlier) == [1]
    assert not (workdir / "space").exists()
    make_server_dir(workdir / "space")
    bbpipe("restore", place, workdir / "other", "--replace", "--dry-run")
    assert marks_after(postgres, workdir, accepting) == [1, 2]


def test_pause_before_a_drop_table_leaves_the_table_readable(source, place, new_cluster, workdir):
    bbpipe("backup", source.dsn, place / "a")
    moment = mark(source, 1).time
    source.sql("DROP TABLE marks")
    archive_now(source)
    restore(place, workdir, f"--target-time={moment}", "--target-action=pause")
    server = new_cluster.adopt(workdir / "copy")
    wait_until(lambda: server.value("SELECT pg_is_wal_replay_paused()"), "the pause")
    assert not server.sql("SELECT FROM pg_locks WHERE mode = 'AccessExclusiveLock'")
    assert marks_in(server) == [1]


@pytest.mark.slow
def test_each_stretch_has_its_own_segment_size(source, place, postgres, workdir):
    bbpipe("backup", source.dsn, place / "a")
    early = mark(source, 1)
    mark(source, 2)
    last = archive_now(source)
    source.stop()
    source.run("pg_resetwal", "--wal-segsize=4", "-l", f"{last[:8]}{1:08X}{1:08X}", source.datadir)
    source.configure({"min_wal_size": "16MB", "max_wal_size": "64MB"})
    source.start()
    mark(source, 3)
    archive_now(source)
    assert status_findings(place) == ["wal-gap"]
    bbpipe("backup", source.dsn, place / "b")
    mark(source, 4)
    archive_now(source)
    for kind in ("time", "name"):
        assert recover(postgres, place, workdir, f"--target-{kind}={getattr(early, kind)}") == ("a", [1])
    assert recover(postgres, place, workdir) == ("b", [1, 2, 3, 4])
    assert len(bbpipe("list", place, "--wal", "--json").report[0]["windows"]) == 2
    bbpipe("verify", place)
    bbpipe("expire", place, "--keep=2")
    assert recover(postgres, place, workdir, f"--target-time={early.time}") == ("a", [1])
    bbpipe("expire", place, "--keep=1")
    assert stored_names(place)[0] > last
    assert recover(postgres, place, workdir) == ("b", [1, 2, 3, 4])


@pytest.mark.slow
@pytest.mark.skipif(not find_libfaketime(), reason="needs libfaketime")
def test_time_that_the_clock_showed_twice_is_refused(source, place, postgres, workdir):
    source.start(environment=clock_environment(-3))
    bbpipe("backup", source.dsn, place / "a", env=clock_environment(-3))
    for number, days in ((1, -2), (2, 0), (3, -2), (4, 0)):
        source.start(environment=clock_environment(days))
        mark(source, number)
    archive_now(source)
    yesterday = source.value("SELECT (now() - interval '1 day')::text")
    ways = ways_on(place, workdir, "clock-set-back", f"--target-time={yesterday}")
    assert [marks_after(postgres, workdir, each) for each in ways] == [[1, 2, 3], [1]]


@pytest.mark.slow
def test_raised_limits_are_set_and_minimal_wal_ends_the_window(source, place, postgres, workdir):
    bbpipe("backup", source.dsn, place / "a")
    source.configure({"max_connections": 150, "max_prepared_transactions": 3})
    source.start()
    early = mark(source, 1)
    summaries = {"summarize_wal": "off"} if postgres.major >= 17 else {}
    source.configure({"wal_level": "minimal", "archive_mode": "off", "max_wal_senders": 0, **summaries})
    source.start()
    source.sql("INSERT INTO marks VALUES (2)")
    source.configure({"wal_level": "replica", "archive_mode": "on", "max_wal_senders": 10})
    source.start()
    late = mark(source, 3)
    archive_now(source)
    assert "wal_level was minimal" in refusal(place, workdir, f"--target-name={late.name}")
    for target in ("--accept=wal-gap", f"--target-time={early.time}"):
        assert recover(postgres, place, workdir, target)[1] == [1]
    [window] = bbpipe("list", place, "--wal", "--json").report[0]["windows"]
    assert source.value("SELECT %s::timestamptz < %s::timestamptz", [window["end_time"], early.time])
    assert "wal_level was minimal" in bbpipe("verify", place, check=False).stderr


def test_standby_is_told_of_the_commits_that_it_is_not_given(new_cluster, place, workdir):
    source = marking_server(new_cluster, place, archive_mode="off")
    with service(source.dsn, place):
        bbpipe("backup", source.dsn, place / "a")
        switch_wal(source)
        point = mark(source, 1)
        await_flush(source)
    assert "a standby is not given" in refusal(place, workdir, "--standby", f"--target-time={point.time}")


def test_verify_fails_if_archiving_began_after_the_last_backup(new_cluster, place):
    source = marking_server(new_cluster, place, archive_command="true")
    bbpipe("backup", source.dsn, place / "a")
    archive_now(source)
    source.configure(pushing_to(place))
    source.start()
    archive_now(source)
    result = bbpipe("verify", place, "--json", check=False)
    assert (result.returncode, [each["code"] for each in result.report["findings"]]) == (3, ["wal-gap"])


@pytest.mark.parametrize("wal", ["stream", "none"])
def test_transaction_that_is_prepared_during_the_backup_is_there_at_the_first_start(
    wal, postgres, new_cluster, place, workdir
):
    source = marking_server(new_cluster, place, max_prepared_transactions=2)
    # The server sends this first, and it is more than the sockets hold.
    source.add_tablespace("space", workdir / "space")
    (next((workdir / "space").iterdir()) / "ballast").write_bytes(bytes(48 << 20))
    source.sql("BEGIN; INSERT INTO marks VALUES (1); PREPARE TRANSACTION 'early'")
    with (
        Relay(source.port, only="BASE_BACKUP", stall_after_bytes=1 << 16) as relay,
        Running("backup", relay.dsn, place / "a", f"--set=wal.method={wal}") as running,
    ):
        wait_until(lambda: any(place.glob("a/[0-9]*.tar.unfinished")), "the copy to begin")
        source.sql("SELECT txid_current()")  # The fault spares the very first transaction after the checkpoint.
        source.sql("BEGIN; INSERT INTO marks VALUES (2); PREPARE TRANSACTION 'late'")
        source.sql("CHECKPOINT")
        relay.resume()
        assert running.wait().returncode == 0
    with tarfile.open(place / "a/base.tar") as stored:
        assert len([name for name in stored.getnames() if name.startswith("pg_twophase/")]) == 2
    restore(place / "a", workdir, f"--tablespace-dir={workdir}/spaces")
    if wal == "stream":
        verifybackup(postgres, workdir / "copy")
    with recovered(postgres, workdir / "copy") as server:
        assert server.sql("SELECT gid FROM pg_prepared_xacts ORDER BY 1") == [("early",), ("late",)]
