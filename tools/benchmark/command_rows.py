"""The row that times every command, through the command line and through the Python API."""

import shutil
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmark import datasets
from benchmark.bench import Bench, bbpipe
from benchmark.clone_rows import plain_dsn
from benchmark.finding import Finding
from benchmark.timing import Run, Series, timed
from harness.account import make_server_dir
from harness.cluster import Cluster
from harness.command import bbpipe as run_command
from harness.images import tmpfs
from harness.relay import Relay

MANY_FILES = 40_000


def commands(bench: Bench) -> Iterator[Finding]:
    """The empty cluster shows what a command costs in any case, and the other what each file adds to that."""
    empty, many = _series(bench, 0), _series(bench, MANY_FILES)
    for name, small in empty.items():
        added_microseconds = 1e6 * (many[name].cpu_seconds - small.cpu_seconds) / MANY_FILES
        yield Finding(
            f"{name}: an empty cluster",
            f"{small}; CPU {small.cpu_seconds:.2f} s",
            f"with {MANY_FILES:,} more files {many[name]}",
            f"{added_microseconds:.0f} µs of CPU for each file",
        )


def _series(bench: Bench, files: int) -> dict[str, Series]:
    """All is on tmpfs, so that the times are bbpipe's, and not the disk's."""
    series = defaultdict[str, Series](Series)
    with tmpfs(4 << 30) as home, replace(bench, cache=home).server(datasets.loose_files(files)) as source:
        for _ in range(bench.rounds):
            for way, steps in (("command", _by_command), ("API", _by_api)):
                scratch = make_server_dir(home / "scratch")
                for name, step in steps(source, scratch):
                    series[f"{name} ({way})"].runs.append(run := step())
                    print(f"  {name} ({way}): {run.seconds:.2f} s, CPU {run.cpu_seconds:.2f} s", file=sys.stderr)
                shutil.rmtree(scratch)
    return series


def _by_command(source: Cluster, home: Path) -> Iterator[tuple[str, Callable[[], Run]]]:
    """Each step must have run before the next is asked for, since it works on what earlier ones have written."""
    dsn, place, out = plain_dsn(source), home / "place", home / "out"
    series, lz4 = place / "{time}", "--compress=lz4"

    yield "clone", partial(bbpipe, "clone", dsn, out)
    yield "refresh", partial(bbpipe, "refresh", dsn, out)
    shutil.rmtree(out)
    yield "backup", partial(bbpipe, "backup", dsn, series, lz4)
    yield "local backup", partial(bbpipe, "backup", dsn, series, lz4, "--local")
    yield "restore", partial(bbpipe, "restore", place, out, "--no-archive")
    shutil.rmtree(out)
    yield "verify", partial(bbpipe, "verify", place)
    yield "copy", partial(bbpipe, "copy", place, home / "second")
    yield "drill", partial(bbpipe, "drill", place, home / "drill", f"--bindir={source.postgres.bindir}")
    yield "list", partial(bbpipe, "list", place)
    yield "status", partial(bbpipe, "status", place)
    yield "expire", partial(bbpipe, "expire", place, "--keep=1")
    yield "doctor", partial(bbpipe, "doctor", f"--dsn={dsn}", f"--path={out}")
    with Relay(source.port, only="BASE_BACKUP", cut_after_bytes=_cut_bytes(source)) as relay:
        run_command("clone", relay.dsn, out, "--set=source.retries=0", check=False)
    yield "discard", partial(bbpipe, "discard", out)


def _by_api(source: Cluster, home: Path) -> Iterator[tuple[str, Callable[[], Run]]]:
    """As `_by_command`. The API has no `doctor` and no `discard`."""
    dsn, place, out = plain_dsn(source), str(home / "place"), str(home / "out")
    server, stored = {"type": "replication", "dsn": dsn}, {"type": "backup", "path": [place]}
    directory = {"type": "directory", "path": out}
    series = {"type": "tar", "path": f"{place}/{{time}}", "compression": "lz4"}

    yield "clone", _job(server, directory)
    yield "refresh", _job(server, {**directory, "refresh": True})
    shutil.rmtree(out)
    yield "backup", _job(server, series)
    yield "local backup", _job({**server, "type": "local"}, series)
    yield "restore", _job(stored, {**directory, "no_archive": True})
    shutil.rmtree(out)
    yield "verify", _program(f"assert verify({place!r}).ok")
    yield "copy", _job(stored, {"type": "tar", "path": str(home / "second")})
    yield "drill", _program(f"assert drill({place!r}, '{home}/drill', bindir='{source.postgres.bindir}').ok")
    yield "list", _program(f"assert bbpipe.list({place!r})")
    yield "status", _program(f"assert status({place!r}).ok")
    yield "expire", _program(f"expire({place!r}, keep=1)")


def _job(source: Mapping[str, object], target: Mapping[str, object]) -> Callable[[], Run]:
    return _program(f"assert run(Job(Source(**{source}), Target(**{target}))).ok")


def _program(statement: str) -> Callable[[], Run]:
    """Its time includes starting Python and importing bbpipe, as a command's does."""
    return partial(timed, [sys.executable, "-c", f"import bbpipe; from bbpipe import *; {statement}"])


def _cut_bytes(source: Cluster) -> int:
    """Where to break a clone off, so that it leaves about half of the files."""
    return sum(path.stat().st_size for path in source.datadir.glob("base/*/*")) // 2
