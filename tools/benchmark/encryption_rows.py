"""The rows for what encryption costs."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmark.bench import Bench, bbpipe
from benchmark.checks import check_directory, check_size
from benchmark.clone_rows import cluster_bytes, plain_dsn
from benchmark.datasets import cached
from benchmark.finding import Finding, against
from benchmark.limit import AGE_CIPHER, cipher_seconds, fio, fio_read
from benchmark.pgbackrest import Backrest
from benchmark.timing import Run, Series
from harness.account import scratch_dir
from harness.age import AgeKey
from harness.cluster import Cluster


def _key(bench: Bench) -> AgeKey:
    return AgeKey.read(cached(bench.cache / "age", lambda home: AgeKey.generate(home / "key")) / "key")


def _back_up(bench: Bench, source: Cluster, key: AgeKey | None, *options: str) -> Run:
    run = bbpipe("backup", plain_dsn(source), bench.out, *([key.encrypt_to] if key else []), *options)
    check_size(source, bbpipe("verify", bench.out, *([key.identity] if key else [])).output["bytes"])
    return run


def cost(bench: Bench) -> Iterator[Finding]:
    """`openssl speed` runs ChaCha20-Poly1305 for as many bytes, on one block of 64 KiB in the CPU's cache."""
    with bench.server() as source:
        size, key = cluster_bytes(source), _key(bench)

        def bare_cipher() -> Run:
            return Run(seconds := cipher_seconds(size, AGE_CIPHER), seconds)

        sources = {"backup": [], "local backup": ["--local", "--set=io.readers=4"]}
        contenders = {
            f"{name}, {kind}": partial(_back_up, bench, source, each, *options)
            for name, options in sources.items()
            for kind, each in (("plain", None), ("encrypted", key))
        }
        results = bench.race({**contenders, "openssl": bare_cipher}, warm=source.datadir)
    for name in sources:
        yield _added_cpu(name, results[f"{name}, encrypted"], results[f"{name}, plain"], results["openssl"])
    plain, encrypted = results["local backup, plain"], results["local backup, encrypted"]
    added = _stages_that_run_once(encrypted.runs[0]).keys() - _stages_that_run_once(plain.runs[0]).keys()

    def once(series: Series) -> str:
        return series.spread(lambda run: sum(_stages_that_run_once(run).values()))

    work = "encrypted local backup, 4 lanes: CPU of the stages that run once"
    yield Finding(work, once(encrypted), f"plain {once(plain)}", f"{len(added)} more stages", "none", not added)


def _added_cpu(name: str, encrypted: Series, plain: Series, cipher: Series) -> Finding:
    added = encrypted.cpu_beyond(plain)
    ratio = added.seconds / cipher.seconds
    work = f"uncompressed {name}: CPU that encryption adds"
    return Finding(work, str(added), f"`openssl speed` {cipher}", f"{ratio:.2f}x", "1.3x", ratio <= 1.3)


def _stages_that_run_once(run: Run) -> dict[str, float]:
    return {each["name"]: each["cpu_seconds"] for each in run.output["stages"] if not each["name"][-1].isdigit()}


def against_backrest(bench: Bench) -> Iterator[Finding]:
    """pgBackRest uses its AES-256-CBC."""

    def restore(home: Path) -> Run:
        run = bbpipe("restore", home / "ours", bench.out, key.identity, "--no-archive")
        check_directory(source, bench.out)
        return run

    with bench.server(settings=Backrest.SETTINGS) as source, scratch_dir() as home:
        key, backrest = _key(bench), Backrest(source, encrypts=True)
        contenders = {
            "bbpipe": partial(_back_up, bench, source, key, "--local", "--compress=lz4"),
            "pgbackrest": partial(backrest.back_up, bench.out),
            "fio": partial(fio_read, source.datadir),
        }
        ours, peer, disk = bench.race(contenders, cold=source.datadir).values()
        yield against("encrypted local backup, lz4", ours, "pgBackRest", peer, 2, disk.seconds)
        bbpipe("backup", source.dsn, home / "ours", "--compress=lz4", key.encrypt_to)
        backrest.back_up(home / "repository")
        contenders = {
            "bbpipe": partial(restore, home),
            "pgbackrest": partial(backrest.restore, home / "repository", bench.out),
            "fio": partial(fio, bench.out, cluster_bytes(source)),
        }
        ours, peer, disk = bench.race(contenders, cold=home).values()
        yield against("restore from encrypted lz4", ours, "pgBackRest", peer, 2, disk.seconds)
