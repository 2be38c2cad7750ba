"""The clusters that the benchmark copies. Each is built once and kept; a row must not change one."""

import os
import random
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from psycopg.sql import SQL, Identifier

from harness.account import give_to_server, make_server_dir
from harness.cluster import Cluster
from harness.postgres import Postgres
from harness.waiting import wait_until

FULL_SCALE = 270
PAGE_BYTES = 8192
SETTINGS = {"autovacuum": "off", "shared_buffers": "128MB", "max_wal_size": "256MB"}


@dataclass(frozen=True)
class Dataset:
    name: str
    fill: Callable[[Cluster], None]


def empty() -> Dataset:
    return Dataset("empty", lambda cluster: None)


def pgbench(scale: int) -> Dataset:
    return Dataset(f"pgbench-{scale}", lambda cluster: cluster.pgbench_init(scale))


def partitioned(scale: int) -> Dataset:
    """pgbench, with its large table in 64 of equal size."""

    def fill(cluster: Cluster) -> None:
        cluster.run("pgbench", "--initialize", "--quiet", f"--scale={scale}", "--partitions=64")

    return Dataset(f"partitioned-{scale}", fill)


def small_tables(files: int) -> Dataset:
    """Tables of one row, each with a primary key: a file of 8 KiB and one of 16 KiB."""
    create = SQL("CREATE TABLE {0} (id int PRIMARY KEY); INSERT INTO {0} VALUES (1)")

    def fill(cluster: Cluster) -> None:
        with cluster.connect() as connection:
            for number in range(files // 2):
                connection.execute(create.format(Identifier(f"t{number}")))

    return Dataset(f"tables-{files}", fill)


def loose_files(files: int) -> Dataset:
    """Relation files in one database, by turns empty and of one page.

    No catalog lists them: the server sends them all the same, and so many real tables take too long to make.
    """

    def fill(cluster: Cluster) -> None:
        database = cluster.datadir / "base/1"
        for number in range(files):
            with open(os.open(database / str(10**7 + number), os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                file.write(bytes(number % 2 * PAGE_BYTES))
        give_to_server(database)

    return Dataset(f"files-{files}", fill)


def cached(path: Path, build: Callable[[Path], object]) -> Path:
    """The directory `path`, which `build` fills unless an earlier run finished doing so."""
    finished = path / "finished"
    if not finished.exists():
        shutil.rmtree(path, ignore_errors=True)
        build(make_server_dir(path))
        os.sync()
        finished.touch()
    return path


def data_directory(postgres: Postgres, dataset: Dataset, cache: Path) -> Path:
    """The dataset's stopped cluster, which offers TLS."""

    def build(home: Path) -> None:
        with Cluster.create(postgres, home / "data", SETTINGS) as cluster:
            cluster.enable_tls()
            dataset.fill(cluster)
            cluster.stop()

    return cached(cache / f"pg{postgres.major}-{dataset.name}", build) / "data"


def change_blocks(cluster: Cluster, share: float) -> int:
    """Touches scattered pages of pgbench's table, until that share of the cluster has changed. Gives their bytes.

    A row lock changes its page and nothing else, and a larger share takes in the pages of a smaller one.
    """
    pages = int(cluster.value(f"SELECT pg_relation_size('pgbench_accounts') / {PAGE_BYTES}"))
    wanted = int(share * int(cluster.value("SELECT pg_database_size('postgres')")) / PAGE_BYTES)
    chosen = sorted(random.Random(0).sample(range(pages), pages)[:wanted])
    rows = [f"({page},1)" for page in chosen]
    cluster.sql(
        "SELECT count(*) FROM (SELECT FROM pgbench_accounts WHERE ctid = ANY(%s::tid[]) FOR UPDATE) AS t", [rows]
    )
    cluster.sql("CHECKPOINT")
    summarized = "SELECT summarized_lsn >= redo_lsn FROM pg_get_wal_summarizer_state(), pg_control_checkpoint()"
    wait_until(lambda: cluster.value(summarized), "the WAL summarizer")
    return len(chosen) * PAGE_BYTES
