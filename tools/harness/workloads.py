"""Changes to a source that incremental backups find hard."""

import random
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psycopg

from harness.cluster import Cluster
from harness.waiting import wait_until

TABLES = 6


def fill_shrinkable(cluster: Cluster, tablespace: str = "pg_default") -> None:
    cluster.sql(
        f"CREATE TABLE shrinkable WITH (autovacuum_enabled = off) TABLESPACE {tablespace} AS "
        "SELECT id, repeat('x', 200) AS filler FROM generate_series(1, 40000) AS id"
    )
    cluster.sql("VACUUM FREEZE shrinkable")


def shrink_then_copy(cluster: Cluster, keep_rows: int = 10_000) -> None:
    """COPY extends the truncated table by more pages than it fills, and no WAL record names the empty ones."""
    size = "SELECT pg_relation_size('shrinkable')"
    before = cluster.value(size)
    cluster.sql("DELETE FROM shrinkable WHERE id > %s", [keep_rows])
    # Another session's snapshot can keep the rows alive for a moment.
    wait_until(lambda: cluster.sql("VACUUM shrinkable") or cluster.value(size) < before, "the table to shrink")
    with cluster.connect() as connection, connection.cursor().copy("COPY shrinkable FROM STDIN") as copy:
        for number in range(400):
            copy.write_row([-number, "y" * 200])


class Churn:
    """Seeded changes of every kind that moves, cuts or replaces relation files."""

    def __init__(self, cluster: Cluster, seed: int, tablespace: str = "pg_default") -> None:
        self.cluster = cluster
        self._random = random.Random(seed)
        self._tablespaces = ["pg_default", tablespace]
        cluster.sql("CREATE EXTENSION amcheck; CREATE EXTENSION pg_visibility")
        for number in range(TABLES):
            self._create(f"t{number}")

    def steps(self, count: int, *, databases: bool = True) -> None:
        """DROP DATABASE waits for every server process, and so for a sender whose client is held up."""
        for _ in range(count):
            changes = [self._update, self._update, self._shrink_and_copy, self._shrink_and_copy, self._replace]
            self._random.choice(changes + [self._database] * databases)(f"t{self._random.randrange(TABLES)}")

    @contextmanager
    def running(self, *, databases: bool = True) -> Iterator[None]:
        """Keep changing things during the block. The server may go away meanwhile."""
        done = threading.Event()

        def work() -> None:
            while not done.wait(0.03):
                with suppress(psycopg.OperationalError):
                    self.steps(1, databases=databases)

        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(work)
            try:
                yield
            finally:
                done.set()
        future.result()

    def _create(self, table: str) -> None:
        kind, space = self._random.choice(["", "", "", "UNLOGGED"]), self._random.choice(self._tablespaces)
        self.cluster.sql(
            f"DROP TABLE IF EXISTS {table};"
            f"CREATE {kind} TABLE {table} (id int, filler text) WITH (autovacuum_enabled = off) TABLESPACE {space};"
            f"INSERT INTO {table} SELECT id, repeat('x', 200) "
            f"FROM generate_series(1, {self._random.randint(2000, 9000)}) id;"
            f"CREATE INDEX ON {table} (id)"
        )
        self.cluster.sql(f"VACUUM FREEZE {table}")

    def _update(self, table: str) -> None:
        self.cluster.sql(f"UPDATE {table} SET filler = md5(filler) WHERE id % {self._random.randint(300, 900)} = 0")

    def _shrink_and_copy(self, table: str) -> None:
        pages = int(self.cluster.value(f"SELECT pg_relation_size('{table}') / 8192"))
        if pages < 30:
            self._create(table)
            return
        self.cluster.sql(f"DELETE FROM {table} WHERE ctid > '({int(pages * self._random.uniform(0.4, 0.8))},0)'")
        self.cluster.sql(f"VACUUM {table}")
        with self.cluster.connect() as connection, connection.cursor().copy(f"COPY {table} FROM STDIN") as copy:
            for number in range(self._random.randint(200, 700)):
                copy.write_row([-number, "y" * 200])

    def _replace(self, table: str) -> None:
        moved = f"ALTER TABLE {table} SET TABLESPACE {self._random.choice(self._tablespaces)}"
        if change := self._random.choice([f"TRUNCATE {table}", f"VACUUM FULL {table}", moved, None]):
            self.cluster.sql(change)
        else:
            self._create(table)

    def _database(self, table: str) -> None:
        if self.cluster.sql("SELECT FROM pg_database WHERE datname = 'extra'"):
            self.cluster.sql("DROP DATABASE extra")
        else:
            # The same OID each time, so that its files get the names of the ones before.
            self.cluster.sql(
                f"CREATE DATABASE extra OID 99999 STRATEGY {self._random.choice(['wal_log', 'file_copy'])}"
            )
            self.cluster.sql(f"CREATE TABLE {table} AS SELECT {self._random.random()}", dbname="extra")
