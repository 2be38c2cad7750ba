"""The rows for backups in `pages` and their restores, to a folder and to S3, with pgBackRest as the peer."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Protocol

from benchmark import datasets
from benchmark.bench import Bench, bbpipe, evict, store_env
from benchmark.checks import check_relations, folder_bytes, relation_bytes
from benchmark.finding import Finding, against
from benchmark.limit import fio, fio_read
from benchmark.loopback import own_loopback
from benchmark.pgbackrest import CORES, Backrest
from benchmark.size_rows import BEFORE_THE_MAP
from benchmark.timing import Run, Series, report
from harness.account import give_to_server, scratch_dir
from harness.certificates import make_certificates
from harness.cluster import Cluster
from harness.release import release_program
from harness.s3 import BUCKET, S3Server, minio_server

LINK_BITS_PER_SECOND = 500_000_000
LINK_SHARE_GOAL = 0.95
STORE_CPU_GOAL = 0.5
_PREFIX = Path("/place")


class _Tool(Protocol):
    def back_up(self, repository: Path) -> Run: ...

    def restore(self, repository: Path, target: Path) -> Run: ...


@dataclass(frozen=True)
class _Bbpipe:
    """Called as `Backrest` is. With a `store`, a repository's path is the prefix of its keys."""

    source: Cluster
    method: str
    store: S3Server | None = None
    program: Path | None = None

    def back_up(self, repository: Path) -> Run:
        return self._run(
            "backup", "--local", self.source.socket_dsn, self._place(repository), f"--compress={self.method}"
        )

    def restore(self, repository: Path, target: Path) -> Run:
        return self._run("restore", self._place(repository), target, "--no-archive")

    def _place(self, repository: Path) -> str:
        return f"s3://{BUCKET}{repository}/backup" if self.store else f"{repository}/backup"

    def _run(self, *arguments: object) -> Run:
        return bbpipe(*arguments, env=store_env(self.store) if self.store else None, program=self.program)


@dataclass
class _Trips:
    backups: Series = field(default_factory=Series)
    restores: Series = field(default_factory=Series)
    stored_bytes: int = 0

    @property
    def ways(self) -> tuple[Series, Series]:
        return self.backups, self.restores


def _round_trips(
    bench: Bench,
    source: Cluster,
    tools: Mapping[str, _Tool],
    store: S3Server | None = None,
    link: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> dict[str, _Trips]:
    """Each tool backs up and restores, both from a cold page cache. The result is compared with the source."""
    trips = {name: _Trips() for name in tools}

    def go(name: str) -> Run:
        repository, trip = _PREFIX if store else bench.out.with_name("repository"), trips[name]
        with link():
            backup = tools[name].back_up(repository)
        if not store:
            evict(repository)
        with link():
            restore = tools[name].restore(repository, bench.out)
        check_relations(source, bench.out)
        trip.backups.runs.append(backup)
        trip.restores.runs.append(restore)
        trip.stored_bytes = _empty(store) if store else folder_bytes(repository)
        report(f"{name}, backup", backup)
        return restore

    bench.race({name: partial(go, name) for name in tools}, cold=source.datadir)
    return trips


def _empty(store: S3Server) -> int:
    """Removes what a tool has stored, and gives its size."""
    objects = store.client.list_objects_v2(Bucket=BUCKET, Prefix=f"{_PREFIX.name}/")["Contents"]
    for each in objects:
        store.client.delete_object(Bucket=BUCKET, Key=each["Key"])
    return sum(each["Size"] for each in objects)


def _quickest(trips: Mapping[str, _Trips], way: int) -> str:
    return min(trips, key=lambda name: trips[name].ways[way].seconds)


def folder(bench: Bench) -> Iterator[Finding]:
    """A first round, which does not count, finds pgBackRest's best number of processes for each way."""
    with bench.server(settings=Backrest.SETTINGS) as source:
        counts = {str(count): count for count in (CORES, CORES + CORES // 2, 2 * CORES)}
        peers = {name: Backrest(source, "zstd:1", count) for name, count in counts.items()}
        trial = _round_trips(replace(bench, rounds=1), source, peers)
    processes, restore_processes = (counts[_quickest(trial, way)] for way in (0, 1))
    for name, dataset in bench.shops.items():
        with bench.server(dataset, Backrest.SETTINGS) as source:
            tools: dict[str, _Tool] = {
                "pages": _Bbpipe(source, "pages"),
                "zstd:1": _Bbpipe(source, "zstd:1"),
                "pgbackrest": Backrest(source, "zstd:1", processes, restore_processes),
            }
            pages, zstd, peer = _round_trips(bench, source, tools).values()
            fios = {
                "fio, reading": partial(fio_read, source.datadir),
                "fio, writing": partial(fio, bench.out, relation_bytes(source)),
            }
            reading, writing = bench.race(fios, cold=source.datadir).values()
        work = f"local backup of {name} in `pages`"
        yield against(work, pages.backups, "pgBackRest zstd:1", peer.backups, 2.5)
        yield _disk_finding(work, pages.backups, reading)
        share = pages.backups.cpu_seconds / zstd.backups.cpu_seconds
        reference = f"bbpipe zstd:1 {zstd.backups.cpu_spread}"
        yield Finding(f"{work}: CPU", pages.backups.cpu_spread, reference, f"{share:.0%}", "100%", share <= 1)
        yield against(f"restore of {name} from `pages`", pages.restores, "pgBackRest zstd:1", peer.restores, 4)
        yield _disk_finding(f"restore of {name} from `pages`", pages.restores, writing)
        for way, ours, theirs in zip(("local backup", "restore"), zstd.ways, peer.ways, strict=True):
            finding = against(f"{way} of {name} with zstd:1", ours, "pgBackRest zstd:1", theirs, 1)
            yield replace(finding, goal="", met=None, bars={})


def _disk_finding(work: str, ours: Series, disk: Series) -> Finding:
    """A slow disk narrows the gap to the peer, so this shows how much of the time is the disk's."""
    return Finding(f"{work}: the disk", str(ours), f"fio {disk}", f"{disk.seconds / ours.seconds:.0%} of the limit")


def _tls_store(home: Path) -> AbstractContextManager[S3Server]:
    certificates = make_certificates(home)
    give_to_server(home)
    return minio_server(certificates)


def through_link(bench: Bench) -> Iterator[Finding]:
    """To MinIO over TLS. The share of the link is the time that the stored bytes need, over that of the whole command.

    The link sets pgBackRest's times, so it runs once with each method. Of its two levels of zstd, the quicker counts.
    """
    with own_loopback(LINK_BITS_PER_SECOND) as loopback, scratch_dir() as home, _tls_store(home) as store:
        for name, dataset in bench.shops.items():
            with bench.server(dataset, Backrest.SETTINGS) as source:
                race = partial(_round_trips, source=source, store=store, link=loopback.slowed)
                [ours] = race(bench, tools={"pages": _Bbpipe(source, "pages", store)}).values()
                tools = {method: Backrest.to_store(source, method, store) for method in ("lz4:1", "zstd:1", "zstd:3")}
                peers = race(replace(bench, rounds=1), tools=tools)
            yield from _link_findings(name, ours, peers)


def _link_findings(name: str, ours: _Trips, peers: Mapping[str, _Trips]) -> Iterator[Finding]:
    def share(trips: _Trips, way: int) -> float:
        return 8 * trips.stored_bytes / LINK_BITS_PER_SECOND / trips.ways[way].seconds

    for way, job in enumerate((f"backup of {name} to", f"restore of {name} from")):
        work, series = f"{job} S3 at {LINK_BITS_PER_SECOND / 1e6:g} Mbit/s", ours.ways[way]
        zstd = _quickest({method: trips for method, trips in peers.items() if method.startswith("zstd")}, way)
        for method, factor in ((zstd, 1.4), ("lz4:1", 2)):
            finding = against(work, series, f"pgBackRest {method}", peers[method].ways[way], factor)
            reference = f"{finding.reference}, at {share(peers[method], way):.0%} of the link"
            finding = replace(finding, reference=reference)
            yield finding if method == zstd else replace(finding, work=f"{work}, against lz4", bars={})
        used, stored = share(ours, way), f"{ours.stored_bytes / 1e6:.0f} MB"
        goal = f"{LINK_SHARE_GOAL:.0%}"
        yield Finding(f"{work}: share of the link", str(series), stored, f"{used:.1%}", goal, used >= LINK_SHARE_GOAL)


def store_cpu(bench: Bench) -> Iterator[Finding]:
    """Of the stages that talk to MinIO. Nothing is compressed, so the bytes' age cannot matter, and half of shop does.

    The whole command's CPU time is shown too, since work that moved to another stage would not be saved.
    """
    earlier = release_program(BEFORE_THE_MAP)
    with bench.server(datasets.shop(bench.orders // 2)) as source, scratch_dir() as home:
        for protocol, server in (("HTTP", minio_server()), ("TLS", _tls_store(home))):
            with server as store:
                tools = {
                    "this": _Bbpipe(source, "none", store),
                    BEFORE_THE_MAP: _Bbpipe(source, "none", store, earlier),
                }
                ours, before = _round_trips(bench, source, tools, store).values()
            for way, (work, stage) in enumerate((("uploading", "upload"), ("downloading", "read"))):
                yield _store_cpu_finding(f"CPU of {work} over {protocol}", stage, ours.ways[way], before.ways[way])


def _store_cpu_finding(work: str, stage: str, ours: Series, before: Series) -> Finding:
    def rate(run: Run) -> float:
        stages = [each for each in run.output["stages"] if re.fullmatch(rf"{stage}(-\d+)?", each["name"])]
        return float(run.output["bytes"] / sum(each["cpu_seconds"] for each in stages) / 1e9)

    share = before.median(rate) / ours.median(rate)
    result = f"{share:.0%}; of the whole command, {ours.cpu_seconds / before.cpu_seconds:.0%}"
    mine, reference = (series.spread(rate, "GB per CPU-second") for series in (ours, before))
    return Finding(
        work, mine, f"{BEFORE_THE_MAP} {reference}", result, f"{STORE_CPU_GOAL:.0%}", share <= STORE_CPU_GOAL
    )
