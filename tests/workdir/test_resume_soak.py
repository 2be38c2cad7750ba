"""Breaks a clone or a refresh at random points, in every way, while the source changes.

`--group soak` runs 200 seeds.
"""

import os
import random
import signal
import subprocess
import time

import pytest

from harness.breaks import held
from harness.command import bbpipe
from harness.images import MIB, loop_image
from harness.proof import assert_sound
from harness.trees import is_running
from harness.waiting import wait_until
from harness.workloads import Churn

WAYS = ["interrupt", "kill", "cut", "restart", "full disk", "power cut", "failover"]
SEGMENT_BYTES = 1024 * MIB
SEEDS = [pytest.param(seed, marks=[pytest.mark.on_demand("soak")] * (seed > 2)) for seed in range(200)]


def add_relation_of_two_segments(cluster):
    """Its first segment is nearly all empty pages, so it is quick to make."""
    cluster.sql("CREATE TABLE wide WITH (autovacuum_enabled = off) AS SELECT 0 AS id, 'x' AS filler")
    path = cluster.datadir / cluster.path_of("wide")
    cluster.stop()
    os.truncate(path, SEGMENT_BYTES)
    cluster.start()
    cluster.sql("INSERT INTO wide SELECT id, repeat('x', 200) FROM generate_series(1, 9000) AS id")
    assert path.with_suffix(".1").stat().st_size > MIB


def change_second_segment(cluster, generator):
    cluster.sql("DELETE FROM wide WHERE id > %s", [generator.randint(3000, 8000)])
    cluster.sql("UPDATE wide SET filler = 'changed' WHERE id %% 700 = %s", [generator.randrange(700)])


@pytest.mark.root
@pytest.mark.pg(17)
@pytest.mark.parametrize("seed", SEEDS)
def test_result_equals_the_source(seed, postgres, new_cluster, workdir):
    generator, is_wide = random.Random(seed), seed % 40 == 3
    command = "refresh" if seed % 3 == 2 else "clone"
    ways = [WAYS[(3 * seed + step) % len(WAYS)] for step in range(3)]
    generator.shuffle(ways)
    source = new_cluster(settings={"autovacuum": "off", "wal_keep_size": "1GB"})
    oid = source.add_tablespace("space", workdir / "space")
    churn = Churn(source, seed, "space")
    if is_wide:
        add_relation_of_two_segments(source)
    lagging = source.make_standby() if "failover" in ways else None

    with loop_image(generator.choice(["ext4", "xfs"]), size_bytes=(4 if is_wide else 1) * 1024 * MIB) as image:
        copy = image.path / "copy"
        old_places = [workdir / "space", *([f"{lagging.datadir}-tablespace{oid}"] if lagging else [])]
        options = [
            "--set=source.retries=0",
            *(f"--set=target.tablespaces.{old}={image.path}/{n}" for n, old in enumerate(old_places)),
        ]
        if command == "refresh":
            bbpipe("clone", source.dsn, copy, "--standby", *options)
            with new_cluster.adopt(copy) as replica:
                churn.steps(3)
                replica.restartpoint(source)
                churn.steps(2)
                replica.wait_for_catchup(source)
                replica.stop()
            options = options[:1]

        for way in ways:
            churn.steps(generator.randint(1, 4))
            if is_wide:
                change_second_segment(source, generator)
            point = generator.choice([None, generator.randrange(40 * MIB), generator.randrange(4 * MIB)])
            with held(command, source, copy, *options, after_bytes=point) as run:
                if way == "failover":
                    lagging.wait_for_catchup(source)
                    lagging.stop()
                churn.steps(generator.randint(0, 3), databases=False)
                if way == "failover" and point:
                    source.sql("CHECKPOINT")
                    run.relay.has_stalled = False
                    run.relay.resume()
                    run.relay.stalled.wait(30)
                time.sleep(generator.choice([0, 0.3, 0.3]))
                break_off(way, run, source, image)
            if way == "failover":
                source.stop("immediate")
                source = churn.cluster = lagging.start()
                source.promote()
            if (copy / "global/pg_control").exists():
                command, options = "refresh", options[:1]

        churn.steps(2)
        bbpipe(command, source.dsn, copy, *options)
        (copy / "standby.signal").unlink(missing_ok=True)
        assert_sound(postgres, copy, source)


def break_off(way, run, source, image):
    pids = run.running.descendants()
    if way in ("kill", "power cut"):
        if way == "power cut":
            image.shut_down()
        if run.running.process.poll() is None:
            os.killpg(run.running.pid, signal.SIGKILL)
    elif way == "full disk":
        free = os.statvfs(image.path)
        subprocess.run(
            ["fallocate", "-l", str(free.f_bfree * free.f_frsize - MIB // 2), image.path / "filler"],
            capture_output=True,
        )
        run.relay.has_stalled = True
        run.relay.resume()
    elif way == "restart":
        source.stop("immediate")
        source.start()
        run.relay.cut()
    elif way == "interrupt":
        run.running.send_signal(signal.SIGINT)
    else:
        run.relay.cut()
    result = run.running.wait()
    assert "internal error" not in result.stderr and "Traceback" not in result.stderr and result.returncode != 3, (
        result.stderr
    )
    wait_until(lambda: not any(map(is_running, pids)), "its processes to end")
    if way == "power cut":
        image.remount()
    (image.path / "filler").unlink(missing_ok=True)
