"""The rows for cloning."""

import re
import subprocess
import textwrap
import time
import timeit
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from bbpipe.pipeline.meters import Meter
from benchmark import datasets
from benchmark.bench import Bench, bbpipe, stage_cpu
from benchmark.chart import TERMINAL_COLUMNS
from benchmark.datasets import cached
from benchmark.drain import drain
from benchmark.finding import Finding, against, against_limit
from benchmark.limit import cipher_seconds, fio, limit_seconds
from benchmark.replay import Replay, enlarge_messages, record
from benchmark.timing import Run, Series, timed
from benchmark.watch import PeakMemory, cached_bytes, cpu_seconds_of, while_alive
from harness.cluster import Cluster
from harness.command import process_tree, program_path
from harness.images import tmpfs
from harness.links import SERVER_ADDRESS, shaped_links

NO_WAL = "--set=wal.method=none"


def plain_dsn(cluster: Cluster) -> str:
    return f"{cluster.dsn} sslmode=disable"


def cluster_bytes(cluster: Cluster) -> int:
    return int(cluster.value("SELECT sum(pg_database_size(oid)) FROM pg_database"))


def _per_cpu_second(series: Series, stage: str | None = None) -> str:
    return (
        f"{series.median(lambda run: run.output['received_bytes'] / stage_cpu(run, stage)) / 1e9:.1f} GB per CPU-second"
    )


def clone(bench: Bench) -> Iterator[Finding]:
    """The floor is the CPU time of a client that only drains the socket.

    It wakes for each 256 KiB, and `receive` for each MiB. Two cores cannot show what separate processes gain on a large
    host, so each stage's CPU time stands in for that. The time in flushes is the kernel's own count.
    """
    with bench.server() as source:
        dsn, size = plain_dsn(source), cluster_bytes(source)
        results = bench.race(
            {
                "bbpipe": lambda: bbpipe("clone", dsn, bench.out),
                "pg_basebackup": lambda: bench.pg_basebackup(dsn),
                "bbpipe-basebackup": lambda: bench.pg_basebackup(dsn, program=program_path("bbpipe-basebackup")),
                "drain": lambda: drain(source.port),
                "fio": lambda: fio(bench.out, size),
            },
            warm=source.datadir,
        )
    ours, peer, floor = results["bbpipe"], results["pg_basebackup"], results["drain"]
    for work, series in (("clone", ours), ("clone by `bbpipe-basebackup`", results["bbpipe-basebackup"])):
        yield against(work, series, "pg_basebackup", peer, 3, limit_seconds(results))
        share = series.cpu_seconds / peer.cpu_seconds
        ours_cpu, peer_cpu = (each.cpu_spread for each in (series, peer))
        yield Finding(f"{work}: client CPU", ours_cpu, f"pg_basebackup {peer_cpu}", f"{share:.0%}", "40%", share <= 0.4)
    flushing, least = (each.spread(lambda run: run.flush_seconds) for each in (ours, results["fio"]))
    yield Finding("clone: the disk's time in flushes", flushing, f"fio {least}", "")
    for stage in (None, "receive", "parse", "write"):
        cpu = partial(stage_cpu, name=stage)
        ratio = ours.median(cpu) / floor.cpu_seconds
        yield Finding(
            f"clone: CPU of the {stage or 'busiest'} stage",
            ours.spread(cpu),
            f"floor {floor.cpu_spread}",
            f"{ratio:.2f}x; {_per_cpu_second(ours, stage)}",
            *(() if stage else ("1.3x", ratio <= 1.3)),
        )


def tls(bench: Bench) -> Iterator[Finding]:
    with bench.server() as source:
        dsn, size = f"{source.dsn} sslmode=require", cluster_bytes(source)
        results = bench.race(
            {
                "bbpipe": lambda: bbpipe("clone", dsn, bench.out),
                "pg_basebackup": lambda: bench.pg_basebackup(dsn),
                "drain": lambda: drain(source.port, tls=True),
                "floor": lambda: drain(source.port),
                "fio": lambda: fio(bench.out, size),
            },
            warm=source.datadir,
        )
    ours, floor, cipher = results["bbpipe"], results["floor"].cpu_seconds, cipher_seconds(size)
    yield against("clone over TLS", ours, "pg_basebackup", results["pg_basebackup"], 2, limit_seconds(results))
    cpu_seconds, allowed = ours.median(lambda run: stage_cpu(run, "receive")), 1.4 * floor + cipher
    yield Finding(
        "clone over TLS: CPU of the receive stage",
        ours.spread(lambda run: stage_cpu(run, "receive")),
        f"floor {floor:.2f} s; cipher {cipher:.2f} s",
        f"{(cpu_seconds - cipher) / floor:.2f}x the floor, plus the cipher; {_per_cpu_second(ours, 'receive')}",
        "1.4x, plus the cipher",
        cpu_seconds <= allowed,
    )


def replayed(bench: Bench) -> Iterator[Finding]:
    """The stream is a recorded reply without WAL, sent with `sendfile`. The sender shares the cores with the stages."""
    with bench.server() as source:
        small = cached(bench.cache / f"replay-{bench.orders}-32", lambda home: record(source.port, home / "reply"))
        large = cached(
            bench.cache / f"replay-{bench.orders}-256",
            lambda home: enlarge_messages(small / "reply", home / "reply", 256 << 10),
        )
        for kibibytes, home in ((32, small), (256, large)):
            with Replay(source.port, home / "reply") as replay:
                yield _replayed(bench, replay, kibibytes, cluster_bytes(source), home)


def _replayed(bench: Bench, replay: Replay, kibibytes: int, size: int, home: Path) -> Finding:
    def drained() -> Run:
        run = drain(replay.port)
        time.sleep(0.05)
        return replace(run, output={"sender_cpu_seconds": replay.cpu_seconds})

    contenders = {
        "bbpipe": lambda: bbpipe("clone", replay.dsn, bench.out, NO_WAL),
        "drain": drained,
        "fio": lambda: fio(bench.out, size),
    }
    results = bench.race(contenders, warm=home)
    work = f"clone from a replayed stream of {kibibytes} KiB messages"
    return against_limit(work, results["bbpipe"], limit_seconds(results))


def small_files(bench: Bench) -> Iterator[Finding]:
    """bbpipe writes small files through the page cache too, so here it is timed as its peers are."""
    with bench.server(datasets.small_tables(40_000)) as source:
        dsn = plain_dsn(source)
        results = bench.race(
            {
                "bbpipe": lambda: bench.peer([program_path(), "clone", dsn, bench.out, "--json"]),
                "fsync": lambda: bench.pg_basebackup(dsn),
                "syncfs": lambda: bench.pg_basebackup(dsn, "--sync-method=syncfs"),
            },
            warm=source.datadir,
        )
    work = "clone of 40,000 small files"
    yield against(work, results["bbpipe"], "pg_basebackup", results["fsync"], 1.8)
    yield replace(against(work, results["bbpipe"], "its `--sync-method=syncfs`", results["syncfs"], 1), bars={})


def empty(bench: Bench) -> Iterator[Finding]:
    with bench.server(datasets.empty()) as source:
        dsn = plain_dsn(source)
        contenders = {"bbpipe": lambda: bbpipe("clone", dsn, bench.out), "peer": lambda: bench.pg_basebackup(dsn)}
        ours, peer = bench.race(contenders, warm=source.datadir).values()
    extra = ours.seconds - peer.seconds
    yield Finding(
        "clone of an empty cluster", str(ours), f"pg_basebackup {peer}", f"{extra:+.2f} s", "+0.25 s", extra <= 0.25
    )


def _peak_mebibytes(bench: Bench, dataset: datasets.Dataset) -> tuple[float, Run, int]:
    with bench.server(dataset) as source:
        bench.clear()
        memory = PeakMemory()
        run = bbpipe("clone", plain_dsn(source), bench.out, watch=memory.watch)
        return memory.mebibytes, run, cached_bytes(bench.out)


def memory(bench: Bench) -> Iterator[Finding]:
    tenth, _, _ = _peak_mebibytes(bench, datasets.shop(bench.orders // 10))
    whole, run, cached_size = _peak_mebibytes(bench, datasets.shop(bench.orders))
    bench.clear()
    met = whole <= 200 and whole <= 1.05 * tenth
    reference = f"{tenth:.0f} MiB at a tenth of the bytes"
    yield Finding(
        "clone: memory (PSS)", f"{whole:.0f} MiB", reference, f"{whole / tenth:.2f}x", "200 MiB; the same", met
    )
    share = cached_size / run.output["bytes"]
    yield Finding("clone: left in the page cache", f"{cached_size >> 20} MiB", "", f"{share:.2%}", "1%", share < 0.01)


def million_files(bench: Bench) -> Iterator[Finding]:
    """The source is on tmpfs: a host that pages out idle cache would make it cold during the longer run alone."""
    series, memory = {}, PeakMemory()
    for count in (100_000, 1_000_000):
        with tmpfs(8 << 30) as home, replace(bench, cache=home).server(datasets.loose_files(count)) as source:
            command = [program_path(), "clone", plain_dsn(source), bench.out, "--json"]
            series[count] = bench.race({"bbpipe": partial(timed, command, memory.watch)})["bbpipe"]
    few, many = (
        each.spread(lambda run: 1e6 * run.seconds / run.output["verified_files"], "µs") for each in series.values()
    )
    ratio, peak = series[1_000_000].seconds / series[100_000].seconds / 10, memory.mebibytes
    work = "a million small files"
    yield Finding(f"{work}: time per file", many, f"at 100,000: {few}", f"{ratio:.2f}x", "1.3x", ratio <= 1.3)
    yield Finding(f"{work}: memory (PSS)", f"{peak:.0f} MiB", "", "", "400 MiB", peak <= 400)


def mptcp(bench: Bench) -> Iterator[Finding]:
    dataset, settings = datasets.shop(bench.orders // 2), {"listen_addresses": "*"}
    with shaped_links(2, 400_000_000) as links, bench.server(dataset, {"listen_addresses": ""}) as source:
        source.set_hba("host replication all all trust")
        source.stop()
        with Cluster.adopt(bench.postgres, source.datadir, settings, start=False) as remote:
            remote.start([*links.server, "mptcpize", "run"])
            dsn = f"host={SERVER_ADDRESS} port={remote.port} user=postgres sslmode=disable"
            ours = [program_path(), "clone", dsn, bench.out, "--set=source.mptcp=require"]
            peer = [bench.postgres.bin("pg_basebackup"), "-d", dsn, "-D", bench.out, "-c", "fast"]
            contenders = {
                "bbpipe": lambda: timed([*links.client, *ours]),
                "peer": lambda: timed([*links.client, *peer]),
            }
            results = bench.race(contenders, warm=source.datadir)
            remote.stop()
        source.set_hba("host all all 127.0.0.1/32 trust", "host replication all 127.0.0.1/32 trust")
    work = "clone of half the bytes over two links of 400 Mbit/s"
    yield against(work, results["bbpipe"], "pg_basebackup", results["peer"], 1.8)


def display(bench: Bench) -> Iterator[Finding]:
    """The client and the supervisor do nothing else while data flows, so their CPU time is the display's.

    The counters' share is calculated from their number and the time of one update.
    """
    spent: list[float] = []

    def watch(pid: int) -> None:
        spent.clear()
        for _ in while_alive(pid, 0.1):
            if len(tree := process_tree(pid)) > 5 and (bench.out / "backup_label").exists():
                spent.append(sum(map(cpu_seconds_of, tree[:2])))

    def run() -> Run:
        done = timed([program_path(), "clone", dsn, bench.out, "--json", "--progress=bar"], watch)
        # Each of three stages updates counters about four times for each 512 KiB.
        counters = 12 * (done.output["bytes"] >> 19) * update_seconds
        return replace(done, output=(max(spent) - spent[0] + counters) / done.cpu_seconds * 100)

    meter = Meter()
    update_seconds = timeit.timeit(lambda: meter.add_starved(time.monotonic() - time.monotonic()), number=10**5) / 10**5
    with bench.server() as source:
        dsn = plain_dsn(source)
        series = bench.race({"bbpipe": run}, warm=source.datadir)["bbpipe"]
    met = series.median(lambda run: run.output) < 2
    yield Finding(
        "clone: counters and display", series.spread(lambda run: run.output, "%"), "of its CPU time", "", "2%", met
    )


def screen(bench: Bench) -> list[str]:
    """What a terminal shows halfway through a clone, and at its end."""
    with bench.server() as source:
        bench.clear()
        subprocess.run(f"cat {source.datadir}/base/*/* >/dev/null", shell=True, check=True)
        command = [str(program_path()), "clone", plain_dsn(source), str(bench.out), "--progress=bar"]
        frames = re.split(
            r"\x1b\[\d+F\x1b\[J", subprocess.run(command, capture_output=True, text=True, check=True).stderr
        )
        bench.clear()
    # On a terminal, the lines have no timestamps.
    summary = re.sub(r"(?m)^\S+Z ", "", frames[-1]).replace(str(bench.out), "DIR")
    ending = [part for line in summary.splitlines() for part in textwrap.wrap(line, TERMINAL_COLUMNS)]
    return ["$ bbpipe clone DSN DIR", *frames[2 * len(frames) // 3].splitlines(), "...", *ending]
