"""A backlog of real WAL, for the tests that need no running server."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.archiving import bbpipe_wal, switch_wal
from harness.cluster import SMALL_SEGMENTS, Cluster
from harness.command import Result
from harness.lives import snapshot
from harness.postgres import Postgres

BACKLOG = {"archive_mode": "on", "archive_command": "", "autovacuum": "off", "max_prepared_transactions": 2}
WORK = """
    DO $$ BEGIN FOR number IN 1..{} LOOP
        INSERT INTO t VALUES (number, repeat('{}', number % 40)); COMMIT;
    END LOOP; END $$
"""


@dataclass
class Backlog:
    """The pg_control and the pg_wal of a stopped server, none of whose segments has been archived."""

    path: Path

    @property
    def names(self) -> list[str]:
        return sorted(each.stem for each in (self.path / "pg_wal/archive_status").glob("*.ready"))

    def file(self, name: str) -> Path:
        return self.path / "pg_wal" / name

    def copy_to(self, path: Path) -> "Backlog":
        shutil.copytree(self.path / "pg_wal", path / "pg_wal")
        (path / "global").mkdir()
        shutil.copy(self.path / "global/pg_control", path / "global")
        return Backlog(path)

    def push(self, place: object, name: str, *options: object, **how: Any) -> Result:
        """As the server does it."""
        result = bbpipe_wal("push", place, f"pg_wal/{name}", *options, cwd=self.path, **how)
        if result.returncode == 0:
            (self.path / f"pg_wal/archive_status/{name}.ready").unlink(missing_ok=True)
        return result

    def drain(self, place: object, *options: object, **how: Any) -> list[str]:
        names = self.names
        for name in names:
            result = self.push(place, name, *options, **how)
            assert (result.returncode, "warning" in result.stderr) == (0, False), result.stderr
        return names

    def hold_back(self) -> list[str]:
        """Leaves a push nothing to work ahead on."""
        names = self.names
        for name in names:
            (self.path / f"pg_wal/archive_status/{name}.ready").unlink()
        return names


def make_twins(postgres: Postgres, home: Path) -> tuple[Backlog, Backlog]:
    """Two backlogs that begin alike. The second is of a copy that went its own way, and further."""
    with Cluster.create(postgres, home / "first", BACKLOG, SMALL_SEGMENTS) as first:
        first.sql("CREATE TABLE t (id int, filler text)")
        first.sql(WORK.format(12_000, "x"))
        first.stop()
        snapshot(first, home / "second")
        first.start()
        first.sql(WORK.format(30_000, "x"))
        first.sql("SELECT pg_logical_emit_message(true, 'long', repeat('z', 2500000))")
        first.sql("SELECT pg_create_restore_point('point')")
        for ending in ("COMMIT", "ROLLBACK"):
            first.sql("BEGIN; SAVEPOINT s; CREATE TABLE p (); DROP TABLE p; PREPARE TRANSACTION 'p'")
            first.sql(f"{ending} PREPARED 'p'")
        switch_wal(first)
    with Cluster.adopt(postgres, home / "second") as second:
        second.sql(WORK.format(80_000, "y"))
        switch_wal(second)
    return Backlog(home / "first"), Backlog(home / "second")
