"""The rows for long chains, and for the CPU time of this checkout against an earlier commit's."""

import shutil
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from benchmark import datasets
from benchmark.bench import Bench, bbpipe
from benchmark.clone_rows import plain_dsn
from benchmark.finding import Finding
from benchmark.timing import timed
from harness.account import scratch_dir
from harness.checkout import CHECKOUT
from harness.cluster import Cluster
from harness.command import program_path
from harness.release import FIRST_RELEASE, release_program
from harness.s3 import s3_server
from harness.unreliable import unreliable

SHORT_CHAIN, LONG_CHAIN = 30, 200
CHAIN_ORDERS = 15_000
MIN_CPU_ROUNDS = 10
"""Twenty are better: over ten, the machine's noise alone can move the median by 5% or more."""


def chain(bench: Bench) -> Iterator[Finding]:
    with scratch_dir() as home, Cluster.create(bench.postgres, home / "source") as source:
        datasets.shop(CHAIN_ORDERS).fill(source)
        for number in range(LONG_CHAIN):
            source.sql("UPDATE orders SET total = %s WHERE id %% 1499 = %s", [number, number])
            place = home / f"long/{number:03}"
            bbpipe("backup", source.dsn, place, "--incremental-from=latest", "--compress=lz4", "--local")
            if number < SHORT_CHAIN:
                shutil.copytree(place, home / "short" / place.name)
        source.stop()
        for command, options in (("restore", [bench.out]), ("expire", ["--keep=1"])):
            contenders = {name: partial(bbpipe, command, home / name, *options) for name in ("long", "short")}
            long, short = bench.race(contenders).values()
            ratio = long.cpu_seconds / short.cpu_seconds
            work, reference = f"{command}, a chain of {LONG_CHAIN}: CPU", f"of {SHORT_CHAIN} {short.cpu_spread}"
            yield Finding(work, long.cpu_spread, reference, f"{ratio:.1f}x", "10x", ratio <= 10)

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
    return _cpu_against(bench, FIRST_RELEASE, allowed_growth=0.05)


def change(bench: Bench) -> Iterator[Finding]:
    """For a change that is meant to cost nothing."""
    resolve = ["git", "rev-parse", "--short", "--verify", "--end-of-options", bench.earlier_commit]
    commit = subprocess.check_output(resolve, cwd=CHECKOUT, text=True).strip()
    return _cpu_against(bench, commit, allowed_growth=0.03)


def _cpu_against(bench: Bench, commit: str, *, allowed_growth: float) -> Iterator[Finding]:
    bench = replace(bench, rounds=max(bench.rounds, MIN_CPU_ROUNDS))
    programs = {"this": program_path(), commit: release_program(commit)}
    with bench.server() as source, scratch_dir() as home:
        dsn, stored = plain_dsn(source), home / "backup"
        # The earlier program makes it, so that both can read it.
        timed([programs[commit], "backup", dsn, stored, "--compress=lz4"])
        jobs: dict[str, Sequence[object]] = {
            "clone": ["clone", dsn, bench.out],
            "tar backup": ["backup", dsn, bench.out],
            "lz4 backup": ["backup", dsn, bench.out, "--compress=lz4"],
            "local lz4 backup": ["backup", dsn, bench.out, "--compress=lz4", "--local"],
            "restore from lz4": ["restore", stored, bench.out],
        }
        for work, arguments in jobs.items():
            contenders = {name: partial(timed, [program, *arguments]) for name, program in programs.items()}
            ours, before = bench.race(contenders, warm=source.datadir).values()
            growth = ours.cpu_seconds / before.cpu_seconds - 1
            reference, goal = f"{commit} {before.cpu_spread}", f"{allowed_growth:.0%}"
            yield Finding(f"{work}: CPU", ours.cpu_spread, reference, f"{growth:+.1%}", goal, growth <= allowed_growth)
