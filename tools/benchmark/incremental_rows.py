"""The rows for incremental backups by comparing, on PostgreSQL 16, with 1% of shop's pages changed at random."""

import shutil
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from bbpipe.repository.backup import Backup
from bbpipe.repository.stores.folder import Folder
from benchmark import datasets
from benchmark.bench import Bench, bbpipe
from benchmark.checks import check_relations, folder_bytes
from benchmark.clone_rows import cluster_bytes, plain_dsn
from benchmark.finding import Finding, against, against_limit
from benchmark.limit import fio_read
from benchmark.loopback import own_loopback
from benchmark.memory_rows import Peak
from benchmark.pgbackrest import CORES, STANZA, Backrest
from benchmark.timing import Run
from harness.cluster import Cluster
from harness.postgres import find_postgres

MAJOR, CHANGED_SHARE = 16, 0.01
STORED_GOAL, PEER_STORED_GOAL, LINK_GOAL, MEMORY_GOAL = 0.015, 0.2, 0.025, 1.1


def on_old_server(bench: Bench) -> Bench:
    return replace(bench, postgres=find_postgres(MAJOR))


def back_up_locally(source: Cluster, path: Path, *options: str) -> Run:
    return bbpipe("backup", "--local", source.socket_dsn, path, "--compress=pages", *options)


def _stored_bytes(path: Path) -> tuple[int, int]:
    """A backup's size without its WAL, and how much of that is its map."""
    backup = Backup.find(Folder(str(path)))
    assert backup
    assert backup.map_pointer
    return sum(
        item.size for name, item in backup.items.items() if "pg_wal" not in name
    ), backup.map_pointer.stored_bytes


def local(bench: Bench) -> Iterator[Finding]:
    """pgBackRest takes a block incremental, and counts with its quickest number of processes.

    The changes are in the two tables, so it passes over the indexes' files by their times. bbpipe reads those too.
    """
    bench = on_old_server(bench)
    with bench.changing_server(Backrest.SETTINGS) as source:
        full, repository = source.datadir.with_name("full"), source.datadir.with_name("repository")
        back_up_locally(source, full)
        peer = Backrest(source, "zstd:1", tuning=["--repo1-block"])
        peer.back_up(repository)
        datasets.change_blocks(source, CHANGED_SHARE)
        sizes: dict[str, tuple[int, int]] = {}

        def ours() -> Run:
            run = back_up_locally(source, bench.out, f"--incremental-from={full}")
            sizes["ours"] = _stored_bytes(bench.out)
            bbpipe("restore", full, bench.out, copy := bench.out.with_name("copy"), "--no-archive")
            check_relations(source, copy)
            return run

        def theirs(processes: int) -> Run:
            subprocess.run(["cp", "-al", repository, bench.out], check=True)
            run = replace(peer, processes=processes).add_incremental(bench.out)
            sizes["theirs"] = folder_bytes(bench.out / "backup" / STANZA / "latest"), 0
            return run

        peers = {f"pgbackrest, {count}": partial(theirs, count) for count in (CORES, 2 * CORES)}
        contenders: dict[str, Callable[[], Run]] = {"bbpipe": ours, "fio": partial(fio_read, source.datadir), **peers}
        mine, disk, *others = bench.race(contenders, cold=source.datadir).values()
        full_bytes, _ = _stored_bytes(full)
    work = "compared incremental, 1% changed"
    (stored_bytes, map_bytes), (peer_bytes, _) = sizes["ours"], sizes["theirs"]
    for name, own_bytes, other, other_bytes, goal in (
        ("stored, without the map", stored_bytes - map_bytes, "the full backup", full_bytes, STORED_GOAL),
        ("stored", stored_bytes, "pgBackRest's block incremental", peer_bytes, PEER_STORED_GOAL),
    ):
        share, reference = own_bytes / other_bytes, f"{other} {other_bytes / 1e6:.1f} MB"
        yield Finding(
            f"{work}: {name}", f"{own_bytes / 1e6:.2f} MB", reference, f"{share:.2%}", f"{goal:.1%}", share <= goal
        )
    yield against(f"local {work}", mine, "pgBackRest", min(others, key=lambda each: each.seconds), 3)
    yield replace(against_limit(f"local {work}: the disk", mine, disk.seconds), reference=f"fio {disk}")


def over_sql(bench: Bench) -> Iterator[Finding]:
    """All packets count, those of the WAL's connection too."""
    bench = on_old_server(bench)
    with own_loopback(0) as loopback, bench.changing_server() as source:
        back_up_locally(source, full := source.datadir.with_name("full"))
        datasets.change_blocks(source, CHANGED_SHARE)
        options, carried = [plain_dsn(source), bench.out, "--connections=4", "--compress=pages"], list[int]()

        def compared() -> Run:
            before = loopback.carried_bytes()
            run = bbpipe("backup", *options, f"--incremental-from={full}")
            carried.append(loopback.carried_bytes() - before)
            return run

        contenders = {"compared": compared, "full": lambda: bbpipe("backup", *options)}
        ours, whole = bench.race(contenders, warm=source.datadir).values()
        share = max(carried) / cluster_bytes(source)
    work, ratio = "compared incremental over SQL, 1% changed", whole.seconds / ours.seconds
    size = f"{max(carried) / 1e6:.1f} MB"
    yield Finding(f"{work}: on the link", size, "the cluster", f"{share:.2%}", f"{LINK_GOAL:.1%}", share <= LINK_GOAL)
    yield Finding(work, str(ours), f"a full backup {whole}", f"{ratio:.2f}x")


def memory(bench: Bench) -> Iterator[Finding]:
    """The peak of all processes together, on shop and on one with a tenth of its rows."""
    bench = on_old_server(bench)
    small, large = (_peaks(replace(bench, orders=orders)) for orders in (bench.orders // 10, bench.orders))
    for name, small_bytes in small.items():
        ratio, reference = large[name] / small_bytes, f"{small_bytes >> 20} MiB with a tenth of the rows"
        work = f"memory: {name}"
        yield Finding(
            work, f"{large[name] >> 20} MiB", reference, f"{ratio:.2f}x", f"{MEMORY_GOAL}x", ratio <= MEMORY_GOAL
        )


def _peaks(bench: Bench) -> dict[str, int]:
    """Each job is held to a rate at which it takes some seconds, so that no peak falls between two samples."""
    peaks = {}
    with bench.changing_server() as source:
        place, dsn = source.datadir.with_name("place"), plain_dsn(source)
        back_up_locally(source, place / "0")
        rate = f"--max-rate={cluster_bytes(source) // 4}"
        jobs: dict[str, list[object]] = {
            f"compared incremental, {name}": ["backup", dsn, place / name, "--compare", "--compress=pages", *way]
            for name, way in (("local", ["--local", rate]), ("sql", ["--connections=4"]), ("replication", [rate]))
        }
        jobs["restore of that chain"] = ["restore", place, place.with_name("copy"), "--no-archive"]
        jobs["merge of that chain"] = ["merge", place]
        for seed, (name, arguments) in enumerate(jobs.items()):
            datasets.change_blocks(source, CHANGED_SHARE, seed)
            bbpipe(*arguments, watch=(peak := Peak()).watch)
            peaks[name] = peak.size_bytes
        shutil.rmtree(place)
    return peaks
