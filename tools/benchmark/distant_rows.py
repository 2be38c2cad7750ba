"""The row for an object store that is far away, and caps each connection."""

from collections.abc import Iterator

from benchmark import datasets
from benchmark.bench import Bench, bbpipe
from benchmark.checks import check_directory, check_stored
from benchmark.clone_rows import cluster_bytes, plain_dsn
from benchmark.finding import Finding
from benchmark.timing import Run
from harness.narrow import narrowed
from harness.s3 import S3Server, s3_server

CAP_BYTES_PER_SECOND = 10e6
ROUND_TRIP_SECONDS = 0.03


def s3(bench: Bench) -> Iterator[Finding]:
    def back_up() -> Run:
        place = store.place()
        run = bbpipe("backup", plain_dsn(source), place, env=distant.env)
        check_stored(source, store, place)
        return run

    def restore() -> Run:
        run = bbpipe("restore", stored, bench.out, env=distant.env)
        check_directory(source, bench.out)
        return run

    with (
        s3_server() as store,
        narrowed(store.port, CAP_BYTES_PER_SECOND, ROUND_TRIP_SECONDS) as port,
        bench.server(datasets.pgbench(max(1, bench.scale // 2))) as source,
    ):
        distant, stored, size = S3Server(port), store.place(), cluster_bytes(source)
        bbpipe("backup", plain_dsn(source), stored, env=store.env)
        results = bench.race({"back up to": back_up, "restore from": restore}, warm=source.datadir)
    reference = f"{CAP_BYTES_PER_SECOND / 1e6:g} MB/s a connection; {ROUND_TRIP_SECONDS * 1000:g} ms a round trip"
    for job, series in results.items():
        rate = size / series.seconds
        factor = rate / CAP_BYTES_PER_SECOND
        result = f"{rate / 1e6:.0f} MB/s; {factor:.1f}x the cap"
        yield Finding(f"{job} a distant S3, half the bytes", str(series), reference, result, "12x", factor >= 12)
