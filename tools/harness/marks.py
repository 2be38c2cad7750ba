"""A table of numbered marks, by which a test sees where a recovery has stopped."""

import shlex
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


def ways_on(location: object, workdir: Path, code: str, *options: str, **how: Any) -> list[list[str]]:
    """Sees that a restore is refused for just that finding, and gives the arguments of each command that it offers."""
    result = restore(location, workdir, *options, check=False, **how)
    assert (result.returncode in (1, 3), (workdir / "copy").exists()) == (True, False), result.stderr
    [error] = result.report["errors"]
    assert error["code"] == code, result.stderr
    return [shlex.split(choice["command"])[1:] for choice in error["choices"]]


def marks_after(postgres: Postgres, workdir: Path, arguments: list[str]) -> list[int]:
    """Runs one of `ways_on`, and gives the marks that a server then has."""
    shutil.rmtree(workdir / "copy", ignore_errors=True)
    bbpipe(*arguments)
    with recovered(postgres, workdir / "copy") as server:
        return marks_in(server)


def status_findings(place: object, *options: str, **how: Any) -> list[str]:
    """The codes for which `bbpipe status` fails."""
    result = bbpipe("status", place, "--json", *options, check=False, **how)
    problems = [each for part in (result.report, *result.report["clusters"]) for each in part["problems"]]
    assert bool(result.returncode) == bool(problems)
    return [each["code"] or each["message"] for each in problems]
