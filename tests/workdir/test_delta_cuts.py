"""Cuts the power under a delta, and after it. `--group cuts` has 60 seeds."""

import os
import random
import signal
import subprocess
from contextlib import suppress

import pytest

from harness.account import scratch_dir
from harness.cluster import Cluster
from harness.command import Running, bbpipe
from harness.damage import damage_at_random
from harness.images import loop_image
from harness.proof import assert_restores
from harness.trees import is_running
from harness.waiting import wait_until

pytestmark = [pytest.mark.root, pytest.mark.needs("xfs_io")]
SEEDS = [pytest.param(seed, marks=[pytest.mark.on_demand("cuts")] * (seed not in (0, 3))) for seed in range(60)]


@pytest.fixture(scope="module")
def failover(postgres):
    """A former primary that has committed more and crashed, its successor, and a backup of that."""
    with scratch_dir() as home, Cluster.create(postgres, home / "old", {"autovacuum": "off"}) as old:
        old.pgbench_init(2)
        new = old.make_standby()
        new.promote()
        old.sql("UPDATE pgbench_accounts SET abalance = -1 WHERE aid % 500 = 0")
        old.sql("CHECKPOINT")
        old.stop("immediate")
        new.sql("UPDATE pgbench_accounts SET abalance = 1 WHERE aid % 300 = 1")
        bbpipe("backup", new.dsn, home / "backup", "--compress=lz4")
        yield old, new, home / "backup"


def command_for(way, failover, directory):
    _, new, backup = failover
    source = ["refresh", new.dsn, directory, "--standby"] if way == "refresh" else ["restore", backup, directory]
    return [*source, "--delta"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_same_command_finishes_after_a_power_cut(seed, failover, postgres):
    generator, (old, new, _) = random.Random(seed), failover
    with loop_image(["ext4", "xfs"][seed // 2 % 2]) as image:
        directory = image.path / "data"
        subprocess.run(["cp", "-a", old.datadir, directory], check=True)
        damage_at_random(directory, generator)
        with (directory / "postgresql.conf").open("a") as conf:
            conf.write("# mine\n")
        subprocess.run(["sync", "--file-system", directory], check=True)
        old_control = (directory / "global/pg_control").read_bytes()
        command = command_for(["refresh", "restore"][seed % 2], failover, directory)
        for _ in range(2):
            with Running(*command) as running:
                wait_until(lambda: (directory / "bbpipe.journal").exists() or running.process.poll() is not None, "it")
                with suppress(subprocess.TimeoutExpired):
                    running.wait(generator.choice([generator.uniform(0, 0.1), generator.uniform(0, 0.8)]))
                pids = running.descendants()
                image.shut_down()
                with suppress(ProcessLookupError):
                    os.killpg(running.pid, signal.SIGKILL)
                running.wait()
            wait_until(lambda pids=pids: not any(map(is_running, pids)), "every process to end")
            image.remount()
            control = directory / "global/pg_control"
            if control.exists() and control.read_bytes() == old_control:
                assert not list(directory.glob("pg_wal/bbpipe-*")) and not (directory / "backup_label").exists()
        bbpipe(*command)
        image.power_cut()
        assert any("# mine" in path.read_text() for path in directory.rglob("postgresql.conf"))
        kept_wal = {path.name: path for path in sorted(directory.glob("pg_wal/bbpipe-*/00000001*"), reverse=True)}
        last = max(path for path in old.datadir.glob("pg_wal/00000001*") if path.name in kept_wal)
        assert kept_wal[last.name].read_bytes() == last.read_bytes()
        assert_restores(postgres, directory, new)


@pytest.mark.parametrize("sync", ["auto", "fsync"])
@pytest.mark.parametrize("way", ["refresh", "restore"])
@pytest.mark.sampled
def test_equal_pages_that_were_only_in_the_cache_survive_a_power_cut(way, sync, failover, postgres):
    _, new, backup = failover
    with loop_image("xfs") as image:
        directory = image.path / "data"
        unsynced = ["--set=io.direct=off", "--set=io.sync=off"]
        bbpipe("restore", backup, directory, *unsynced)
        report = bbpipe(*command_for(way, failover, directory), unsynced[0], f"--set=io.sync={sync}", "--json").report
        assert report["kept_files"] > 500
        image.power_cut()
        assert_restores(postgres, directory, new)
