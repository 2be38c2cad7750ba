"""The WAL that a copy needs comes with it, whatever the source does meanwhile."""

import signal
import time

import pytest

from harness.cluster import SMALL_SEGMENTS
from harness.command import ONE_SHOT, Running, bbpipe
from harness.proof import assert_restores, verifybackup
from harness.relay import Relay
from harness.waiting import wait_until

SLOTS = "SELECT slot_name, temporary FROM pg_replication_slots"


def recycle_wal(cluster):
    for _ in range(4):
        cluster.sql("SELECT pg_logical_emit_message(true, 'filler', ''), pg_switch_wal()")
        cluster.sql("CHECKPOINT")


def held_midway(cluster):
    """Holds the data back, early enough that the server is still sending it."""
    return Relay(cluster.port, only="BASE_BACKUP", stall_after_bytes=1 << 20)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["stream", "fetch"])
def test_wal_is_held_from_before_the_backup(method, postgres, new_cluster, workdir):
    source = new_cluster(initdb_args=SMALL_SEGMENTS, settings={"min_wal_size": "2MB", "max_wal_size": "2MB"})
    source.pgbench_init(1)
    setting = f"--set=wal.method={method}"
    with held_midway(source) as relay, Running("clone", relay.dsn, workdir / "copy", setting) as running:
        assert relay.stalled.wait(30)
        assert [temporary for _, temporary in source.sql(SLOTS)] == [True]
        recycle_wal(source)
        relay.resume()
        assert running.wait().returncode == 0, running.stderr
    commands = [query.split()[0] for query in relay.queries]
    assert commands.index("CREATE_REPLICATION_SLOT") < commands.index("BASE_BACKUP")
    wait_until(lambda: not source.sql(SLOTS), "the temporary slot to go")
    assert_restores(postgres, workdir / "copy", source)


def test_no_wal_when_none_is_asked_for(postgres, primary, workdir):
    result = bbpipe("clone", primary.dsn, workdir / "copy", "--set=wal.method=none")
    assert "WAL archiving is not enabled" in result.stderr
    assert not list((workdir / "copy/pg_wal").glob("0*"))
    verifybackup(postgres, workdir / "copy", "--no-parse-wal")


def test_source_on_a_later_timeline(postgres, new_cluster, workdir):
    source = new_cluster().make_standby()
    source.promote()
    source.sql("CREATE TABLE t AS SELECT 1")
    bbpipe("clone", source.dsn, workdir / "copy")
    assert (workdir / "copy/pg_wal/00000002.history").read_bytes().startswith(b"1\t")
    assert_restores(postgres, workdir / "copy", source)


@pytest.mark.slow
def test_timeline_switch_during_the_backup(postgres, new_cluster, workdir):
    first = new_cluster()
    first.pgbench_init(1)
    second = first.make_standby()
    source = second.make_standby()
    with held_midway(source) as relay, Running("clone", relay.dsn, workdir / "copy") as running:
        assert relay.stalled.wait(30)
        second.promote()
        second.sql("UPDATE pgbench_accounts SET abalance = 1")
        second.sql("CHECKPOINT")
        source.wait_for_catchup(second)
        source.sql("CHECKPOINT")
        relay.resume()
        assert running.wait().returncode == 0, running.stderr
    assert {path.name[:8] for path in (workdir / "copy/pg_wal").glob("0*")} == {"00000001", "00000002"}
    (workdir / "copy/standby.signal").unlink()
    assert new_cluster.adopt(workdir / "copy").digest() == second.digest()


@pytest.mark.slow
def test_stalled_disk_causes_no_timeout_and_no_false_flush(postgres, new_cluster, workdir):
    source = new_cluster(settings={"wal_sender_timeout": "1s"})
    source.pgbench_init(1)
    flushed = "SELECT restart_lsn FROM pg_replication_slots"
    with held_midway(source) as relay, Running("clone", relay.dsn, workdir / "copy") as running:
        assert relay.stalled.wait(30)
        source.sql("SELECT pg_logical_emit_message(true, 'filler', repeat('x', 20000))")
        wait_until(lambda: list((workdir / "copy/pg_wal").glob("0*")), "WAL to be streamed")
        before = source.value("SELECT pg_current_wal_lsn()")
        running.signal_stage("wal-write", signal.SIGSTOP)
        recycle_wal(source)
        time.sleep(3)
        assert source.value(f"SELECT ({flushed}) <= %s::pg_lsn", [before])
        running.signal_stage("wal-write", signal.SIGCONT)
        wait_until(lambda: source.value(f"SELECT ({flushed}) > %s::pg_lsn", [before]), "the slot to advance")
        relay.resume()
        assert running.wait().returncode == 0, running.stderr
    assert_restores(postgres, workdir / "copy", source)


@pytest.mark.parametrize("state", ["streaming", "backup"])
def test_terminated_sender_ends_the_run_and_its_slot(state, new_cluster, workdir):
    source = new_cluster()
    senders = "SELECT pid FROM pg_stat_replication WHERE state = %s"
    with Running(
        "clone", source.dsn, workdir / "copy", "--slot=s1", *ONE_SHOT, "--set=source.max_rate=1MB/s"
    ) as running:
        wait_until(lambda: source.sql(senders, ["streaming"]), "WAL to be streamed")
        source.sql("SELECT pg_terminate_backend(%s)", [source.value(senders, [state])])
        result = running.wait(15)
    assert result.returncode == 1
    assert "terminating connection due to administrator command" in result.stderr
    assert (source.sql(SLOTS), (workdir / "copy").exists()) == ([], False)


def test_existing_slot_is_used_and_survives_a_failure(new_cluster, workdir):
    source = new_cluster()
    source.sql("SELECT pg_create_physical_replication_slot('s1')")
    with Relay(source.port, only="BASE_BACKUP", cut_after_bytes=1 << 20) as relay:
        assert bbpipe("clone", relay.dsn, workdir / "copy", "--set=wal.slot=s1", *ONE_SHOT, check=False).returncode == 1
    wait_until(lambda: not source.sql("SELECT 1 FROM pg_stat_replication"), "the senders to end")
    bbpipe("clone", source.dsn, workdir / "copy", "--set=wal.slot=s1")
    assert source.sql("SELECT slot_name, restart_lsn IS NOT NULL FROM pg_replication_slots") == [("s1", True)]
