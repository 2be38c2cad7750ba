"""The rows for making a directory right by comparing its pages."""

import os
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

from benchmark import datasets
from benchmark.bench import Bench, bbpipe, evict
from benchmark.checks import check_directory
from benchmark.clone_rows import cluster_bytes, plain_dsn
from benchmark.finding import Finding, against
from benchmark.pgbackrest import Backrest
from benchmark.timing import Run, Series, timed
from harness.cluster import Cluster
from harness.command import program_path
from harness.damage import PAGE_BYTES, paged_files
from harness.links import SERVER_ADDRESS, Links, shaped_links
from harness.proof import verifybackup
from harness.waiting import wait_until

LINK_BITS_PER_SECOND = 200_000_000
RSYNC_PORT = 8873


def lay_out(bench: Bench, stale: Path) -> None:
    """Put a copy of that directory where a run writes, on the disk and not in the cache."""
    subprocess.run(["cp", "-a", stale, bench.out], check=True)
    os.sync()
    evict(bench.out)


def _spoil_every_page(directory: Path) -> None:
    for path in paged_files(directory):
        with path.open("r+b") as file:
            for offset in range(PAGE_BYTES // 2, path.stat().st_size, PAGE_BYTES):
                os.pwrite(file.fileno(), b"spoiled", offset)


def _over(bench: Bench, stale: Path, run: Callable[[], Run]) -> Callable[[], Run]:
    def contender() -> Run:
        lay_out(bench, stale)
        return run()

    return contender


def _share(work: str, share: float, whole: str, goal: float) -> Finding:
    return Finding(work, f"{share:.2%}", whole, "", f"{goal:.1%}", share <= goal)


def _slowdown(work: str, ours: Series, fresh: Series) -> Finding:
    ratio = ours.seconds / fresh.seconds
    reference = f"a fresh copy {fresh}"
    result = f"{ratio:.2f}x its time; CPU {ours.cpu_seconds:.1f} s against {fresh.cpu_seconds:.1f}"
    return Finding(work, str(ours), reference, result, "1.5x", ratio <= 1.5)


def stale_standby(bench: Bench, source: Cluster) -> Path:
    """A stopped standby, since whose end 2% of the source's pages have changed."""
    stale = source.datadir.with_name("stale")
    bbpipe("clone", plain_dsn(source), stale, "--standby")
    with Cluster.adopt(bench.postgres, stale) as standby:
        standby.restartpoint(source)
        standby.stop()
    datasets.change_blocks(source, 0.02)
    return stale


def _checked(source: Cluster, bench: Bench, run: Run) -> Run:
    check_directory(source, bench.out)
    return run


def from_server(bench: Bench) -> Iterator[Finding]:
    """The pages that differ are scattered. Where all differs, a few bytes of every page were changed.

    Then both ends read and hash every page before all of them cross, so the cores set the time.
    """
    with bench.changing_server() as source:
        dsn, size, stale = plain_dsn(source), cluster_bytes(source), stale_standby(bench, source)
        contenders = {
            "delta": _over(bench, stale, lambda: _checked(source, bench, bbpipe("refresh", dsn, bench.out, "--delta"))),
            "clone": lambda: bbpipe("clone", dsn, bench.out),
        }
        ours, clone = bench.race(contenders, warm=source.datadir).values()
        work = "delta from a server, 2% differs"
        yield Finding(work, str(ours), f"a new clone {clone}", f"{clone.seconds / ours.seconds:.2f}x")
        for field in ("received", "written"):
            share = median(run.output[f"{field}_bytes"] for run in ours.runs) / size
            yield _share(f"{work}: {field}", share, "of the cluster", 0.04)
        _spoil_every_page(stale)
        yield _slowdown("delta from a server, all differs", *bench.race(contenders, warm=source.datadir).values())


def through_link(bench: Bench) -> Iterator[Finding]:
    """The link is shaped between two network namespaces, and all connections share it.

    rsync copies the idle server's files without their WAL, which spares it a backup session, and syncs.
    """
    with bench.changing_server() as source:
        size, stale = cluster_bytes(source), stale_standby(bench, source)
        source.set_hba("host all all all trust", "host replication all all trust")
        source.stop()
        with (
            shaped_links(1, LINK_BITS_PER_SECOND) as links,
            Cluster.adopt(bench.postgres, source.datadir, {"listen_addresses": "*"}, start=False) as remote,
            _rsync_daemon(links, source.datadir) as module,
        ):
            remote.start(links.server)
            dsn = f"host={SERVER_ADDRESS} port={remote.port} user=postgres sslmode=disable"

            def over_link(*command: object) -> Run:
                before = _link_bytes(links)
                return replace(timed([*links.client, *command]), output=_link_bytes(links) - before)

            def delta() -> Run:
                return _checked(source, bench, over_link(program_path(), "refresh", dsn, bench.out, "--delta"))

            rsync = ["rsync", "-a", "--checksum", "--inplace", "--delete", "--fsync", "--exclude=pg_wal/*"]
            contenders = {
                "delta": _over(bench, stale, delta),
                "rsync": _over(bench, stale, lambda: over_link(*rsync, module, bench.out)),
            }
            ours, peer = bench.race(contenders, warm=source.datadir).values()
    work = "delta through 200 Mbit/s, 2% differs"
    yield against(work, ours, "`rsync --checksum --inplace`", peer, 1)
    whole = Series([Run(8 * size / LINK_BITS_PER_SECOND, 0)])
    yield replace(against(f"{work}, speed-up", ours, "the link's time for the whole cluster", whole, 10), bars={})
    theirs = f"of the cluster; rsync {peer.median(lambda run: run.output) / size:.2%}"
    yield _share(f"{work}: on the link, both ways", ours.median(lambda run: run.output) / size, theirs, 0.04)


def _link_bytes(links: Links) -> int:
    counters = [f"/sys/class/net/link1/statistics/{way}_bytes" for way in ("rx", "tx")]
    return sum(map(int, subprocess.check_output([*links.client, "cat", *counters]).split()))


@contextmanager
def _rsync_daemon(links: Links, datadir: Path) -> Iterator[str]:
    configuration = datadir.with_name("rsyncd.conf")
    configuration.write_text(f"uid = root\nreverse lookup = no\nlog file = /dev/null\n[data]\npath = {datadir}\n")
    options = [f"--config={configuration}", f"--address={SERVER_ADDRESS}", f"--port={RSYNC_PORT}"]
    address = f"rsync://{SERVER_ADDRESS}:{RSYNC_PORT}/"
    with subprocess.Popen(
        [*links.server, "rsync", "--daemon", "--no-detach", *options], stdin=subprocess.DEVNULL
    ) as daemon:
        try:
            wait_until(
                lambda: not subprocess.run([*links.client, "rsync", address], capture_output=True).returncode, "rsync"
            )
            yield f"{address}data/"
        finally:
            daemon.terminate()


def from_backup(bench: Bench) -> Iterator[Finding]:
    """The directory is a restore, on which a server has then changed every page of one table."""
    with bench.changing_server(Backrest.SETTINGS) as source:
        home, backrest = source.datadir.parent, Backrest(source)
        row_bytes = source.value("SELECT pg_relation_size(oid) / reltuples FROM pg_class WHERE relname = 'items'")
        rows = int(0.05 / 0.95 * cluster_bytes(source) / row_bytes)
        source.sql(f"CREATE TABLE changing AS SELECT * FROM items LIMIT {rows}")
        source.sql("VACUUM FREEZE changing")
        bbpipe("backup", source.dsn, home / "ours", "--compress=lz4")
        backrest.back_up(home / "repository")
        source.stop()
        bbpipe("restore", home / "ours", stale := home / "stale", "--no-archive")
        with Cluster.adopt(bench.postgres, stale) as copy:
            copy.sql("DELETE FROM changing WHERE ctid::text LIKE '%,1)'")
            copy.stop()

        def delta() -> Run:
            run = bbpipe("restore", home / "ours", bench.out, "--delta", "--no-archive")
            verifybackup(bench.postgres, bench.out)
            return run

        contenders = {
            "delta": _over(bench, stale, delta),
            "pgbackrest": _over(bench, stale, lambda: backrest.restore(home / "repository", bench.out, "--delta")),
        }
        ours, peer = bench.race(contenders, cold=home).values()
        work = "delta from lz4, one table of 5% differs"
        yield against(work, ours, "pgBackRest", peer, 2)
        stored_bytes = sum(path.stat().st_size for path in (home / "ours").iterdir())
        fetched = ours.median(lambda run: run.output["received_bytes"]) + (home / "ours/backup_manifest").stat().st_size
        yield _share(f"{work}: fetched, with the WAL", fetched / stored_bytes, "of the backup", 0.1)
        _spoil_every_page(stale)
        fresh = partial(bbpipe, "restore", home / "ours", bench.out, "--no-archive")
        contenders = {"delta": contenders["delta"], "fresh": fresh}
        yield _slowdown("delta from lz4, all differs", *bench.race(contenders, cold=home).values())
