"""diagnose finds the slowest part, and leaves nothing behind."""

import os

import pytest

from harness.checkout import CHECKOUT
from harness.command import bbpipe
from harness.images import MIB, loop_image, throttled
from harness.trees import listing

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
