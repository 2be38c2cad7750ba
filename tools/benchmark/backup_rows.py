"""The rows for backing up, restoring and verifying."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

from benchmark import datasets
from benchmark.bench import Bench, bbpipe, stage_cpu
from benchmark.checks import folder_bytes
from benchmark.clone_rows import cluster_bytes, plain_dsn
from benchmark.datasets import cached
from benchmark.drain import drain
from benchmark.finding import Finding, against, against_limit
from benchmark.limit import fio, fio_read, limit_seconds
from benchmark.pgbackrest import Backrest
from benchmark.timing import Run, timed, timed_call
from harness.cluster import Cluster
from harness.command import program_path
from harness.s3 import BUCKET, S3Server, s3_server


def backup(bench: Bench) -> Iterator[Finding]:
    with bench.server() as source:
        dsn, size = plain_dsn(source), cluster_bytes(source)
        results = bench.race(
            {
                "bbpipe": lambda: bbpipe("backup", dsn, bench.out),
                "peer": lambda: bench.pg_basebackup(dsn, "-Ft"),
                "drain": lambda: drain(source.port),
                "fio": lambda: fio(bench.out, size),
            },
            warm=source.datadir,
        )
        yield against("back up, tar", results["bbpipe"], "pg_basebackup", results["peer"], 2.5, limit_seconds(results))
        for method in ("lz4:1", "zstd:3"):
            yield from _compressed(bench, source, method)


def _compressed(bench: Bench, source: Cluster, method: str) -> Iterator[Finding]:
    def sized(run: Run) -> Run:
        return replace(run, output=next(bench.out.glob("base.tar*")).stat().st_size)

    dsn = plain_dsn(source)
    contenders = {
        "bbpipe": lambda: sized(bbpipe("backup", dsn, bench.out, f"--compress={method}")),
        "peer": lambda: sized(bench.pg_basebackup(dsn, "-Ft", f"-Z{method}")),
    }
    ours, peer = bench.race(contenders, warm=source.datadir).values()
    yield against(f"back up, {method}", ours, "pg_basebackup", peer, 1)
    mine, theirs = (series.median(lambda run: run.output) / 2**20 for series in (ours, peer))
    change = mine / theirs - 1
    reference = f"pg_basebackup {theirs:.0f} MiB"
    yield Finding(f"back up, {method}: size", f"{mine:.0f} MiB", reference, f"{change:+.1%}", "+5%", change <= 0.05)


def restore(bench: Bench) -> Iterator[Finding]:
    """The limit is fio's time for writing the cluster's bytes."""
    with bench.server(settings=Backrest.SETTINGS) as source:
        size, backrest = cluster_bytes(source), Backrest(source)

        def store(home: Path) -> None:
            bbpipe("backup", source.dsn, home / "ours", "--compress=lz4")
            backrest.back_up(home / "repository")

        home = cached(bench.cache / f"lz4-{bench.orders}", store)
    by_hand = f"mkdir {bench.out} && lz4 -dc {home}/ours/base.tar.lz4 | tar -x -C {bench.out} && sync -f {bench.out}"
    results = bench.race(
        {
            "bbpipe": lambda: bbpipe("restore", home / "ours", bench.out, "--no-archive"),
            "pgbackrest": lambda: backrest.restore(home / "repository", bench.out),
            "by hand": lambda: bench.peer(["sh", "-c", by_hand]),
            "fio": lambda: fio(bench.out, size),
        },
        cold=home,
    )
    ours, limit = results["bbpipe"], results["fio"].seconds
    yield against("restore from lz4", ours, "pgBackRest", results["pgbackrest"], 2.5, limit)
    yield replace(
        against("restore from lz4", ours, "`lz4 -d`, `tar x` and sync", results["by hand"], 3, limit), bars={}
    )
    yield Finding(
        "restore from lz4: the one stage that runs only once",
        ours.spread(lambda run: stage_cpu(run, "finish")),
        "finish",
        f"{ours.median(lambda run: run.output['bytes'] / stage_cpu(run, 'finish')) / 1e9:.0f} GB per CPU-second",
    )


def chain_home(bench: Bench) -> Path:
    """A plain full backup, and an incremental one with a tenth of the blocks changed."""

    def store(home: Path) -> None:
        with bench.changing_server() as source:
            source.run("pg_basebackup", "-D", home / "full", "-cfast")
            datasets.change_blocks(source, 0.1)
            source.run("pg_basebackup", "-D", home / "more", "-cfast", "-i", home / "full/backup_manifest")

    return cached(bench.cache / f"chain-{bench.orders}", store)


def verify(bench: Bench) -> Iterator[Finding]:
    full = chain_home(bench) / "full"
    results = bench.race(
        {
            "bbpipe": lambda: bbpipe("verify", full),
            "peer": lambda: timed([bench.postgres.bin("pg_verifybackup"), full]),
            "fio": lambda: fio_read(full),
        },
        cold=full,
    )
    ours, peer, disk = results.values()
    yield against("verify a plain backup", ours, "pg_verifybackup", peer, 1.5, disk.seconds)


def combine(bench: Bench) -> Iterator[Finding]:
    """The chain is pg_basebackup's, which bbpipe restores only when told to."""
    chain = [chain_home(bench) / name for name in ("full", "more")]
    contenders = {
        "bbpipe": lambda: bbpipe("restore", *chain, bench.out, "--accept=may-lack-rows"),
        "peer": lambda: bench.peer([bench.postgres.bin("pg_combinebackup"), "-o", bench.out, *chain]),
        "fio": lambda: fio(bench.out, folder_bytes(chain[0])),
    }
    ours, peer, disk = bench.race(contenders, cold=chain[0].parent).values()
    yield against("restore a full and a 10% incremental", ours, "pg_combinebackup", peer, 1.7, disk.seconds)


def _download(server: S3Server, key: str) -> None:
    step, size = 8 << 20, server.client.head_object(Bucket=BUCKET, Key=key)["ContentLength"]

    def get(offset: int) -> int:
        return len(
            server.client.get_object(Bucket=BUCKET, Key=key, Range=f"bytes={offset}-{offset + step - 1}")["Body"].read()
        )

    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(get, range(0, size, step))) == size


def s3(bench: Bench) -> Iterator[Finding]:
    with s3_server() as server:
        with bench.server() as source:
            size = cluster_bytes(source)
            bbpipe("backup", plain_dsn(source), f"s3://{BUCKET}/full", env=server.env)
        contenders = {
            "bbpipe": lambda: bbpipe("restore", f"s3://{BUCKET}/full", bench.out, env=server.env),
            "download": lambda: timed_call(partial(_download, server, "full/base.tar")),
            "fio": lambda: fio(bench.out, size),
        }
        ours, download, disk = bench.race(contenders).values()
    finding = against_limit("restore from S3, uncompressed", ours, max(disk.seconds, download.seconds))
    yield replace(finding, reference=f"bare download {download}; fio {disk}")


def matrix(bench: Bench) -> Iterator[Finding]:
    """bbpipe-basebackup against pg_basebackup, for every transport, format and kind of manifest."""
    manifests = {
        "no manifest": "--no-manifest",
        "no checksums": "--manifest-checksums=none",
        "CRC32C": "--manifest-checksums=crc32c",
        "SHA-256": "--manifest-checksums=sha256",
    }
    formats = {"directory": ["-Fp"], "tar": ["-Ft"], **{name: ["-Ft", f"-Z{name}"] for name in ("lz4", "zstd", "gzip")}}
    with bench.server() as source:
        copy = f"cp -R {source.datadir} {bench.out} && sync -f {bench.out}"
        [series] = bench.race({"cp": lambda: bench.peer(["sh", "-c", copy])}, warm=source.datadir).values()
        yield Finding("`cp -R` and sync", "", str(series), "")
        transports = {"unix": source.socket_dsn, "tcp": plain_dsn(source), "tls": f"{source.dsn} sslmode=require"}
        for names in product(transports, formats, manifests):
            run = partial(bench.pg_basebackup, transports[names[0]], *formats[names[1]], manifests[names[2]])
            contenders = {"bbpipe": partial(run, program=program_path("bbpipe-basebackup")), "peer": run}
            ours, peer = bench.race(contenders, warm=source.datadir).values()
            yield Finding(", ".join(names), str(ours), f"pg_basebackup {peer}", f"{peer.seconds / ours.seconds:.2f}x")
