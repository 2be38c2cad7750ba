"""The rows for the bytes that a backup stores, and for what its map costs."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from bbpipe.repository.record import find_record
from benchmark import datasets, public_data
from benchmark.bench import Bench, bbpipe
from benchmark.checks import check_size, folder_bytes
from benchmark.clone_rows import cluster_bytes
from benchmark.finding import Finding
from benchmark.pgbackrest import Backrest
from benchmark.timing import Run
from harness.cluster import Cluster
from harness.command import program_path
from harness.release import release_program

BEFORE_THE_MAP = "be17eff"
"""The commit that the CPU time of the map, and of uploads and downloads, is held against."""
ANY_DATA_GOAL = {"zstd:1": 1.02}
SHOP_GOALS = {"shop": {"lz4:1": 0.5, "zstd:3": 0.7}, "aged shop": {"lz4:1": 0.55, "zstd:3": 0.78}}
"""The size in `pages`, as a share of that with another method."""
MAP_SHARE_GOAL = 0.0015


def _back_up(bench: Bench, source: Cluster, *options: str, program: Path | None = None) -> Run:
    run = bbpipe("backup", "--local", source.socket_dsn, bench.out, *options, program=program)
    check_size(source, bbpipe("verify", bench.out, program=program).output["bytes"])
    return run


def sizes(bench: Bench) -> Iterator[Finding]:
    """Of all that a full backup stores but its WAL, which pgBackRest keeps elsewhere. Sizes do not vary, so one run."""
    others = {
        "baseball": public_data.baseball(),
        "WordNet": public_data.wordnet(),
        "pgbench": datasets.pgbench(max(1, bench.orders // 100_000)),
        "incompressible": datasets.incompressible(bench.orders // 10),
    }
    for name, dataset in (bench.shops | others).items():
        with bench.server(dataset, Backrest.SETTINGS) as source:
            size, stored = cluster_bytes(source), _stored_bytes(bench, source)
        pages = stored.pop("pages")
        ours = f"{pages / 1e6:.1f} MB, 1/{size / pages:.2f}"
        shares = "; ".join(f"{method} {pages / each:.0%}" for method, each in stored.items())
        reference = "; ".join(f"{method} {each / 1e6:.1f}" for method, each in stored.items())
        yield Finding(f"size in `pages`, {name} of {size / 1e6:.0f} MB", ours, reference, shares, key=f"size, {name}")
        for method, goal in (SHOP_GOALS.get(name, {}) | ANY_DATA_GOAL).items():
            share, reference = pages / stored[method], f"{method} {stored[method] / 1e6:.1f} MB"
            yield Finding(f"size in `pages`, {name}", ours, reference, f"{share:.1%}", f"{goal:.0%}", share <= goal)


def _stored_bytes(bench: Bench, source: Cluster) -> dict[str, int]:
    def ours(method: str) -> Run:
        run = _back_up(bench, source, f"--compress={method}")
        return replace(run, output=folder_bytes(bench.out) - next(bench.out.glob("pg_wal.tar*")).stat().st_size)

    def peer() -> Run:
        return replace(Backrest(source, "zstd:1").back_up(bench.out), output=folder_bytes(bench.out))

    contenders = {method: partial(ours, method) for method in ("pages", "lz4:1", "zstd:1", "zstd:3")}
    results = replace(bench, rounds=1).race({**contenders, "pgBackRest zstd:1": peer})
    return {method: series.runs[0].output for method, series in results.items()}


def map_cost(bench: Bench) -> Iterator[Finding]:
    """The CPU time of hashes is the difference, within each round, from a backup without them.

    That is small beside a run's noise. So these local backups are not compressed, and there are twice the rounds.
    """
    programs = {"this": program_path(), BEFORE_THE_MAP: release_program(BEFORE_THE_MAP)}
    for name, dataset in bench.shops.items():
        with bench.server(dataset) as source:
            bench.clear()
            _back_up(bench, source, "--compress=pages")
            map_bytes, size = _map_bytes(bench.out), cluster_bytes(source)
            contenders = {
                f"{commit}, hashes {is_on}": partial(
                    _back_up, bench, source, f"--set=target.range_hashes={is_on}", program=program
                )
                for commit, program in programs.items()
                for is_on in ("true", "false")
            }
            ours, without, earlier, earlier_without = replace(bench, rounds=2 * bench.rounds).race(contenders).values()
        share, goal = map_bytes / size, f"{MAP_SHARE_GOAL:.2%}"
        work, shown = f"the map of {name}", f"{map_bytes / 1e6:.2f} MB"
        yield Finding(f"{work}: size", shown, "of the cluster", f"{share:.3%}", goal, share <= MAP_SHARE_GOAL)
        added, added_earlier = ours.cpu_beyond(without), earlier.cpu_beyond(earlier_without)
        yield Finding(
            f"{work}: CPU of its hashes",
            f"{added}, of {ours.cpu_seconds:.2f} s",
            f"range hashes in {BEFORE_THE_MAP} {added_earlier}, of {earlier.cpu_seconds:.2f} s",
            f"{added.seconds - added_earlier.seconds:+.2f} s",
            "no more",
            added.seconds <= added_earlier.seconds,
        )


def _map_bytes(backup: Path) -> int:
    record = find_record((backup / "backup_manifest").read_bytes())
    assert record and record.map, f"{backup} has no map"
    return record.map.stored_bytes
