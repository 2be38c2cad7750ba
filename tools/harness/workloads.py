"""Changes to a source that incremental backups find hard."""

from harness.cluster import Cluster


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
    while cluster.value(size) == before:
        cluster.sql("VACUUM shrinkable")
    with cluster.connect() as connection, connection.cursor().copy("COPY shrinkable FROM STDIN") as copy:
        for number in range(400):
            copy.write_row([-number, "y" * 200])
