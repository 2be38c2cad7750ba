"""Programs that archive a backlog of WAL and fetch it again, called for each segment as a server calls them."""

import filecmp
import os
import shutil
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from benchmark.bench import Bench
from benchmark.datasets import Dataset, data_directory
from benchmark.pgbackrest import PROGRAM, STANZA
from benchmark.timing import Run, Series
from harness.account import as_server_account, make_server_dir
from harness.archiving import WAL_PROGRAM, switch_wal
from harness.cluster import Cluster
from harness.command import program_path

SEGMENTS = 200
COMPRESSION, LEVEL = "zstd", 1
BULK_LOAD = "INSERT INTO loaded SELECT id, md5(id::text), now(), repeat('x', 60) FROM generate_series(1, 500000) id"
LOADED_TABLE = "CREATE TABLE loaded (id int, hash text, at timestamptz, filler text)"


def _fill_backlog(cluster: Cluster) -> None:
    cluster.configure({"archive_mode": "on", "archive_command": "", "max_wal_size": "1GB"})
    cluster.start()
    cluster.pgbench_init(20)
    cluster.run("pgbench", "-n", "-c2", "-t20000")
    cluster.sql(LOADED_TABLE)
    while len(list(cluster.datadir.glob("pg_wal/archive_status/*.ready"))) <= SEGMENTS:
        cluster.sql(f"TRUNCATE loaded; {BULK_LOAD}")
    switch_wal(cluster)


@dataclass(frozen=True)
class Backlog:
    """A stopped server's pg_control, and a pg_wal with full segments."""

    original: Path
    path: Path
    names: Sequence[str]

    @classmethod
    def of(cls, bench: Bench) -> "Backlog":
        original = data_directory(bench.postgres, Dataset("wal-backlog", _fill_backlog), bench.cache)
        names = sorted(each.stem for each in original.glob("pg_wal/archive_status/*.ready"))
        return cls(original, bench.cache / "wal-data", names[:SEGMENTS])

    @contextmanager
    def directory(self, *, is_full: bool) -> Iterator[None]:
        """A new data directory, with the backlog or with an empty pg_wal."""
        shutil.rmtree(self.path, ignore_errors=True)
        statuses = make_server_dir(self.path / "pg_wal/archive_status")
        os.link(self.original / "global/pg_control", make_server_dir(self.path / "global") / "pg_control")
        for name in self.names if is_full else ():
            os.link(self.original / "pg_wal" / name, self.path / "pg_wal" / name)
            (statuses / f"{name}.ready").touch()
        yield
        shutil.rmtree(self.path)
        # What the program has left running ends now, and takes no time from the next.
        time.sleep(0.5)


@dataclass
class Archiver(ABC):
    backlog: Backlog
    env: Mapping[str, str] = field(default_factory=dict)

    @abstractmethod
    def new_place(self) -> None:
        """Make an empty place for the next push, which the fetches after it read."""

    @abstractmethod
    def push_command(self, path: str) -> list[str]: ...

    @abstractmethod
    def fetch_command(self, name: str, path: str) -> list[str]: ...

    def push_all(self) -> Run:
        self.new_place()
        statuses = self.backlog.path / "pg_wal/archive_status"
        with self.backlog.directory(is_full=True):
            since = time.monotonic()
            for name in self.backlog.names:
                self._call(self.push_command(f"pg_wal/{name}"))
                (statuses / f"{name}.ready").rename(statuses / f"{name}.done")
            return Run(time.monotonic() - since, 0)

    def fetch_all(self) -> Run:
        """Each file is removed at once, as a server that replays it soon does. The last is compared."""
        backlog, target = self.backlog, self.backlog.path / "pg_wal/RECOVERYXLOG"
        with backlog.directory(is_full=False):
            since = time.monotonic()
            for name in backlog.names:
                target.unlink(missing_ok=True)
                self._call(self.fetch_command(name, "pg_wal/RECOVERYXLOG"))
            seconds = time.monotonic() - since
            assert filecmp.cmp(target, backlog.original / "pg_wal" / backlog.names[-1], shallow=False)
        return Run(seconds, 0)

    def calls_with_their_work_done(self) -> list[Series]:
        """The times of pushes, and of fetches, that each come after a pause."""
        self.new_place()
        names, runs = self.backlog.names[:30], []
        for is_push in (True, False):
            with self.backlog.directory(is_full=is_push):
                seconds = []
                for number, name in enumerate(names):
                    time.sleep(12 if is_push and number == 1 else 0.1)
                    path = f"pg_wal/{name}" if is_push else "pg_wal/RECOVERYXLOG"
                    seconds.append(self._call(self.push_command(path) if is_push else self.fetch_command(name, path)))
                runs.append(Series([Run(each, 0) for each in seconds[1:]]))
        return runs

    def _call(self, command: list[str]) -> float:
        since = time.monotonic()
        arguments = [*as_server_account(), *command]
        subprocess.run(arguments, cwd=self.backlog.path, env={**os.environ, **self.env}, check=True)
        return time.monotonic() - since


@dataclass(kw_only=True)
class Bbpipe(Archiver):
    places: Iterator[str]
    place: str = ""

    def new_place(self) -> None:
        self.place = next(self.places)

    def push_command(self, path: str) -> list[str]:
        compression = f"--set=archive.compression={COMPRESSION}:{LEVEL}"
        return [str(program_path(WAL_PROGRAM)), "push", self.place, path, compression]

    def fetch_command(self, name: str, path: str) -> list[str]:
        return [str(program_path(WAL_PROGRAM)), "fetch", self.place, name, path]


@dataclass(kw_only=True)
class BackrestArchiver(Archiver):
    paths: Iterator[str]
    processes: int | None
    """None for its default mode, which is not asynchronous."""
    spool: Path
    path: str = ""

    def new_place(self) -> None:
        self.path = next(self.paths)
        command = [*self._common(), f"--pg1-path={self.backlog.original}", "--no-online", "stanza-create"]
        subprocess.run([*as_server_account(), *command], env={**os.environ, **self.env}, check=True)

    def push_all(self) -> Run:
        shutil.rmtree(self.spool, ignore_errors=True)
        make_server_dir(self.spool)
        return super().push_all()

    def fetch_all(self) -> Run:
        shutil.rmtree(self.spool, ignore_errors=True)
        make_server_dir(self.spool)
        return super().fetch_all()

    def push_command(self, path: str) -> list[str]:
        return [*self._archiving(), "--compress-type=zst", f"--compress-level={LEVEL}", "archive-push", path]

    def fetch_command(self, name: str, path: str) -> list[str]:
        queue = ["--archive-get-queue-max=256MiB"] if self.processes else []
        return [*self._archiving(), *queue, "archive-get", name, path]

    def _common(self) -> list[str]:
        return [*PROGRAM, f"--stanza={STANZA}", f"--repo1-path={self.path}", f"--lock-path={self.spool}/locks"]

    def _archiving(self) -> list[str]:
        mode = ["--archive-async", f"--process-max={self.processes}", f"--spool-path={self.spool}"]
        return [*self._common(), f"--pg1-path={self.backlog.path}", *(mode if self.processes else [])]
