"""What every row of the benchmark gets."""

import os
import shutil
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from benchmark.datasets import Dataset, aged_shop, data_directory, shop
from benchmark.host_memory import BYTES_PER_ORDER, take_back
from benchmark.timing import Run, Series, race, timed
from harness.account import make_server_dir
from harness.cluster import Cluster
from harness.command import program_path
from harness.postgres import Postgres
from harness.s3 import S3Server


@dataclass(frozen=True)
class Bench:
    postgres: Postgres
    cache: Path
    rounds: int
    orders: int
    """The size of shop. The other data sets that can be scaled follow it."""
    earlier_commit: str
    """What the row `change` compares this checkout with."""

    @property
    def out(self) -> Path:
        """Where a run writes. It is absent when the run starts."""
        return self.cache / "scratch/out"

    @property
    def shops(self) -> dict[str, Dataset]:
        return {"shop": shop(self.orders), "aged shop": aged_shop(self.orders)}

    @contextmanager
    def server(self, dataset: Dataset | None = None, settings: Mapping[str, object] | None = None) -> Iterator[Cluster]:
        datadir = data_directory(self.postgres, dataset or shop(self.orders), self.cache)
        with Cluster.adopt(self.postgres, datadir, settings) as cluster:
            yield cluster
            cluster.stop()

    @contextmanager
    def changing_server(self, settings: Mapping[str, object] | None = None) -> Iterator[Cluster]:
        """On a copy of fresh shop that a row may change."""
        home = self.cache / "changing"
        shutil.rmtree(home, ignore_errors=True)
        original = data_directory(self.postgres, shop(self.orders), self.cache)
        subprocess.run(["cp", "-a", original, make_server_dir(home)], check=True)
        try:
            with Cluster.adopt(
                self.postgres, home / original.name, {"max_wal_size": "4GB", **(settings or {})}
            ) as cluster:
                yield cluster
        finally:
            shutil.rmtree(home)

    def clear(self) -> None:
        shutil.rmtree(self.out.parent, ignore_errors=True)
        make_server_dir(self.out.parent)
        os.sync()

    def race(
        self, contenders: Mapping[str, Callable[[], Run]], *, warm: Path | None = None, cold: Path | None = None
    ) -> dict[str, Series]:
        """Before each run, the files under `warm` are read into the page cache, and those under `cold` leave it.

        The hypervisor's own cache may still hold what is cold.
        """

        def before() -> None:
            self.clear()
            if warm:
                subprocess.run(f"find '{warm}' -type f -exec cat {{}} + >/dev/null 2>&1", shell=True)
            if cold:
                evict(cold)

        try:
            return race(contenders, self.rounds, before)
        finally:
            self.clear()

    def peer(self, command: Sequence[object]) -> Run:
        """Times a program that writes up to a cluster's bytes through the page cache."""
        take_back(self.orders * BYTES_PER_ORDER)
        return timed(command)

    def pg_basebackup(self, dsn: str, *options: object, program: Path | None = None) -> Run:
        arguments = ["-d", dsn, "-D", self.out, "-c", "fast", *options]
        return timed([program, *arguments]) if program else self.peer([self.postgres.bin("pg_basebackup"), *arguments])


def bbpipe(
    *args: object,
    env: Mapping[str, str] | None = None,
    watch: Callable[[int], None] | None = None,
    program: Path | None = None,
) -> Run:
    prefix = ["env", *(f"{name}={value}" for name, value in env.items())] if env else []
    return timed([*prefix, program or program_path(), *args, "--json"], watch)


def store_env(store: S3Server) -> dict[str, str]:
    return store.env | ({"AWS_CA_BUNDLE": str(store.ca)} if store.ca else {})


def evict(directory: Path) -> None:
    """Drop these files from the page cache, and leave the programs in it."""
    for folder, _, names in os.walk(directory):
        for name in names:
            with suppress(FileNotFoundError), open(os.path.join(folder, name), "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def stage_cpu(run: Run, name: str | None = None) -> float:
    """Of that stage, or of the busiest."""
    return float(max(stage["cpu_seconds"] for stage in run.output["stages"] if name in (None, stage["name"])))
