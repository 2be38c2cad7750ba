"""Each part is slowed in turn, from outside, and the verdict must name it."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from bbpipe.runner.bottleneck import MIN_ADVICE_SECONDS
from harness.checkout import CHECKOUT
from harness.command import Running, bbpipe
from harness.images import MIB, loop_image, throttled
from harness.links import SERVER_ADDRESS, shaped_links
from harness.waiting import wait_until


@pytest.fixture
def source(new_cluster):
    cluster = new_cluster()
    cluster.pgbench_init(12)
    return cluster


def hobble(running, find_pid):
    """Let that process run only now and then, until the run ends. Gives the report.

    Its turns are too short to catch up in. Other tests must neither stretch them nor take the CPU during them.
    """
    wait_until(find_pid, "the process to slow")
    pid = find_pid()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(_give_turns, running, pid).result()
    return running.wait().report


def _give_turns(running, pid):
    with suppress(OSError):
        for priority, each in enumerate((pid, 0), 1):
            os.sched_setscheduler(each, os.SCHED_FIFO, os.sched_param(priority))
    with suppress(ProcessLookupError):
        while running.process.poll() is None:
            os.kill(pid, signal.SIGSTOP)
            time.sleep(0.05)
            os.kill(pid, signal.SIGCONT)
            time.sleep(0.001)


@pytest.mark.slow
def test_slow_server(source, workdir):
    sender = "SELECT max(pid) FROM pg_stat_replication WHERE state = 'backup'"
    with Running("clone", source.dsn, workdir / "copy", "--json") as running:
        assert hobble(running, lambda: source.value(sender))["bottleneck"] == "server"


@pytest.mark.parametrize(("stage", "verdict"), [("receive", "tls"), ("parse", "parse"), ("compress", "compress")])
@pytest.mark.slow
def test_slow_stage(stage, verdict, source, workdir):
    dsn = source.tls_dsn(source.enable_tls()) if verdict == "tls" else source.dsn
    with Running("backup", dsn, workdir / "copy", "--compress=lz4", "--json") as running:
        assert hobble(running, lambda: running.stage_pids().get(stage))["bottleneck"] == verdict


def test_rate_limit(primary):
    """It writes nothing, since a disk that other tests keep busy could be the true bottleneck."""
    job = ["--config", CHECKOUT / "configs/network-test.toml", f"--set=source.dsn={primary.dsn}"]
    result = bbpipe("run", *job, "--set=source.max_rate=10MB/s", "--json")
    assert (result.report["bottleneck"], result.report["bottleneck_hint"]) == ("rate limit", None)
    assert "bottleneck" not in result.stderr


@pytest.mark.slow
def test_run_of_a_minute_gets_advice(new_cluster, workdir):
    source = new_cluster()
    rate = sum(path.stat().st_size for path in source.datadir.glob("base/*/*")) // (MIN_ADVICE_SECONDS + 2)
    result = bbpipe("backup", source.dsn, workdir / "backup", f"--max-rate={rate}")
    assert "bottleneck: rate limit (raise or remove --max-rate)" in result.stderr


@pytest.mark.parametrize("name", [".", "base.tar"], ids=["folder", "single tar"])
@pytest.mark.sampled
def test_rate_limit_holds_for_a_stored_backup(name, primary, workdir):
    rate = 25 * MIB
    bbpipe("backup", primary.dsn, workdir / "backup", "--set=wal.method=fetch")
    least_seconds = (workdir / "backup/base.tar").stat().st_size / rate
    options = [f"--max-rate={rate}", "--accept=no-manifest", "--json"]
    result = bbpipe("restore", workdir / "backup" / name, workdir / "copy", *options)
    assert result.report["seconds"] > 0.9 * least_seconds


@pytest.mark.slow
@pytest.mark.root
def test_slow_disk(source):
    with loop_image() as image, throttled(image, 40 * MIB) as wrapper:
        assert (
            bbpipe("clone", source.dsn, image.path / "copy", "--json", wrapper=wrapper).report["bottleneck"] == "disk"
        )


@pytest.mark.root
@pytest.mark.needs("ip", "tc")
@pytest.mark.slow
def test_slow_network_and_a_slow_server_behind_a_fast_one(source, workdir):
    source.set_hba("host replication all all trust")
    source.configure({"listen_addresses": "*"})
    dsn = f"host={SERVER_ADDRESS} port={source.port} user=postgres"
    with shaped_links(1, 400_000_000) as links:
        source.start(links.server)
        assert bbpipe("clone", dsn, workdir / "a", "--json", wrapper=links.client).report["bottleneck"] == "network"
    with shaped_links(1, None) as links:
        source.start(links.server)
        sender = "SELECT max(pid) FROM pg_stat_replication WHERE state = 'backup'"
        with Running("clone", dsn, workdir / "b", "--json", wrapper=links.client) as running:
            assert hobble(running, lambda: source.value(sender))["bottleneck"] == "server"
