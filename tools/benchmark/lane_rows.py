"""The row for how evenly a job divides into lanes, which stands in for its speed on a host with many cores."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmark import datasets
from benchmark.bench import Bench, bbpipe, evict
from benchmark.checks import check_directory, check_stored
from benchmark.clone_rows import plain_dsn
from benchmark.drain import drain
from benchmark.finding import Finding
from benchmark.timing import Run, Series
from benchmark.watch import cpu_seconds_of, while_alive
from harness.cluster import Cluster
from harness.s3 import S3Server, s3_server

LANES = 4
READERS = f"--set=io.readers={LANES}"
CLONE, BACKUP, RESTORE = "`sql` clone", "local lz4 backup to S3", "restore from S3"


def _run(*arguments: object, env: Mapping[str, str] | None = None) -> Run:
    """Its CPU time leaves out what the command and its supervisor have used by the time that they fork a stage.

    That is all start-up, and varies from run to run by more than the goal allows for everything else.
    """
    before_stages = 0.0

    def watch(pid: int) -> None:
        nonlocal before_stages
        for _ in while_alive(pid, 0.005):
            supervisors = _children(pid)
            if any(map(_children, supervisors)):
                before_stages = sum(map(cpu_seconds_of, [pid, *supervisors]))
                return

    run = bbpipe(*arguments, env=env, watch=watch)
    return replace(run, cpu_seconds=run.cpu_seconds - before_stages)


def _children(pid: int) -> list[int]:
    """Those that are bbpipe's own. A local backup also runs a program to set its priority."""
    found = []
    with suppress(OSError):
        for child in map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()):
            if Path(f"/proc/{child}/cmdline").read_bytes().startswith(b"bbpipe: "):
                found.append(child)
    return found


def _jobs(bench: Bench, source: Cluster, store: S3Server) -> dict[str, Callable[[], Run]]:
    def clone() -> Run:
        run = _run("clone", plain_dsn(source), bench.out, f"--connections={LANES}")
        check_directory(source, bench.out)
        return run

    def back_up(place: str) -> Run:
        evict(source.datadir)
        run = _run("backup", "--local", source.dsn, place, "--compress=lz4", READERS, env=store.env)
        check_stored(source, store, place)
        return run

    def restore() -> Run:
        run = _run("restore", stored, bench.out, READERS, env=store.env)
        check_directory(source, bench.out)
        return run

    back_up(stored := store.place())
    return {CLONE: clone, BACKUP: lambda: back_up(store.place()), RESTORE: restore}


def _cpu_by_lane(run: Run) -> list[float]:
    """A lane's stages have its number at the end of their names, as in read-2."""
    seconds = defaultdict[str, float](float)
    for stage in run.output["stages"]:
        if numbered := re.fullmatch(r".+-(\d+)", stage["name"]):
            seconds[numbered[1]] += stage["cpu_seconds"]
    if not seconds:
        raise RuntimeError("the run had no lanes: none of its stages has a number")
    return list(seconds.values())


def _cpu_outside_lanes(run: Run) -> float:
    return run.cpu_seconds - sum(_cpu_by_lane(run))


def _busiest_lane_percent(run: Run) -> float:
    seconds = _cpu_by_lane(run)
    return 100 * max(seconds) / sum(seconds)


def _findings(job: str, full: Series, empty: Series, floor: Series) -> Iterator[Finding]:
    start_up = empty.median(_cpu_outside_lanes)

    def once(run: Run) -> float:
        return _cpu_outside_lanes(run) - start_up

    share = full.median(once) / floor.cpu_seconds
    reference = f"floor {floor.cpu_spread}; empty cluster {empty.spread(_cpu_outside_lanes)}"
    yield Finding(
        f"{job}: CPU of all that runs once", full.spread(once), reference, f"{share:.1%}", "10%", share <= 0.1
    )
    yield Finding(
        f"{job}: the busiest of {LANES} lanes",
        full.spread(_busiest_lane_percent, "%"),
        f"of the lanes' CPU, {full.spread(lambda run: sum(_cpu_by_lane(run)))}",
        "",
        "35%",
        full.median(_busiest_lane_percent) <= 35,
    )


def lanes(bench: Bench) -> Iterator[Finding]:
    """What runs once is the CPU time outside the lanes from the first fork on, less the same for an empty cluster.

    It is mostly rounds of syncing and wake-ups for progress, which go by the second and not by the byte.
    """
    with s3_server() as store, bench.server() as source, bench.server(datasets.empty()) as empty:
        jobs = _jobs(bench, source, store)
        start_ups = {f"{job}, empty": run for job, run in _jobs(bench, empty, store).items()}
        results = bench.race({**jobs, **start_ups, "drain": partial(drain, source.port)}, warm=source.datadir)
    for job in jobs:
        yield from _findings(job, results[job], results[f"{job}, empty"], results["drain"])
