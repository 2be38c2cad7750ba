"""The row for the memory that each file of a cluster costs, in every kind of job."""

import os
import re
import shutil
import signal
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from benchmark import datasets
from benchmark.bench import Bench, bbpipe
from benchmark.clone_rows import plain_dsn
from benchmark.finding import Finding
from benchmark.timing import timed
from benchmark.watch import while_alive
from harness.command import Running, process_tree
from harness.images import tmpfs
from harness.waiting import wait_until

GOAL_BYTES = 200
FEW_FILES, MANY_FILES = 40_000, 160_000
"""They are a power of two apart, so that a table which doubles as it grows is equally full at both."""
BREAK_SHARE = 0.75
SAMPLE_SECONDS = 0.1

_PSS = re.compile(r"^Pss_(?:Anon|Shmem): +(\d+)", re.MULTILINE)


@dataclass(frozen=True)
class _Job:
    name: str
    arguments: list[object]
    leaves: Path | None = None
    """What the job has written that no later one needs."""


@dataclass(frozen=True)
class _Usage:
    peak_bytes: int
    cpu_seconds: float


def file_memory(bench: Bench) -> Iterator[Finding]:
    """Each job runs on two clusters. The slope between them leaves out what does not depend on the number of files.

    With four readers, the smaller cluster does not fill the bounded buffers, so filling them counts as growth.
    """
    few, many = _usages(bench, FEW_FILES), _usages(bench, MANY_FILES)
    added_files = MANY_FILES - FEW_FILES
    for name, small in few.items():
        large = many[name]
        slope_bytes = (large.peak_bytes - small.peak_bytes) / added_files
        cpu_microseconds = 1e6 * (large.cpu_seconds - small.cpu_seconds) / added_files
        yield Finding(
            f"memory for each file: {name}",
            f"{large.peak_bytes >> 20} MiB at {MANY_FILES:,} files",
            f"{small.peak_bytes >> 20} MiB at {FEW_FILES:,}",
            f"{slope_bytes:.0f} bytes, and {cpu_microseconds:.0f} µs of CPU",
            f"{GOAL_BYTES} bytes",
            slope_bytes <= GOAL_BYTES,
        )


def _usages(bench: Bench, files: int) -> dict[str, _Usage]:
    """All is on tmpfs, where so many files are made and removed in the least time."""
    usages = {}
    with tmpfs(8 << 30) as home, replace(bench, cache=home).server(datasets.loose_files(files)) as source:
        for job in _jobs(plain_dsn(source), home, files):
            peak = Peak()
            run = bbpipe(*job.arguments, watch=peak.watch)
            usages[job.name] = _Usage(peak.size_bytes, run.cpu_seconds)
            print(f"  {job.name}, {files:,} files: {peak.size_bytes >> 20} MiB, {run.seconds:.1f} s", file=sys.stderr)
            if job.leaves:
                shutil.rmtree(job.leaves)
    return usages


def _jobs(dsn: str, home: Path, files: int) -> Iterator[_Job]:
    """Each job must have run before the next is asked for, since later ones read what earlier ones have written."""
    out, plain, tar, lz4, first, second = (home / name for name in ("out", "plain", "tar", "lz4", "first", "second"))
    one, four = "--set=io.readers=1", "--set=io.readers=4"

    yield _Job("clone", ["clone", dsn, plain])
    yield _Job("clone, 4 connections", ["clone", dsn, out, "--connections=4"], out)
    _break_off(["clone", dsn, out], home, files)
    yield _Job("resumed clone", ["clone", dsn, out])
    yield _Job("refresh", ["refresh", dsn, out])
    yield _Job("delta from a server, 4 connections", ["refresh", dsn, out, "--delta", "--connections=4"], out)

    yield _Job("backup", ["backup", dsn, tar])
    yield _Job("incremental backup", ["backup", dsn, first, f"--incremental-from={tar}"])
    yield _Job("second incremental backup", ["backup", dsn, second, f"--incremental-from={first}"])
    yield _Job("local backup, lz4", ["backup", "--local", dsn, lz4, "--compress=lz4"])
    yield _Job("local incremental backup", ["backup", "--local", dsn, out, f"--incremental-from={lz4}"], out)

    yield _Job("restore of a plain backup, 4 readers", ["restore", plain, out, four], out)
    yield _Job("restore of a tar backup, 1 reader", ["restore", tar, out, one])
    yield _Job("delta from a tar backup, 1 reader", ["restore", tar, out, one, "--delta"], out)
    yield _Job("restore of an lz4 backup, 4 readers", ["restore", lz4, out, four], out)
    yield _Job("restore of a chain of three, 4 readers", ["restore", tar, first, second, out, four], out)
    yield _Job("restore of a single tar", ["restore", _single_tar(plain), out, "--set=wal.verify=false"], out)
    _break_off(["restore", lz4, out, four], home, files)
    yield _Job("resumed restore, 4 readers", ["restore", lz4, out, four], out)

    yield _Job("verify of a plain backup, 1 reader", ["verify", plain, one])
    yield _Job("verify of a tar backup, 4 readers", ["verify", tar, four])
    yield _Job("verify of a chain of three, 1 reader", ["verify", tar, first, second, one])


def _single_tar(plain: Path) -> Path:
    archive = plain.with_name("single.tar")
    timed(["tar", "--format=ustar", "-cf", archive, "-C", plain, *os.listdir(plain)])
    return archive


def _break_off(arguments: list[object], home: Path, files: int) -> None:
    """Interrupt the job once it has made most of its files. `home` is a filesystem that nothing else writes to."""
    enough_free = os.statvfs(home).f_ffree - BREAK_SHARE * files
    with Running(*arguments) as running:
        wait_until(lambda: os.statvfs(home).f_ffree < enough_free, "most of the files", 120)
        running.send_signal(signal.SIGTERM)
        result = running.wait()
    assert result.returncode == 128 + signal.SIGTERM, result.stderr


class Peak:
    """The most memory that a command's processes have held together: their PSS, and their memory files.

    The pages of programs and libraries are left out, since their share depends on what else runs on the host.
    """

    size_bytes = 0

    def watch(self, pid: int) -> None:
        for _ in while_alive(pid, SAMPLE_SECONDS):
            members = _living(pid)
            with suppress(OSError):
                size_bytes = sum(map(_pss_bytes, members)) + _memory_file_bytes(members)
                # A fork or an exit shifts the shares of the others, so a sum across one would count pages twice.
                if _living(pid) == members:
                    self.size_bytes = max(self.size_bytes, size_bytes)


def _living(root: int) -> list[int]:
    """The processes of the tree that still have their memory."""
    members = []
    for pid in process_tree(root):
        with suppress(OSError):
            if not Path(f"/proc/{pid}/statm").read_text().startswith("0 "):
                members.append(pid)
    return members


def _pss_bytes(pid: int) -> int:
    return 1024 * sum(map(int, _PSS.findall(Path(f"/proc/{pid}/smaps_rollup").read_text())))


def _memory_file_bytes(pids: list[int]) -> int:
    """What is written to a memory file is in no process's PSS. Pages of one that is also mapped count twice."""
    sizes = {}
    for pid in pids:
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                if os.readlink(descriptor).startswith("/memfd:"):
                    status = descriptor.stat()
                    sizes[status.st_ino] = 512 * status.st_blocks
    return sum(sizes.values())
