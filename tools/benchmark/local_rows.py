"""The rows for backups on the database host."""

import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from statistics import quantiles

from benchmark import datasets
from benchmark.bench import Bench, bbpipe, evict
from benchmark.clone_rows import cluster_bytes, plain_dsn
from benchmark.finding import Finding, against, against_limit
from benchmark.limit import fio_read
from benchmark.pgbackrest import Backrest
from benchmark.timing import Run, timed
from benchmark.watch import cached_bytes
from harness.cluster import Cluster
from harness.command import program_path
from harness.images import control_group, tmpfs

PROBE_SECONDS = 6
PROBE_MEGABYTES_PER_SECOND = 400


def _blackhole(source: Cluster, *settings: str) -> list[object]:
    job = [
        f"--set={each}"
        for each in ("source.type=local", f"source.dsn={source.dsn}", "target.type=blackhole", *settings)
    ]
    return [program_path(), "run", "--config=/dev/null", *job, "--json"]


def full(bench: Bench) -> Iterator[Finding]:
    with bench.server(settings=Backrest.SETTINGS) as source:
        results = bench.race(
            {
                "bbpipe": lambda: bbpipe("backup", "--local", source.dsn, bench.out, "--compress=lz4"),
                "pgbackrest": lambda: Backrest(source).back_up(bench.out),
                "blackhole": lambda: timed(_blackhole(source)),
                "fio": lambda: fio_read(source.datadir),
            },
            cold=source.datadir,
        )
    ours, peer, read, disk = results.values()
    yield against("local backup, lz4", ours, "pgBackRest", peer, 2)
    share = ours.cpu_seconds / peer.cpu_seconds
    mine, theirs = (series.cpu_spread for series in (ours, peer))
    yield Finding("local backup, lz4: CPU", mine, f"pgBackRest {theirs}", f"{share:.0%}", "60%", share <= 0.6)
    yield replace(against_limit("local read to a blackhole", read, disk.seconds), reference=f"fio {disk}")


def incremental(bench: Bench) -> Iterator[Finding]:
    with bench.changing_server() as source:
        parent = source.datadir.with_name("parent")
        bbpipe("backup", "--local", source.dsn, parent, "--compress=lz4")
        for share, factor in ((0.1, 2), (0.33, 1), (0.57, 1)):
            changed_bytes = datasets.change_blocks(source, share)
            contenders = {
                "bbpipe": lambda: bbpipe("backup", "--local", source.dsn, bench.out, f"--incremental-from={parent}"),
                "peer": lambda: bench.pg_basebackup(plain_dsn(source), "-Ft", "-i", parent / "backup_manifest"),
            }
            ours, peer = bench.race(contenders, cold=source.datadir).values()
            finding = against(f"local incremental, {share:.0%} changed", ours, "pg_basebackup", peer, factor)
            yield finding if factor > 1 else replace(finding, bars={})
            if factor > 1:
                read_bytes = ours.median(lambda run: run.read_bytes)
                ratio, work = read_bytes / changed_bytes, "local incremental, 10% changed: read from disk"
                reference = f"{changed_bytes >> 20} MiB changed"
                yield Finding(work, f"{read_bytes / 2**20:.0f} MiB", reference, f"{ratio:.2f}x", "1.3x", ratio <= 1.3)


def page_cache(bench: Bench) -> Iterator[Finding]:
    with bench.server() as source, ExitStack() as stack:
        size = cluster_bytes(source)
        evict(source.datadir)
        before = cached_bytes(source.datadir)
        timed(_blackhole(source))
        added = max(0, cached_bytes(source.datadir) - before)
        work = "local backup: added to the page cache"
        yield Finding(work, f"{added >> 20} MiB", "", f"{added / size:.2%}", "1%", added < size / 100)

        group, wrapper = stack.enter_context(control_group("memory"))
        (group / ("memory.max" if (group / "memory.max").exists() else "memory.limit_in_bytes")).write_text(
            str(size * 3 // 8)
        )
        # One that is read last would be resident whatever the backup did.
        large = [path for path in (source.datadir / "base/5").iterdir() if path.stat().st_size > size // 10]
        warm = large[max(0, len(large) - 3)]
        shares = []
        for direct in ("auto", "off"):
            evict(source.datadir)
            subprocess.run([*wrapper, "cat", warm], stdout=subprocess.DEVNULL, check=True)
            timed([*wrapper, *_blackhole(source, f"io.direct={direct}")])
            shares.append(cached_bytes(warm) / warm.stat().st_size)
    work = "local backup in a cgroup of 3/8 of its size: a warm segment stays resident"
    yield Finding(work, f"{shares[0]:.1%}", f"with buffered reads {shares[1]:.1%}", "", "99%", shares[0] >= 0.99)


def latency(bench: Bench) -> Iterator[Finding]:
    """pgbench reads the first tenth of the orders, which is warm. The backups read the rest from the disk.

    A query that needed the disk that a backup writes to would also wait for that disk's flushes.
    """

    def probe(backup: list[object] | None) -> Run:
        for relation in ("orders", "orders_pkey"):
            path, size = (source.value(f"SELECT pg_relation_{each}('{relation}')") for each in ("filepath", "size"))
            with (source.datadir / path).open("rb") as file:
                file.read(size // 9)
        source.run("pgbench", "-n", "-T2", "-c2", "-f", script)
        command = list(map(str, backup or ["true"]))
        # On the backup's disk, pgbench's own log would hold it up.
        with tmpfs() as logs:
            options = [f"-T{PROBE_SECONDS}", "-c2", "-R2000", "-l", f"--log-prefix={logs}/log", "-f", script]
            with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL):
                time.sleep(0.7)
                source.run("pgbench", "-n", *options)
            times = [int(line.split()[2]) for path in logs.iterdir() for line in path.read_text().splitlines()]
        return Run(quantiles(times, n=100)[-1] / 1000, 0)

    script = bench.cache / "reads.sql"
    script.write_text(f"\\set id random(1, {bench.orders // 10})\nSELECT total FROM orders WHERE id = :id;\n")
    with bench.server() as source:
        rate = PROBE_MEGABYTES_PER_SECOND
        ours = [program_path(), "backup", "--local", source.dsn, bench.out, f"--set=source.max_rate={rate}M"]
        peer = [
            bench.postgres.bin("pg_basebackup"),
            "-d",
            plain_dsn(source),
            "-D",
            bench.out,
            "-Ft",
            "-cfast",
            f"-r{rate}M",
        ]
        backups: dict[str, list[object] | None] = {"none": None, "bbpipe": [*ours], "peer": [*peer]}
        none, mine, theirs = bench.race(
            {name: partial(probe, each) for name, each in backups.items()}, cold=source.datadir
        ).values()
    yield Finding(
        f"pgbench p99 during a backup at {rate} MiB/s",
        mine.spread(unit="ms"),
        f"no backup {none.spread(unit='ms')}; pg_basebackup {theirs.spread(unit='ms')}",
        f"{mine.seconds / none.seconds:.1f}x, against {theirs.seconds / none.seconds:.1f}x",
        "the smaller rise",
        mine.seconds < theirs.seconds,
    )
