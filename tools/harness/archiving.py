"""Servers that archive their WAL with bbpipe, and what they then recover to."""

import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psycopg

from harness.cluster import Cluster
from harness.command import Result, Running, bbpipe, program_path
from harness.postgres import Postgres
from harness.waiting import wait_until

WAL_PROGRAM = "bbpipe-wal"
STOP_RECOVERY = 200


def pushing_to(place: object, *options: str, mode: str = "on", program: str | Path = WAL_PROGRAM) -> dict[str, str]:
    """The settings of a server whose archive_command is bbpipe's."""
    command = shlex.join([str(program_path(program)), "push", str(place), *options]).replace("%", "%%")
    return {"archive_mode": mode, "archive_command": f"{command} %p", "autovacuum": "off"}


def bbpipe_wal(*args: object, **options: Any) -> Result:
    return bbpipe(*args, program=WAL_PROGRAM, check=False, **options)


def workers_in(folder: Path) -> list[int]:
    """The process ids of the workers whose last call came from that folder, or from one below it."""
    pids = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            title = path.read_text(errors="replace").rstrip("\0 ")
            if f"{title}/".startswith(f"{WAL_PROGRAM}: worker for {folder}/"):
                pids.append(int(path.parent.name))
    return pids


def switch_wal(cluster: Cluster) -> str:
    """Finishes a segment, and gives its name."""
    cluster.sql("SELECT txid_current()")
    lsn = int(cluster.value("SELECT pg_switch_wal() - '0/0'")) - 1
    return str(cluster.value(f"SELECT pg_walfile_name('{lsn >> 32:X}/{lsn % (1 << 32):X}')"))


def archive_now(cluster: Cluster) -> str:
    """Finishes a segment, and waits until archive_command has taken it and all before it."""
    name, statuses = switch_wal(cluster), cluster.datadir / "pg_wal/archive_status"

    def is_archived() -> bool:
        return (
            not any(each.name[:24] <= name for each in statuses.glob("*.ready"))
            and (statuses / f"{name}.done").exists()
        )

    try:
        wait_until(is_archived, f"{name} to be archived", 30)
    except TimeoutError as error:
        error.add_note(cluster.log()[-3000:])
        raise
    return name


@contextmanager
def service(dsn: str, place: object, *options: str, **how: Any) -> Iterator[Running]:
    """`bbpipe archive`, once it streams. It is killed at the end of the block."""
    with Running(
        "archive", dsn, place, "--slot=archive", "--set=archive.partial_seconds=0.1", *options, **how
    ) as running:
        wait_until(lambda: "streaming into" in running.stderr or running.process.poll() is not None, "the service")
        yield running


def await_flush(cluster: Cluster) -> None:
    """Waits until the service has reported all that is committed as flushed."""
    cluster.sql("SELECT pg_logical_emit_message(true, 'flush', '')")
    lsn = cluster.value("SELECT pg_current_wal_flush_lsn()")
    query = "SELECT FROM pg_stat_replication WHERE application_name = 'bbpipe' AND flush_lsn >= %s::pg_lsn"
    wait_until(lambda: cluster.sql(query, [lsn]), f"the service to flush {lsn}", 120)


def stored_path(place: Path, name: str) -> Path:
    """Where a folder with one cluster's archive has, or would have, that object."""
    [archive] = (place / "bbpipe-wal").iterdir()
    return archive / name[:16] / name


def stored_names(place: Path) -> list[str]:
    return sorted(path.name for path in place.glob("bbpipe-wal/*/0*/*"))


def now(cluster: Cluster) -> str:
    return str(cluster.value("SELECT clock_timestamp()::text"))


@contextmanager
def recovered(
    postgres: Postgres, datadir: Path, env: Mapping[str, str] | None = None, settings: Mapping[str, str] | None = None
) -> Iterator[Cluster]:
    """A server on a restored directory, once it has opened for writing. By default it archives nothing."""
    with Cluster.adopt(postgres, datadir, settings or {"archive_mode": "off"}, start=False) as cluster:
        cluster.start(environment=env)

        def is_open() -> bool:
            assert cluster.is_alive, cluster.log()
            with suppress(psycopg.OperationalError):
                return not cluster.value("SELECT pg_is_in_recovery()")
            return False

        wait_until(is_open, "recovery to end")
        yield cluster


def failed_recovery(postgres: Postgres, datadir: Path, env: Mapping[str, str] | None = None) -> str:
    """Starts a server that must stop by itself without being promoted, and gives its log."""
    with Cluster.adopt(postgres, datadir, {"archive_mode": "off"}, start=False) as cluster:
        with suppress(RuntimeError):
            cluster.start(environment=env)
        wait_until(lambda: not cluster.is_alive or "selected new timeline" in cluster.log(), "recovery to fail")
        assert "selected new timeline" not in cluster.log(), cluster.log()
        return cluster.log()
