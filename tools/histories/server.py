"""A real server, together with a model of its rows and of its past.

The rows are modelled in Python because reading them would change the server: with page checksums, a read puts
hint bits in the WAL. That makes the server send pages that it would have left out, and hides faults.
"""

import os
import shutil
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psycopg

from harness.account import give_to_server
from harness.cluster import TEST_SETTINGS, Cluster
from harness.command import process_tree
from harness.postgres import Postgres
from harness.waiting import wait_until
from histories.clock import clock_environment

Table = Mapping[int, int]
"""For each row's id, its mark: a number that tells which write made the row."""
Rows = Mapping[str, Table]
"""Every table, by name. It is never changed in place."""
PREPARED = "prepared"
"""In `Rows` while transactions are prepared. For the number of each, it has how many rows its table will have."""
MOST_PREPARED = 2

SEGMENT_BYTES, SEGMENT_HEADER_BYTES = 1 << 20, 40
SEGMENT_NAME_LENGTH = 24
DATA, TABLESPACE = "data", "tablespace"
"""The two directories in the folder of a server or a copy."""


@dataclass(frozen=True, eq=False)
class Moment:
    """A point in a server's WAL. Moments are equal only to themselves, so unlike LSNs they never repeat."""

    rows: Rows
    lsn: int = 0
    """The rows were committed by then."""
    time: str = ""
    """By the server's clock."""


class Server:
    """Its `past` lists the moments that it has been through. A *position* is a length that this list once had."""

    def __init__(
        self, postgres: Postgres, folder: Path, past: Sequence[Moment], *, has_checksums: bool, copied_at: int
    ) -> None:
        self.folder = folder
        self.name = folder.name
        self.cluster = Cluster(postgres, folder / DATA)
        self.past = list(past)
        self.has_checksums = has_checksums
        self.summaries_from = copied_at
        """The position from which it has WAL summaries. A base backup brings none along."""
        self.wal_from = copied_at
        """The position from which it surely has its WAL."""
        self.checkpoint_at = copied_at
        """Its last checkpoint or restartpoint is at this position, or a later one."""
        self.days_ahead = self.days_passed = 0
        """How wrong its clock will be from the next start on."""
        self.environment: Mapping[str, str] = {}
        self.is_running = False
        self.has_been_primary = False
        self._connection: psycopg.Connection[tuple[Any, ...]] | None = None

    @property
    def rows(self) -> Rows:
        return self.past[-1].rows

    @property
    def tables(self) -> list[str]:
        return sorted(committed(self.rows))

    @property
    def is_standby(self) -> bool:
        return (self.cluster.datadir / "standby.signal").exists()

    @property
    def has_backlog(self) -> bool:
        """Whether a file waits for archive_command."""
        return any((self.cluster.datadir / "pg_wal/archive_status").glob("*.ready"))

    @property
    def position(self) -> int:
        return len(self.past)

    def descends_from(self, moment: Moment) -> bool:
        return moment in self.past

    @property
    def connection(self) -> psycopg.Connection[tuple[Any, ...]]:
        if self._connection is None:
            self._connection = self.cluster.connect()
        return self._connection

    def execute(self, statement: str) -> None:
        self.connection.execute(statement, prepare=False)

    def value(self, query: str) -> Any:
        [[value]] = self.connection.execute(query, prepare=False).fetchall()
        return value

    def lsn(self) -> int:
        return int(self.value("SELECT pg_current_wal_insert_lsn() - '0/0'"))

    def system_id(self) -> int:
        return int(self.value("SELECT system_identifier FROM pg_control_system()"))

    def advance(self, rows: Rows | None = None) -> None:
        """Notes that this primary has written WAL, and what its rows now are if they have changed."""
        self.past.append(Moment(self.rows if rows is None else rows, self.lsn(), self.value("SELECT now()::text")))

    def checkpoint(self) -> None:
        self.execute("CHECKPOINT")
        self.advance()
        self.checkpoint_at = self.position

    def flush(self) -> None:
        """A commit that has written WAL flushes all before it."""
        self.execute("SELECT pg_logical_emit_message(true, 'flush', '')")
        self.advance()

    def switch_wal(self) -> None:
        self.execute("SELECT pg_logical_emit_message(true, 'switch', '')")
        self.execute("SELECT pg_switch_wal()")
        self.advance()

    def start(self) -> None:
        """As a standby if the directory says so, and otherwise as a primary."""
        self.cluster.start(environment={**self.environment, **clock_environment(self.days_passed + self.days_ahead)})
        self.is_running = True
        if not self.is_standby:
            self._await_end_of_recovery()

    def _await_end_of_recovery(self) -> None:
        wait_until(lambda: not self.value("SELECT pg_is_in_recovery()"), f"the recovery of {self.name} to end")
        self.has_been_primary = True
        self.advance()

    def follow(self, primary: "Server | None") -> None:
        """Makes it a standby from its next start. With no primary, it replays the WAL that it has and then waits."""
        signal_file = self.cluster.datadir / "standby.signal"
        signal_file.touch()
        give_to_server(signal_file)
        with (self.cluster.datadir / "postgresql.auto.conf").open("a") as settings:
            settings.write(f"primary_conninfo = '{primary.cluster.dsn if primary else ''}'\n")

    def start_as_standby(self, primary: "Server | None") -> None:
        self.follow(primary)
        self.start()

    def promote(self) -> None:
        # A call that waited would hold a snapshot, and that holds up the replay which comes first.
        self.execute("SELECT pg_promote(wait => false)")
        self._await_end_of_recovery()
        # Where a timeline begins with a segment, its first summary begins after the page header. PostgreSQL
        # takes that for a gap, and refuses every incremental backup across it.
        history = max((self.cluster.datadir / "pg_wal").glob("*.history")).read_text()
        fork_lsn = history.splitlines()[-1].split()[1]
        if parse_lsn(fork_lsn) % SEGMENT_BYTES == 0:
            self.summaries_from = self.position

    def catch_up(self, primary: "Server") -> None:
        # A commit that has written WAL flushes all before it, which is then sent at once.
        lsn = primary.value("SELECT pg_logical_emit_message(true, 'catch up', '')::text")
        primary.advance()
        replayed = f"SELECT pg_last_wal_replay_lsn() > '{lsn}'"
        wait_until(lambda: self.value(replayed), f"{self.name} to replay up to {lsn}", 30)
        self.past = list(primary.past)

    def restartpoint(self, primary: "Server") -> None:
        primary.checkpoint()
        self.catch_up(primary)
        self.execute("CHECKPOINT")
        self.checkpoint_at = self.position

    def stop(self, mode: str = "fast") -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None
        self.cluster.stop(mode)
        self.is_running = False

    def close(self) -> None:
        self.stop("immediate")
        self.cluster.close()

    def remove(self) -> None:
        """Its port stays reserved, since a standby may still try to reach it."""
        self.stop("immediate")
        shutil.rmtree(self.folder)

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """No process of the server runs during the block, so its files are as a disk snapshot would find them."""
        # A worker's parent may end meanwhile, and so take it out of the tree.
        pids = [self.cluster.pid]
        try:
            # The postmaster goes first, so that it starts no process that would be missed.
            _freeze(pids[0])
            pids = process_tree(pids[0])
            for pid in pids[1:]:
                _freeze(pid)
            yield
        finally:
            for pid in reversed(pids):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGCONT)


def committed(rows: Rows) -> Rows:
    return {name: table for name, table in rows.items() if name != PREPARED}


def table_prepared_by(number: int, count: int) -> Rows:
    return {f"t{number}": dict.fromkeys(range(1, count + 1), number)}


def format_lsn(lsn: int) -> str:
    return f"{lsn >> 32:X}/{lsn % (1 << 32):X}"


def segment_name(timeline: int, lsn: int) -> str:
    return f"{timeline:08X}{lsn >> 32:08X}{lsn % (1 << 32) // SEGMENT_BYTES:08X}"


def parse_lsn(text: str) -> int:
    high, low = text.split("/")
    return (int(high, 16) << 32) + int(low, 16)


def _freeze(pid: int) -> None:
    def is_still() -> bool:
        state = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
        return state in "TZ"

    with suppress(ProcessLookupError, FileNotFoundError):
        os.kill(pid, signal.SIGSTOP)
        wait_until(is_still, f"process {pid} to stop")


def copy_folder(source: Path, target: Path) -> None:
    """Copies the files of a server, and gives the copy its own tablespace."""
    subprocess.run(["cp", "-aT", source, target], check=True)
    (target / DATA / "postmaster.pid").unlink(missing_ok=True)
    for link in (target / DATA / "pg_tblspc").iterdir():
        link.unlink()
        link.symlink_to(target / TABLESPACE)
    tablespace_map = target / DATA / "tablespace_map"
    if tablespace_map.exists():
        tablespace_map.write_text(tablespace_map.read_text().replace(str(source), str(target)))


def make_template(postgres: Postgres, folder: Path) -> None:
    """The cluster that every history starts from. It is as small as can be, since it is copied all the time."""
    with create_cluster(postgres, folder, checksums=False) as cluster:
        drop_templates(cluster.start())
        cluster.stop()


def drop_templates(cluster: Cluster) -> None:
    for database in ("template0", "template1"):
        cluster.sql(f"ALTER DATABASE {database} IS_TEMPLATE false")
        cluster.sql(f"DROP DATABASE {database}")


def create_cluster(postgres: Postgres, folder: Path, *, checksums: bool) -> Cluster:
    """It has a system identifier of its own, and is not started."""
    settings: dict[str, object] = {
        **TEST_SETTINGS,
        "shared_buffers": "2MB",
        "max_connections": 15,
        "max_prepared_transactions": MOST_PREPARED,
        "autovacuum": "off",
        "jit": "off",
        "wal_keep_size": "1GB",
        "min_wal_size": "2MB",
        "max_wal_size": "1GB",
    }
    if postgres.major >= 17:
        # A clock that is a year ahead would otherwise expire every summary.
        settings["wal_summary_keep_time"] = 0
    if postgres.major >= 18:
        settings["io_method"] = "sync"
    small_segments = [f"--wal-segsize={SEGMENT_BYTES >> 20}"]
    return Cluster.create(
        postgres, folder / DATA, settings, small_segments, fresh=True, checksums=checksums, start=False
    )
