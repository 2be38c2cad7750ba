"""The rows for a full backup and 30 incrementals, each after 1% of shop's pages have changed at random."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from benchmark import datasets
from benchmark.bench import Bench, bbpipe
from benchmark.checks import check_directory, check_relations
from benchmark.distant_rows import CAP_BYTES_PER_SECOND, ROUND_TRIP_SECONDS
from benchmark.finding import Finding, against
from benchmark.incremental_rows import CHANGED_SHARE, back_up_locally, on_old_server
from benchmark.pgbackrest import CORES, Backrest
from benchmark.timing import Run, Series
from harness.cluster import Cluster
from harness.narrow import narrowed
from harness.s3 import S3Server, s3_server

INCREMENTALS = 30
LONGER_GOAL, PEER_GOAL = 1.5, 3


@dataclass(frozen=True)
class _Chain:
    source: Cluster
    """It is idle, and holds what the last backup does."""
    place: Path
    backups: list[Path]


@contextmanager
def _chain(bench: Bench, beside: Callable[[Cluster, int], None] = lambda source, number: None) -> Iterator[_Chain]:
    """`beside` is called after each backup, with that one's number."""
    with bench.changing_server(Backrest.SETTINGS) as source:
        place = source.datadir.with_name("place")
        backups = [place / f"{number:02}" for number in range(1 + INCREMENTALS)]
        for number, backup in enumerate(backups):
            if number:
                datasets.change_blocks(source, CHANGED_SHARE, number)
            back_up_locally(source, backup, "--incremental-from=latest")
            beside(source, number)
        yield _Chain(source, place, backups)


def _restore(bench: Bench, source: Cluster, backup: object, *, is_last: bool, store: S3Server | None = None) -> Run:
    run = bbpipe("restore", backup, bench.out, "--no-archive", env=store.env if store else None)
    check_directory(source, bench.out)
    if is_last:
        check_relations(source, bench.out)
    return run


def _longer(where: str, chain: Series, full: Series) -> Finding:
    ratio = chain.seconds / full.seconds
    result = f"{ratio:.2f}x the time; {chain.cpu_seconds / full.cpu_seconds:.2f}x the CPU"
    work = f"restore of a full and {INCREMENTALS} incrementals from {where}"
    return Finding(work, str(chain), f"the full alone {full}", result, f"{LONGER_GOAL}x", ratio <= LONGER_GOAL)


def folder(bench: Bench) -> Iterator[Finding]:
    """pgBackRest takes block incrementals of the same changes, and counts with its quickest number of processes."""
    bench = on_old_server(bench)

    def peer_of(source: Cluster) -> tuple[Backrest, Path]:
        return Backrest(source, "zstd:1", tuning=["--repo1-block"]), source.datadir.with_name("repository")

    def back_up_by_peer(source: Cluster, number: int) -> None:
        peer, repository = peer_of(source)
        (peer.add_incremental if number else peer.back_up)(repository)

    with _chain(bench, back_up_by_peer) as chain:
        source, (peer, repository) = chain.source, peer_of(chain.source)

        def theirs(processes: int) -> Run:
            run = replace(peer, processes=processes, tuning=[]).restore(repository, bench.out)
            check_relations(source, bench.out)
            return run

        contenders: dict[str, Callable[[], Run]] = {
            "chain": partial(_restore, bench, source, chain.backups[-1], is_last=True),
            "full": partial(_restore, bench, source, chain.backups[0], is_last=False),
            **{f"pgbackrest, {count}": partial(theirs, count) for count in (CORES, 2 * CORES)},
        }
        ours, full, *others = bench.race(contenders, cold=chain.place.parent).values()
    yield _longer("a folder", ours, full)
    work = f"restore of a full and {INCREMENTALS} incrementals"
    yield against(work, ours, "pgBackRest", min(others, key=lambda each: each.seconds), PEER_GOAL)


def distant_s3(bench: Bench) -> Iterator[Finding]:
    """Each connection is capped and delayed, as in the row distant-s3."""
    bench = on_old_server(bench)
    with (
        _chain(bench) as chain,
        s3_server() as store,
        narrowed(store.port, CAP_BYTES_PER_SECOND, ROUND_TRIP_SECONDS) as port,
    ):
        bbpipe("copy", chain.place, place := store.place(), env=store.env)
        restore = partial(_restore, bench, chain.source, store=S3Server(port))
        contenders: dict[str, Callable[[], Run]] = {
            "chain": partial(restore, f"{place}/{chain.backups[-1].name}", is_last=True),
            "full": partial(restore, f"{place}/{chain.backups[0].name}", is_last=False),
        }
        ours, full = bench.race(contenders).values()
    yield _longer("a distant S3", ours, full)


def merge(bench: Bench) -> Iterator[Finding]:
    """Against a restore of the chain, and a local full backup of the same cluster."""
    bench = on_old_server(bench)
    with _chain(bench) as chain:
        source = chain.source

        def merged() -> Run:
            run = bbpipe("merge", chain.place)
            _restore(bench, source, run.output["merged"], is_last=True)
            shutil.rmtree(run.output["merged"])
            return run

        contenders: dict[str, Callable[[], Run]] = {
            "merge": merged,
            "restore": partial(_restore, bench, source, chain.place, is_last=True),
            "backup": partial(back_up_locally, source, bench.out),
        }
        ours, restore, backup = bench.race(contenders, cold=chain.place.parent).values()
    ratio = ours.seconds / (restore.seconds + backup.seconds)
    work, reference = f"merge of a full and {INCREMENTALS} incrementals", f"restore {restore}; backup {backup}"
    yield Finding(work, str(ours), reference, f"{ratio:.2f}x the time of both", "1x", ratio <= 1)
