"""The rows for long chains, and for the cost of this release against the first."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from benchmark.bench import Bench, bbpipe
from benchmark.clone_rows import plain_dsn
from benchmark.finding import Finding
from benchmark.timing import Series, timed
from harness.account import scratch_dir
from harness.cluster import Cluster
from harness.command import program_path
from harness.release import release_program
from harness.s3 import s3_server, unreliable

SHORT_CHAIN, LONG_CHAIN = 30, 200
MIN_CPU_ROUNDS = 10


def _cpu(series: Series) -> str:
    return series.spread(lambda run: run.cpu_seconds)


def chain(bench: Bench) -> Iterator[Finding]:
    with scratch_dir() as home, Cluster.create(bench.postgres, home / "source") as source:
        source.pgbench_init(1)
        for number in range(LONG_CHAIN):
            source.sql("UPDATE pgbench_accounts SET abalance = %s WHERE aid %% 9973 = %s", [number, number])
            place = home / f"long/{number:03}"
            bbpipe("backup", source.dsn, place, "--incremental-from=latest", "--compress=lz4", "--local")
            if number < SHORT_CHAIN:
                shutil.copytree(place, home / "short" / place.name)
        source.stop()
        for command, options in (("restore", [bench.out]), ("expire", ["--keep=1"])):
            contenders = {name: partial(bbpipe, command, home / name, *options) for name in ("long", "short")}
            long, short = bench.race(contenders).values()
            ratio = long.cpu_seconds / short.cpu_seconds
            work, reference = f"{command}, a chain of {LONG_CHAIN}: CPU", f"of {SHORT_CHAIN} {_cpu(short)}"
            yield Finding(work, _cpu(long), reference, f"{ratio:.1f}x", "10x", ratio <= 10)

        requests: list[str] = []
        with s3_server() as store, unreliable(store, lambda method, path: requests.append(path)) as counted:
            location = store.place()
            for path in home.glob("long/*/*"):
                store.put(f"{location}/{path.parent.name}", path.name, path.read_bytes())
            variables = [f"{name}={value}" for name, value in counted.env.items()]
            run = timed(["env", *variables, program_path(), "list", location])
    each = len(requests) / LONG_CHAIN
    ours = f"{len(requests)} requests, {run.seconds:.2f} s"
    yield Finding(f"list, a chain of {LONG_CHAIN} in S3", ours, "", f"{each:.2f} a backup", "3", each <= 3)


def release(bench: Bench) -> Iterator[Finding]:
    bench = replace(bench, rounds=max(bench.rounds, MIN_CPU_ROUNDS))
    programs = {"this": program_path(), "first release": release_program()}
    with bench.server() as source:
        dsn = plain_dsn(source)
        jobs: dict[str, Sequence[object]] = {
            "clone": ["clone", dsn, bench.out],
            "tar backup": ["backup", dsn, bench.out],
            "lz4 backup": ["backup", dsn, bench.out, "--compress=lz4"],
            "local lz4 backup": ["backup", dsn, bench.out, "--compress=lz4", "--local"],
        }
        for work, arguments in jobs.items():
            contenders = {name: partial(timed, [program, *arguments]) for name, program in programs.items()}
            ours, before = bench.race(contenders, warm=source.datadir).values()
            growth = ours.cpu_seconds / before.cpu_seconds - 1
            yield Finding(f"{work}: CPU", _cpu(ours), f"aa07e96 {_cpu(before)}", f"{growth:+.1%}", "5%", growth <= 0.05)
