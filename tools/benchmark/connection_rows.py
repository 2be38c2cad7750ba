"""The rows for cloning over several connections, with pgBackRest and its TLS server as the peer."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from benchmark import datasets
from benchmark.bench import Bench, bbpipe
from benchmark.checks import check_directory, check_size, relation_bytes
from benchmark.clone_rows import cluster_bytes
from benchmark.finding import Finding, against
from benchmark.ledger import CpuLedger, cpu_ledger
from benchmark.pgbackrest import Backrest, RemoteBackrest, backrest_server
from benchmark.timing import Run, Series
from harness.cluster import Cluster
from harness.narrow import narrowed

CAP_BYTES_PER_SECOND = 25e6
CAPPED_WORK = f"clone at {CAP_BYTES_PER_SECOND / 1e6:g} MB/s a connection"
SPEEDUP_GOALS = {4: 3.6, 8: 7}
"""By the number of connections."""


def _clone(bench: Bench, port: int, connections: int | None, *, tls: bool) -> Run:
    """Without `connections`, over one replication connection."""
    dsn = f"host=127.0.0.1 port={port} user=postgres sslmode={'require' if tls else 'disable'}"
    # The source archives in the rows that have pgBackRest as a peer.
    options = ["--no-archive", *([f"--connections={connections}"] if connections else [])]
    return bbpipe("clone", dsn, bench.out, *options)


def _checked_clone(bench: Bench, source: Cluster, port: int, connections: int | None, *, tls: bool) -> Run:
    run = _clone(bench, port, connections, tls=tls)
    check_directory(source, bench.out)
    return run


def _kept_to_cap(run: Run, source: Cluster, connections: int) -> Run:
    if run.seconds < relation_bytes(source) / (connections * CAP_BYTES_PER_SECOND):
        raise RuntimeError(f"{run.seconds:.2f} s is too fast for {connections} connections without compression")
    return run


def _capped_clone(bench: Bench, source: Cluster, connections: int) -> Run:
    with narrowed(source.port, CAP_BYTES_PER_SECOND) as port:
        return _kept_to_cap(_checked_clone(bench, source, port, connections, tls=True), source, connections)


def _capped_backrest(bench: Bench, source: Cluster, server: RemoteBackrest, processes: int) -> Run:
    server.create_stanza(bench.out)
    with narrowed(server.port, CAP_BYTES_PER_SECOND) as port:
        run = replace(server, port=port).back_up(bench.out, processes)
    check_size(source, server.stored_bytes(bench.out))
    return _kept_to_cap(run, source, processes)


def capped(bench: Bench) -> Iterator[Finding]:
    """The cap is a relay that holds each connection to its rate, with no bursts.

    pgBackRest gives each process whole files, so the cluster's bytes are in many tables of equal size. Both use TLS and
    no compression. pgBackRest copies no WAL; bbpipe streams it through the same cap.
    """
    dataset = datasets.partitioned_shop(bench.orders)
    with bench.server(dataset, Backrest.SETTINGS) as source, backrest_server(source) as server:
        contenders = {f"bbpipe {count}": partial(_capped_clone, bench, source, count) for count in SPEEDUP_GOALS}
        for count in SPEEDUP_GOALS:
            contenders[f"pgbackrest {count}"] = partial(_capped_backrest, bench, source, server, count)
        results = bench.race(contenders, warm=source.datadir)
        # The cap sets this one's time.
        [single] = replace(bench, rounds=1).race({"bbpipe 1": partial(_capped_clone, bench, source, 1)}).values()
    for count, factor in SPEEDUP_GOALS.items():
        work, ours, peer = (
            f"{CAPPED_WORK}: {count} connections",
            results[f"bbpipe {count}"],
            results[f"pgbackrest {count}"],
        )
        yield replace(against(f"{work}, speed-up", ours, "1 connection", single, factor), bars={})
        yield against(work, ours, f"pgBackRest with {count} processes", peer, 0.95)
    yield _capped_large_files(bench)


def _capped_large_files(bench: Bench) -> Finding:
    count = max(SPEEDUP_GOALS)
    with bench.server(datasets.shop(bench.orders // 2)) as source:
        size = cluster_bytes(source)
        [ours] = bench.race({"bbpipe": partial(_capped_clone, bench, source, count)}, warm=source.datadir).values()
    result = f"{size / ours.seconds / CAP_BYTES_PER_SECOND:.2f}x the cap"
    return Finding(f"{CAPPED_WORK}: {count} connections, a few large tables", str(ours), "", result)


def sql(bench: Bench) -> Iterator[Finding]:
    """With a connection, or a process of pgBackRest, for each core. A server's CPU time is that of its cgroup."""
    cores = len(os.sched_getaffinity(0))
    with bench.server() as source:
        contenders = {
            name: partial(_checked_clone, bench, source, source.port, connections, tls=False)
            for name, connections in (("sql", cores), ("replication", None))
        }
        ours, replication = bench.race(contenders, warm=source.datadir).values()
    yield against(f"`sql` clone, {cores} connections", ours, "replication", replication, 1)
    yield from _cpu_against_backrest(bench, cores)


def _with_server_cpu(ledger: CpuLedger, copy: Callable[[], Run]) -> Run:
    """Its output is the CPU time of the server's side."""
    before = ledger.seconds
    run = copy()
    return replace(run, output=ledger.seconds - before)


def _client_cpu(run: Run) -> float:
    return run.cpu_seconds


def _server_cpu(run: Run) -> float:
    return float(run.output)


def _all_cpu(run: Run) -> float:
    return _client_cpu(run) + _server_cpu(run)


def _cpu_against_backrest(bench: Bench, cores: int) -> Iterator[Finding]:
    def clone(*, tls: bool) -> Run:
        run = _with_server_cpu(ledger, partial(_clone, bench, source.port, cores, tls=tls))
        check_directory(source, bench.out)
        return run

    def back_up() -> Run:
        server.create_stanza(bench.out)
        run = _with_server_cpu(ledger, partial(server.back_up, bench.out, cores))
        check_size(source, server.stored_bytes(bench.out))
        return run

    with (
        cpu_ledger() as ledger,
        bench.server(settings=Backrest.SETTINGS) as source,
        backrest_server(source, ledger.wrapper) as server,
    ):
        source.start(ledger.wrapper)
        size = cluster_bytes(source)
        contenders = {"tls": lambda: clone(tls=True), "plain": lambda: clone(tls=False), "pgbackrest": back_up}
        tls, plain, peer = bench.race(contenders, warm=source.datadir).values()
    for work, ours in (("`sql` clone over TLS", tls), ("`sql` clone", plain)):
        yield from _cpu_findings(work, ours, peer, size)


def _cpu_findings(work: str, ours: Series, peer: Series, size_bytes: int) -> Iterator[Finding]:
    share = ours.median(_all_cpu) / peer.median(_all_cpu)
    mine, theirs = ours.spread(_all_cpu), f"pgBackRest over TLS {peer.spread(_all_cpu)}"
    yield Finding(f"{work}: CPU of client and server", mine, theirs, f"{share:.0%}", "50%", share <= 0.5)
    for side, cpu in (("client", _client_cpu), ("server", _server_cpu)):
        our_rate, their_rate = (size_bytes / series.median(cpu) / 1e9 for series in (ours, peer))
        result = f"{our_rate:.2f} GB per CPU-second, against {their_rate:.2f}"
        yield Finding(f"{work}: CPU of the {side}", ours.spread(cpu), f"pgBackRest over TLS {peer.spread(cpu)}", result)
