"""diagnose finds the slowest part, and leaves nothing behind."""

import os
import signal
import time

import pytest

from harness.checkout import CHECKOUT
from harness.command import Running, bbpipe
from harness.images import MIB, loop_image, throttled
from harness.trees import listing
from harness.waiting import wait_until

EXAMPLE = CHECKOUT / "configs/clone.toml"


def aimed(source, path):
    return ["-c", EXAMPLE, f"--set=source.dsn={source.dsn}", f"--set=target.path={path}"]


def test_diagnose_climbs_the_ladder_and_leaves_nothing(postgres, new_cluster, workdir):
    source = new_cluster()
    source.add_tablespace("space", workdir / "space")
    before = listing(workdir)
    result = bbpipe("diagnose", *aimed(source, workdir / "copy"), "--seconds=1", "--json")
    assert "checkpoint" in result.stderr.splitlines()[0]
    rates = [rung["bytes_per_second"] for rung in result.report["rungs"]]
    assert [bool(rate) for rate in rates] == [postgres.major >= 15, True, True, True]
    assert (listing(workdir), source.sql("TABLE pg_replication_slots")) == (before, [])


def test_trial_whose_time_is_up_only_after_its_commit_leaves_nothing(primary, workdir):
    # The rate gives the test time to stop the command, which then reads the run's progress late.
    with Running(
        "diagnose", *aimed(primary, workdir / "copy"), "--seconds=1", "--set=source.max_rate=16MiB"
    ) as running:
        wait_until(lambda: any(workdir.glob("bbpipe-diagnose-*/base/*/*")), "the copy to begin")
        running.send_signal(signal.SIGSTOP)
        wait_until(lambda: any(workdir.glob("bbpipe-diagnose-*/global/pg_control")), "the commit")
        time.sleep(1)
        running.send_signal(signal.SIGCONT)
        assert (running.wait().returncode, os.listdir(workdir)) == (0, [])


@pytest.mark.root
@pytest.mark.slow
def test_diagnose_stops_a_slow_step_and_blames_the_disk(primary):
    with loop_image() as image, throttled(image, 8 * MIB) as wrapper:
        result = bbpipe("diagnose", *aimed(primary, image.path), "--seconds=1", wrapper=wrapper)
        assert os.listdir(image.path) == ["lost+found"]
    assert "conclusion: the target disk" in result.stdout


@pytest.mark.pg(15)
def test_diagnose_takes_a_dsn_and_blames_the_servers_gzip(primary):
    said = bbpipe("diagnose", primary.dsn, "--seconds=1", "--set=source.compression=gzip:9").stdout
    assert ("the server's compression is the limit" in said, "its disks" in said) == (True, False)
