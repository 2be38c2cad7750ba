"""The clusters that the benchmark copies. Each is built once and kept; a row must not change one."""

import os
import random
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from psycopg.sql import SQL, Identifier

from harness.account import give_to_server, make_server_dir
from harness.cluster import Cluster
from harness.postgres import Postgres
from harness.waiting import wait_until

FULL_ORDERS = 3_000_000
PAGE_BYTES = 8192
SETTINGS = {"autovacuum": "off", "shared_buffers": "128MB", "max_wal_size": "256MB"}
FILL_SETTINGS = {
    "shared_buffers": "2GB",
    "maintenance_work_mem": "512MB",
    "max_wal_size": "4GB",
    "max_parallel_workers": 0,
    "full_page_writes": "off",
    "wal_recycle": "off",
    "wal_init_zero": "off",
}
"""They hold only while a cluster is filled, and make that quicker."""
AGEING_ROUNDS = 6
AGEING = """
    UPDATE orders
    SET status = ('{paid,shipped,delivered,returned}'::text[])[1 + (random() * 3)::integer],
        total = round((random() * 500)::numeric, 2)
    WHERE random() < 0.15;
    UPDATE items SET quantity = quantity + 1, packed = packed + random() * interval '1 hour' WHERE random() < 0.15;
    DELETE FROM orders WHERE random() < 0.01;
    DELETE FROM items WHERE random() < 0.01;
"""


@dataclass(frozen=True)
class Dataset:
    name: str
    fill: Callable[[Cluster], None]
    base: "Dataset | None" = None
    """What the cluster holds before `fill` runs."""


def empty() -> Dataset:
    return Dataset("empty", lambda cluster: None)


def shop(orders: int) -> Dataset:
    """Freshly loaded, and frozen."""

    def fill(cluster: Cluster) -> None:
        command = cluster.command("psql", "--no-psqlrc", "--quiet", "--set=ON_ERROR_STOP=on", f"--set=orders={orders}")
        script = Path(__file__).with_name("shop.sql").read_bytes()
        subprocess.run(command, input=script, stdout=subprocess.DEVNULL, check=True)

    return Dataset(f"shop-{orders}", fill)


def aged_shop(orders: int) -> Dataset:
    """After rounds of updates, deletes and vacuum, which put tuples out of order and leave stale bytes in the holes."""

    def fill(cluster: Cluster) -> None:
        with cluster.connect() as connection:
            connection.execute("SELECT setseed(0.25); SET synchronize_seqscans = off")
            for _ in range(AGEING_ROUNDS):
                connection.execute(AGEING)
                connection.execute("VACUUM")

    return Dataset(f"aged-shop-{orders}", fill, shop(orders))


def pgbench(scale: int) -> Dataset:
    """Mostly blanks, so it flatters every compressor."""
    return Dataset(f"pgbench-{scale}", lambda cluster: cluster.pgbench_init(scale))


def partitioned_shop(orders: int) -> Dataset:
    """Only its orders, in 64 tables of equal size."""

    def fill(cluster: Cluster) -> None:
        for part in range(64):
            cluster.sql(f"CREATE TABLE orders_{part} AS SELECT * FROM orders WHERE id % 64 = {part}")
        cluster.sql("DROP TABLE orders, items")
        cluster.sql("VACUUM (FREEZE)")

    return Dataset(f"partitioned-shop-{orders}", fill, shop(orders))


def incompressible(kibibytes: int) -> Dataset:
    """Rows of 1 KiB of hashes, as a column that its application has encrypted or compressed holds."""

    def fill(cluster: Cluster) -> None:
        cluster.sql(f"""
            CREATE TABLE secrets AS
            SELECT (SELECT string_agg(sha256(int8send(32 * id + n)), '') FROM generate_series(0, 31) AS n) AS bytes
            FROM generate_series(1::bigint, {kibibytes}) AS id
        """)
        cluster.sql("VACUUM (FREEZE)")

    return Dataset(f"incompressible-{kibibytes}", fill)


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
        datadir = home / "data"
        if dataset.base:
            subprocess.run(["cp", "-a", data_directory(postgres, dataset.base, cache), datadir], check=True)
        else:
            with Cluster.create(postgres, datadir, SETTINGS) as cluster:
                cluster.enable_tls()
                cluster.stop()
        unsummarized = {"summarize_wal": "off"} if postgres.major >= 17 else {}
        with Cluster.adopt(postgres, datadir, FILL_SETTINGS | unsummarized) as cluster:
            dataset.fill(cluster)
            cluster.stop()

    return cached(cache / f"pg{postgres.major}-{dataset.name}", build) / "data"


def change_blocks(cluster: Cluster, share: float, seed: int = 0) -> int:
    """Touches scattered pages of shop's tables, until that share of the cluster has changed. Gives their bytes.

    A row lock changes its page and nothing else, and with one seed a larger share takes in the pages of a smaller one.
    """
    tables = ("orders", "items")
    pages = [
        (table, page)
        for table in tables
        for page in range(cluster.value("SELECT pg_relation_size(%s)", [table]) // PAGE_BYTES)
    ]
    random.Random(seed).shuffle(pages)
    chosen = sorted(pages[: int(share * cluster.value("SELECT pg_database_size('postgres')") / PAGE_BYTES)])
    for table in tables:
        rows = [f"({page},1)" for owner, page in chosen if owner == table]
        cluster.sql(f"SELECT count(*) FROM (SELECT FROM {table} WHERE ctid = ANY(%s::tid[]) FOR UPDATE) AS t", [rows])
    cluster.sql("CHECKPOINT")
    if cluster.value("SELECT current_setting('summarize_wal', true) = 'on'"):
        summarized = "SELECT summarized_lsn >= redo_lsn FROM pg_get_wal_summarizer_state(), pg_control_checkpoint()"
        wait_until(lambda: cluster.value(summarized), "the WAL summarizer")
    return len(chosen) * PAGE_BYTES
