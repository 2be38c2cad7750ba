"""A table of numbered marks, by which a test sees where a recovery has stopped."""

import shutil
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from harness.archiving import now, pushing_to, recovered
from harness.cluster import SMALL_SEGMENTS, Cluster
from harness.command import Result, bbpipe
from harness.postgres import Postgres


def marking_server(new_cluster: Any, place: Path, **settings: object) -> Cluster:
    cluster: Cluster = new_cluster(settings={**pushing_to(place), **settings}, initdb_args=SMALL_SEGMENTS)
    cluster.sql("CREATE TABLE marks (number int)")
    return cluster


def mark(cluster: Cluster, number: int) -> SimpleNamespace:
    """Commits a row, and notes each way to name the moment just after."""
    xid = cluster.value(f"INSERT INTO marks VALUES ({number}) RETURNING txid_current()")
    time.sleep(0.002)
    moment = now(cluster)
    lsn = cluster.value("SELECT pg_create_restore_point(%s)::text", [f"after {number}"])
    return SimpleNamespace(xid=xid, time=moment, lsn=lsn, name=f"after {number}")


def marks_in(cluster: Cluster) -> list[int]:
    return [number for (number,) in cluster.sql("SELECT number FROM marks ORDER BY 1")]


def restore(location: object, workdir: Path, *options: str, **how: Any) -> Result:
    """Into a new `copy` in `workdir`."""
    shutil.rmtree(workdir / "copy", ignore_errors=True)
    return bbpipe("restore", location, workdir / "copy", "--no-archive", "--json", *options, **how)


def recover(postgres: Postgres, location: object, workdir: Path, *options: str) -> tuple[str, list[int]]:
    """The name of the backup that was taken, and the marks that a server then has."""
    report = restore(location, workdir, *options).report
    with recovered(postgres, workdir / "copy") as server:
        return report["recovery"]["backup"].rpartition("/")[2], marks_in(server)


def refusal(location: object, workdir: Path, *options: str, code: int = 1) -> str:
    result = restore(location, workdir, *options, check=False)
    assert (result.returncode, (workdir / "copy").exists()) == (code, False), result.stderr
    return result.stderr
