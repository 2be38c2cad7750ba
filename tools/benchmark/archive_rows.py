"""The rows for the WAL archive."""

import itertools
import os
import shutil
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from botocore.exceptions import ClientError

from benchmark.archivers import BULK_LOAD, LOADED_TABLE, SEGMENTS, Archiver, Backlog, BackrestArchiver, Bbpipe
from benchmark.bench import Bench, bbpipe, store_env
from benchmark.finding import Finding, against
from benchmark.pgbackrest import backrest_env
from benchmark.timing import Run, Series, race, timed, timed_call
from benchmark.watch import PeakMemory, cpu_seconds_of
from harness.account import give_to_server, make_server_dir, scratch_dir
from harness.archiving import WAL_PROGRAM, archive_now, await_flush, now, pushing_to, service, stored_path, switch_wal
from harness.certificates import make_certificates
from harness.cluster import Cluster
from harness.command import program_path
from harness.narrow import narrowed
from harness.ports import reserve_port
from harness.s3 import BUCKET, S3Server, s3_server

ROUND_TRIP_SECONDS, NO_CAP_BYTES_PER_SECOND = 0.03, 1e8
CALL_SECONDS = 0.025
LOAD_STEPS = 24
LARGE_SEGMENTS = 500_000


def folder(bench: Bench) -> Iterator[Finding]:
    backlog = Backlog.of(bench)
    with scratch_dir() as home:

        def places(name: str) -> Iterator[str]:
            while True:
                shutil.rmtree(home / name, ignore_errors=True)
                yield str(make_server_dir(home / name))

        ours = Bbpipe(backlog, places=places("ours"))
        cores = len(os.sched_getaffinity(0))
        peers = {
            count: BackrestArchiver(backlog, paths=places(f"peer{count}"), processes=count, spool=home / "spool")
            for count in dict.fromkeys((1, cores, 2 * cores))
        }
        yield from _compare(bench, "a folder", ours, peers)


def distant_s3(bench: Bench) -> Iterator[Finding]:
    with _distant_archivers(bench) as (ours, peer):
        yield from _compare(bench, "a distant S3", ours, {count: peer(processes=count) for count in (2, 4, 8, 16)})


def distant_s3_default_mode(bench: Bench) -> Iterator[Finding]:
    """pgBackRest's default mode, which is not asynchronous, waits for round trips. So one run says enough."""
    with _distant_archivers(bench) as (ours, peer):
        archivers = {"bbpipe": ours, "pgbackrest": peer(processes=None)}
        for work, results in _races(replace(bench, rounds=1), archivers):
            finding = against(
                f"{work} a distant S3", results["bbpipe"], "pgBackRest's default mode", results["pgbackrest"], 3
            )
            yield replace(finding, bars={})


@contextmanager
def _distant_archivers(bench: Bench) -> Iterator[tuple[Archiver, Callable[..., Archiver]]]:
    """Gives bbpipe, and what makes a pgBackRest for a number of `processes`. Both use TLS."""
    backlog = Backlog.of(bench)
    with scratch_dir() as home, reserve_port() as reservation:
        certificates, tls_port = make_certificates(home), reservation.getsockname()[1]
        give_to_server(home)
        with (
            s3_server((tls_port, certificates)) as store,
            narrowed(tls_port, NO_CAP_BYTES_PER_SECOND, ROUND_TRIP_SECONDS) as port,
        ):
            _warm_up(store)
            route = S3Server(port, certificates.ca)
            paths = (f"/peer{number}" for number in itertools.count())
            yield (
                Bbpipe(backlog, store_env(route), places=iter(store.place, "")),
                partial(BackrestArchiver, backlog, backrest_env(route), paths=paths, spool=home / "spool"),
            )


def _warm_up(store: S3Server) -> None:
    """In its first 20 s, this store holds back or fails some writes, which would count against whoever ran first."""

    def write(number: int) -> None:
        with suppress(ClientError):
            store.put(f"s3://{BUCKET}/warm", str(number), bytes(3 << 20))

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(write, range(64)))


def _races(bench: Bench, archivers: Mapping[str, Archiver]) -> Iterator[tuple[str, dict[str, Series]]]:
    backlog = archivers["bbpipe"].backlog

    def warm() -> None:
        for name in backlog.names:
            (backlog.original / "pg_wal" / name).read_bytes()
        os.sync()

    for work, method in (
        (f"push {SEGMENTS} segments to", "push_all"),
        (f"fetch {SEGMENTS} segments from", "fetch_all"),
    ):
        yield work, race({name: getattr(each, method) for name, each in archivers.items()}, bench.rounds, warm)


def _compare(bench: Bench, where: str, ours: Archiver, peers: Mapping[int, Archiver]) -> Iterator[Finding]:
    """The peer counts with the number of processes that serves it best.

    The backlog is of full segments from pgbench and bulk inserts, in the page cache. Both use zstd at level 1, and read
    256 MiB ahead. Of the calls that find their work done, the slowest meet a read-ahead that has just begun, or list
    the store again.
    """
    archivers = {"bbpipe": ours, **{f"pgBackRest async, process-max {count}": each for count, each in peers.items()}}
    for work, results in _races(bench, archivers):
        own = results.pop("bbpipe")
        best = min(results, key=lambda name: results[name].seconds)
        yield against(f"{work} {where}", own, best, results[best], 1)
    for call, series in zip(("push to", "fetch from"), ours.calls_with_their_work_done(), strict=True):
        shown = series.spread(lambda run: 1000 * run.seconds, "ms")
        yield Finding(
            f"a {call} {where} that finds its work done", shown, "", "", "25 ms", series.seconds <= CALL_SECONDS
        )


def bulk_load(bench: Bench) -> Iterator[Finding]:
    """The service keeps up if, when the load ends, it needs little more time. That, and its memory, must not grow."""
    with (
        scratch_dir() as home,
        Cluster.create(bench.postgres, home / "data", {"max_wal_size": "1GB", "autovacuum": "off"}) as source,
        s3_server() as store,
        narrowed(store.port, NO_CAP_BYTES_PER_SECOND, ROUND_TRIP_SECONDS) as port,
    ):
        source.sql(LOADED_TABLE)
        env = store.env | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}"}
        for where, place in (("a folder", str(home / "place")), ("a distant S3", store.place())):
            with (
                service(source.dsn, place, "--set=archive.partial_seconds=5", env=env) as running,
                ThreadPoolExecutor() as pool,
            ):
                memory, loads, lags = PeakMemory(), Series(), Series()
                watching = pool.submit(memory.watch, running.pid)
                switch_wal(source)
                await_flush(source)
                first_lsn, first_cpu = source.value("SELECT pg_current_wal_lsn()"), cpu_seconds_of(running.pid)
                for _ in range(bench.rounds):
                    loads.runs.append(timed_call(partial(_load, source)))
                    lags.runs.append(timed_call(partial(_await_last_segment, source)))
                size = int(source.value("SELECT pg_current_wal_lsn() - %s::pg_lsn", [first_lsn])) / bench.rounds
                cpu_seconds = (cpu_seconds_of(running.pid) - first_cpu) / bench.rounds
                running.send_signal(signal.SIGTERM)
                watching.result()
            load = f"{size / (1 << 30):.1f} GiB of WAL in {loads}"
            costs = f"CPU {cpu_seconds:.1f} s; at most {memory.mebibytes:.0f} MiB"
            result = f"{lags.seconds / loads.seconds:.1%} of the load's time; {costs}"
            work = f"the service into {where}: time to catch up after a bulk load"
            yield Finding(work, str(lags), load, result, "10%", lags.seconds <= loads.seconds / 10)


def _load(source: Cluster) -> None:
    for _ in range(LOAD_STEPS):
        source.sql(f"TRUNCATE loaded; {BULK_LOAD}")


def _await_last_segment(source: Cluster) -> None:
    switch_wal(source)
    lsn = source.value("SELECT pg_current_wal_lsn() - (pg_current_wal_lsn() - '0/0') %% 16777216", [])
    while not source.sql("SELECT FROM pg_stat_replication WHERE flush_lsn >= %s::pg_lsn", [lsn]):
        time.sleep(0.01)


def large_place(bench: Bench) -> Iterator[Finding]:
    """The old segments are empty files, since nothing is to read them."""
    with scratch_dir() as home:
        source = Cluster.create(bench.postgres, home / "data", pushing_to(home / "small"), start=False)
        source.run("pg_resetwal", "-l", "000000010000080000000001", source.datadir)
        with source.start():
            bbpipe("backup", source.dsn, home / "small/base", "--compress=lz4")
            archive_now(source)
            moment, name = now(source), archive_now(source)
        shutil.copytree(home / "small", home / "large")
        _add_old_segments(stored_path(home / "large", name).parents[1])

        def use(place: Path) -> Run:
            """Each use has a data directory of its own, and so starts a worker, which knows nothing of the archive."""
            call, copy = ["env", "-C", source.datadir, program_path(WAL_PROGRAM)], home / f"copy-{time.monotonic()}"
            shutil.copy(source.datadir / "global/pg_control", make_server_dir(copy / "global"))
            fetched = make_server_dir(copy / "pg_wal") / name
            absent = ["sh", "-c", '"$@"; test $? = 1', "sh", *call, "fetch", place, f"{name[:-1]}F", fetched]
            runs = [
                timed([*call, "fetch", place, name, fetched]),
                timed([*call, "push", place, fetched]),
                timed(absent),
            ]
            runs.append(bbpipe("restore", place, bench.out, f"--target-time={moment}", "--no-archive", "--dry-run"))
            return Run(sum(run.seconds for run in runs), 0)

        large, small = bench.race({size: partial(use, home / size) for size in ("large", "small")}).values()
    work = f"a push, two fetches and a restore's checks, among {LARGE_SEGMENTS:,} segments"
    yield Finding(work, str(large), f"among a few {small}", f"{large.seconds / small.seconds:.2f}x the time")


def _add_old_segments(archive: Path) -> None:
    for first in range(0, LARGE_SEGMENTS, 256):
        (folder := archive / f"00000001{first // 256:08X}").mkdir()
        (folder / f"{folder.name}00000000").touch()
        for number in range(1, 256):
            os.link(folder / f"{folder.name}00000000", folder / f"{folder.name}{number:08X}")
