"""Counts the CPU time of a server with all its processes.

It takes a control group: pgBackRest's server never waits for its children, so their times do not reach its own.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from harness.images import control_group


@dataclass(frozen=True)
class CpuLedger:
    group: Path
    wrapper: list[str]
    """A command prefix that has the command and its descendants counted."""

    @property
    def seconds(self) -> float:
        """So far, including that of processes which have ended."""
        if (version_1 := self.group / "cpuacct.usage").exists():
            return int(version_1.read_text()) / 1e9
        return int(re.findall(r"usage_usec (\d+)", (self.group / "cpu.stat").read_text())[0]) / 1e6


@contextmanager
def cpu_ledger() -> Iterator[CpuLedger]:
    with control_group("cpuacct") as (group, wrapper):
        yield CpuLedger(group, wrapper)
