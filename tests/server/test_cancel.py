"""A run that ends early leaves nobody working or waiting for it on the server."""

import os
import signal

import pytest

from harness.command import ONE_SHOT, Running, bbpipe, plain_run
from harness.relay import Relay
from harness.waiting import wait_until

SLOTS = "SELECT slot_name FROM pg_replication_slots"
BACKUPS = "SELECT phase FROM pg_stat_progress_basebackup"
LOCAL, FETCH = ["--set=source.type=local"], ["--set=wal.method=fetch"]


@pytest.fixture
def slow_to_compress(new_cluster):
    """A server that takes minutes to gzip one file, which comes first because it is in a tablespace."""
    source = new_cluster()
    oid = source.add_tablespace("space", source.datadir.with_name("space"))
    [folder] = (source.datadir / f"pg_tblspc/{oid}").iterdir()
    two_letters = bytes(b"ab"[number % 2] for number in range(256))
    (folder / "slow").write_bytes(os.urandom(1 << 20).translate(two_letters) * 60)
    return source


@pytest.mark.pg(15)
@pytest.mark.slow
def test_diagnose_cancels_a_backup_that_the_server_is_compressing(slow_to_compress):
    job = ["source.type=replication", f"source.dsn={slow_to_compress.socket_dsn}", "source.compression=gzip:9"]
    options = [f"--set={setting}" for setting in [*job, "target.type=blackhole"]]
    bbpipe("diagnose", "--config=/dev/null", *options, "--seconds=1")
    wait_until(lambda: not slow_to_compress.sql(BACKUPS), "the backups to end", 3)


@pytest.mark.pg(15)
@pytest.mark.sampled
def test_server_stops_compressing_even_for_a_killed_run(slow_to_compress):
    source = slow_to_compress
    options = ["-d", source.dsn, "-cfast", "-Xnone", "--target=blackhole", "--compress=gzip:9"]
    with Running(*options, program="bbpipe-basebackup") as running:
        wait_until(lambda: source.sql(f"{BACKUPS} WHERE backup_streamed > 3e5"), "the slow file")
        running.signal_stage("receive", signal.SIGKILL)
        assert running.wait().returncode == 1
    wait_until(lambda: not source.sql(BACKUPS), "the backup to end", 30)


@pytest.mark.parametrize("options", [FETCH, LOCAL], ids=["replication", "local"])
def test_interrupted_run_leaves_nobody_waiting_for_the_checkpoint(options, new_cluster, workdir):
    source = new_cluster()
    source.sql("CREATE TABLE t AS SELECT generate_series(1, 100000)")
    waiting = "SELECT FROM pg_stat_activity WHERE wait_event IN ('CheckpointStart', 'CheckpointDone')"
    with Running(*plain_run(source.dsn, workdir / "copy", "--set=source.checkpoint=spread", *options)) as running:
        wait_until(lambda: source.sql(waiting), "the wait for the checkpoint")
        running.send_signal(signal.SIGINT)
        assert running.wait().returncode == 130
    wait_until(lambda: not source.sql(waiting) and not source.sql(SLOTS), "the backup to end", 3)
    assert "canceling statement due to user request" in source.log()


def test_failed_run_leaves_nobody_waiting_for_the_archiver(new_cluster, workdir):
    source = new_cluster(settings={"archive_mode": "on", "archive_command": "false"})
    options = ["--set=wal.method=none", "--no-archive", *ONE_SHOT]
    with Relay(source.port) as relay, Running("clone", relay.dsn, workdir / "copy", *options) as running:
        wait_until(lambda: source.sql(BACKUPS) == [("waiting for wal archiving to finish",)], "the wait")
        relay.cut()
        assert running.wait().returncode == 1
    wait_until(lambda: not source.sql(BACKUPS), "the backup to end", 3)
