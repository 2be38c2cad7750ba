"""Things that happen to a cluster between two copies of it, and that make LSNs and timelines lie."""

import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from harness.cluster import Cluster
from harness.relay import Link, Relay
from harness.waiting import wait_until

QUIET = {"autovacuum": "off"}


def fill(cluster: Cluster, table: str = "t", rows: int = 50_000) -> None:
    cluster.sql(f"CREATE TABLE {table} AS SELECT id, repeat('x', 200) AS filler FROM generate_series(1, {rows}) id")
    cluster.sql(f"VACUUM FREEZE {table}")


def shrink_across_checkpoints(cluster: Cluster, table: str, rows: int) -> None:
    """The truncation and the new rows are in different WAL summaries, which a server may merge in the wrong order."""
    size = f"SELECT pg_relation_size('{table}')"
    before = cluster.value(size)
    cluster.sql(f"DELETE FROM {table} WHERE id > {rows // 2}")
    wait_until(lambda: bool(cluster.sql(f"VACUUM {table}") or cluster.value(size) < before), "the table to shrink")
    cluster.sql("CHECKPOINT")
    cluster.sql(f"INSERT INTO {table} SELECT -id, repeat('y', 200) FROM generate_series(1, {rows // 10}) id")
    cluster.sql("CHECKPOINT")


def pass_segments(cluster: Cluster, count: int) -> None:
    """Moves the WAL on without changing a block."""
    for _ in range(count):
        cluster.sql("SELECT pg_logical_emit_message(true, 'filler', '')")
        cluster.sql("SELECT pg_switch_wal()")


def forget_wal(cluster: Cluster) -> None:
    """As a day does: all WAL so far is summarized, and then recycled."""
    last = cluster.value("SELECT pg_walfile_name(pg_current_wal_insert_lsn())")
    pass_segments(cluster, 1)

    def is_gone() -> bool:
        cluster.sql("SELECT pg_logical_emit_message(true, 'filler', '')")
        cluster.sql("CHECKPOINT")
        return not cluster.sql("SELECT FROM pg_ls_waldir() WHERE length(name) = 24 AND name <= %s", [last])

    wait_until(is_gone, "the WAL to be recycled")


def snapshot(cluster: Cluster, path: Path) -> Path:
    """Of the disk under a server that is idle or stopped."""
    subprocess.run(["cp", "-a", cluster.datadir, path], check=True)
    (path / "postmaster.pid").unlink(missing_ok=True)
    return path


@contextmanager
def before_query(cluster: Cluster, start: bytes, act: Callable[[], object]) -> Iterator[Relay]:
    """A relay that acts once, before it passes on the first query that starts so."""
    actions = [act]

    class Waiting(Relay):
        def answer(self, link: Link) -> bool:
            if link.query.startswith(start) and actions:
                actions.pop()()
            return False

    with Waiting(cluster.port) as relay:
        yield relay
