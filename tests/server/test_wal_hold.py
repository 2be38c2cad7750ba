"""The server's limits on replication slots do not cost a backup its WAL."""

import time

import pytest

from harness.cluster import SMALL_SEGMENTS
from harness.command import ONE_SHOT, Running, bbpipe, plain_run
from harness.proof import verifybackup
from harness.waiting import wait_until

SLOTS = "SELECT slot_name FROM pg_replication_slots"
LOCAL, FETCH = ["--set=source.type=local"], ["--set=wal.method=fetch"]


@pytest.fixture
def thrifty(postgres, new_cluster):
    """Makes a server with WAL segments of 1 MB, which keeps none that a replication slot does not hold."""
    no_summaries = {"summarize_wal": "off"} if postgres.major >= 17 else {}
    return lambda **settings: new_cluster(settings=no_summaries | settings, initdb_args=SMALL_SEGMENTS)


def write_wal(cluster, segments):
    for _ in range(segments):
        cluster.sql("SELECT pg_logical_emit_message(true, 'filler', ''), pg_switch_wal()")


@pytest.mark.pg(18)
@pytest.mark.parametrize("options", [FETCH, LOCAL], ids=["fetch", "local"])
@pytest.mark.sampled
def test_slot_does_not_count_as_idle(options, postgres, thrifty, workdir):
    source = thrifty(idle_replication_slot_timeout="1s")
    with Running(*plain_run(source.dsn, workdir / "copy", "--set=source.max_rate=8MB/s", *options)) as running:
        wait_until((workdir / "copy/base").exists, "the copy to begin")
        time.sleep(1.3)
        for _ in range(2):
            write_wal(source, 3)
            source.sql("CHECKPOINT")
        assert source.sql(SLOTS), "the backup ended too soon to prove anything"
        result = running.wait()
    assert (result.returncode, "slot" in result.stderr, source.sql(SLOTS)) == (0, False, []), result.stderr
    verifybackup(postgres, workdir / "copy")


@pytest.mark.pg(18)
def test_idle_timeout_is_named_if_there_is_no_second_wal_sender(new_cluster, workdir):
    source = new_cluster(settings={"idle_replication_slot_timeout": "1h", "max_wal_senders": 1})
    result = bbpipe(*plain_run(source.dsn, workdir / "copy", *FETCH, "--set=io.sync=off"))
    assert "warning: idle_replication_slot_timeout can end this backup" in result.stderr


def test_backups_own_checkpoint_does_not_cost_it_its_slot(postgres, thrifty, workdir):
    source = thrifty(max_slot_wal_keep_size="4MB", max_wal_size="1GB")
    for number, options in enumerate((FETCH, LOCAL, [], ["--set=wal.slot=s1", "--set=wal.create_slot=true"])):
        write_wal(source, 8)
        result = bbpipe(*plain_run(source.dsn, workdir / str(number), "--set=io.sync=off", *ONE_SHOT, *options))
        assert ("max_slot_wal_keep_size is 4MB" in result.stderr) == (options is FETCH)
        verifybackup(postgres, workdir / str(number))
    assert source.sql("SELECT slot_name, wal_status FROM pg_replication_slots") == [("s1", "reserved")]
