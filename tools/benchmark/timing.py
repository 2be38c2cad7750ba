"""Times commands, interleaved, and sums the runs up."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

FLUSH_TICKS_FIELD = 16


@dataclass(frozen=True)
class Run:
    seconds: float
    cpu_seconds: float
    """Of all its processes."""
    output: Any = None
    """The JSON that it printed, if any."""
    read_bytes: int = 0
    """From disk."""
    flush_seconds: float = 0
    """That the machine's disks spent emptying their own write caches."""


@dataclass
class Series:
    runs: list[Run] = field(default_factory=list)

    def median(self, figure: Callable[[Run], float]) -> float:
        return median(map(figure, self.runs))

    @property
    def seconds(self) -> float:
        return self.median(lambda run: run.seconds)

    @property
    def cpu_seconds(self) -> float:
        return self.median(lambda run: run.cpu_seconds)

    def spread(self, figure: Callable[[Run], float] = lambda run: run.seconds, unit: str = "s") -> str:
        values = [figure(run) for run in self.runs]
        if len(values) == 1:
            return f"{values[0]:.2f} {unit}"
        return f"{median(values):.2f} {unit} ({min(values):.2f}-{max(values):.2f})"

    @property
    def cpu_spread(self) -> str:
        return self.spread(lambda run: run.cpu_seconds)

    def cpu_beyond(self, other: "Series") -> "Series":
        """Its `seconds` are the difference in CPU time within each round."""
        pairs = zip(self.runs, other.runs, strict=True)
        return Series([Run(ours.cpu_seconds - theirs.cpu_seconds, 0) for ours, theirs in pairs])

    def __str__(self) -> str:
        return self.spread()


def _flush_seconds() -> float:
    return sum(int(path.read_text().split()[FLUSH_TICKS_FIELD]) for path in Path("/sys/block").glob("*/stat")) / 1000


def timed(command: Sequence[object], watch: Callable[[int], None] | None = None) -> Run:
    """`watch` gets the pid, and returns when the command has ended."""
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        flushed, since = _flush_seconds(), time.monotonic()
        process = subprocess.Popen(list(map(str, command)), stdout=stdout, stderr=stderr, cwd="/")
        if watch:
            watch(process.pid)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.monotonic() - since
        process.returncode = os.waitstatus_to_exitcode(status)
        stdout.seek(0)
        stderr.seek(0)
        if process.returncode:
            raise RuntimeError(f"{process.args!r} failed:\n{stderr.read().decode()}{stdout.read().decode()}")
        text = stdout.read()
        output = json.loads(text) if text.startswith(b"{") else None
        return Run(seconds, usage.ru_utime + usage.ru_stime, output, usage.ru_inblock * 512, _flush_seconds() - flushed)


def timed_call(work: Callable[[], object]) -> Run:
    since, cpu_since = time.monotonic(), time.process_time()
    work()
    return Run(time.monotonic() - since, time.process_time() - cpu_since)


def report(name: str, run: Run) -> None:
    parts = f"CPU {run.cpu_seconds:.2f} s, flushes {run.flush_seconds:.2f} s"
    print(f"  {name}: {run.seconds:.2f} s, {parts}", file=sys.stderr, flush=True)


def race(contenders: Mapping[str, Callable[[], Run]], rounds: int, before: Callable[[], None]) -> dict[str, Series]:
    """Run each once a round, in an order that rotates. `before` precedes every run, and is not timed."""
    results = {name: Series() for name in contenders}
    names = list(contenders)
    for number in range(rounds):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            before()
            results[name].runs.append(run := contenders[name]())
            report(name, run)
    return results
