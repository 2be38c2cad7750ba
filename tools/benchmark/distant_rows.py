"""The row for an object store that is far away, and caps each connection."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from benchmark import datasets
from benchmark.bench import Bench, bbpipe
from benchmark.checks import check_directory, check_stored
from benchmark.clone_rows import cluster_bytes, plain_dsn
from benchmark.finding import Finding
from benchmark.timing import Run, Series
from harness.narrow import narrowed
from harness.s3 import S3Server, s3_server

CAP_BYTES_PER_SECOND = 10e6
ROUND_TRIP_SECONDS = 0.03


def s3(bench: Bench) -> Iterator[Finding]:
    """The store itself may be slower than the goal, so a backup also runs with no cap, and with half of it.

    Nothing is compressed. Each new connection pays the round trip too.
    """

    def back_up(route: S3Server) -> Run:
        place = store.place()
        run = bbpipe("backup", plain_dsn(source), place, env=route.env)
        check_stored(source, store, place)
        return run

    def restore() -> Run:
        run = bbpipe("restore", stored, bench.out, env=S3Server(port).env)
        check_directory(source, bench.out)
        return run

    with (
        s3_server() as store,
        narrowed(store.port, CAP_BYTES_PER_SECOND, ROUND_TRIP_SECONDS) as port,
        narrowed(store.port, CAP_BYTES_PER_SECOND / 2, ROUND_TRIP_SECONDS) as slower_port,
        bench.server(datasets.shop(bench.orders // 2)) as source,
    ):
        stored, size = store.place(), cluster_bytes(source)
        bbpipe("backup", plain_dsn(source), stored, env=store.env)
        contenders: dict[str, Callable[[], Run]] = {
            "capped": partial(back_up, S3Server(port)),
            "half the cap": partial(back_up, S3Server(slower_port)),
            "no cap": partial(back_up, store),
            "restore": restore,
        }
        capped, slower, uncapped, restored = bench.race(contenders, warm=source.datadir).values()
    near = f"with no cap or delay {uncapped}"
    yield _finding("back up to", capped, size, CAP_BYTES_PER_SECOND, near)
    yield replace(_finding("back up to", slower, size, CAP_BYTES_PER_SECOND / 2, near), goal="", met=None)
    yield _finding("restore from", restored, size, CAP_BYTES_PER_SECOND, "")


def _finding(job: str, series: Series, size_bytes: int, cap: float, reference: str) -> Finding:
    rate = size_bytes / series.seconds
    work = f"{job} a distant S3 at {cap / 1e6:g} MB/s a connection"
    result = f"{rate / 1e6:.0f} MB/s; {rate / cap:.1f}x the cap"
    return Finding(work, str(series), reference, result, "12x", rate / cap >= 12)
