"""The rows for resuming and refreshing."""

from collections.abc import Iterator

from benchmark.bench import Bench, bbpipe
from benchmark.clone_rows import cluster_bytes, plain_dsn
from benchmark.delta_rows import lay_out, stale_standby
from benchmark.finding import Finding, against
from benchmark.timing import Run
from harness.command import Running
from harness.relay import Relay

SEGMENT_BYTES = 1 << 30


def resume(bench: Bench) -> Iterator[Finding]:
    with bench.server() as source:
        dsn, size = plain_dsn(source), cluster_bytes(source)
        contenders = {
            "journal": lambda: bbpipe("clone", dsn, bench.out),
            "none": lambda: bbpipe("clone", dsn, bench.out, "--set=target.resume=false"),
        }
        ours, without = bench.race(contenders, warm=source.datadir).values()
        with (
            Relay(source.port, only="BASE_BACKUP", cut_after_bytes=int(0.9 * size)) as relay,
            Running("clone", relay.dsn, bench.out, "--set=source.retries=0") as broken,
        ):
            assert broken.wait().returncode == 1
        received = bbpipe("clone", dsn, bench.out).output["received_bytes"]
        bench.clear()
    cost = ours.seconds / without.seconds - 1
    yield Finding("clone: the journal's cost", str(ours), f"without one {without}", f"{cost:+.1%}", "3%", cost <= 0.03)
    allowed = 0.12 * size + SEGMENT_BYTES
    reference, goal = f"{0.1 * size / 2**20:.0f} MiB were missing", f"{allowed / 2**20:.0f} MiB"
    yield Finding(
        "clone broken at 90%: the second attempt receives",
        f"{received >> 20} MiB",
        reference,
        "",
        goal,
        received <= allowed,
    )


def refresh(bench: Bench) -> Iterator[Finding]:
    with bench.changing_server() as source:
        dsn, size, stale = plain_dsn(source), cluster_bytes(source), stale_standby(bench, source)

        def ours() -> Run:
            lay_out(bench, stale)
            return bbpipe("refresh", dsn, bench.out)

        mine, peer = bench.race(
            {"bbpipe": ours, "peer": lambda: bench.pg_basebackup(dsn)}, warm=source.datadir
        ).values()
    yield against("refresh with 2% of the blocks changed", mine, "pg_basebackup", peer, 5)
    share = mine.median(lambda run: run.output["received_bytes"]) / size
    yield Finding(
        "refresh with 2% of the blocks changed: received", f"{share:.1%}", "of the cluster", "", "4%", share <= 0.04
    )
