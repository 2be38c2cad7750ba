"""Looks at a command's processes while it runs."""

import os
import re
import subprocess
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from harness.command import process_tree


def while_alive(pid: int, interval_seconds: float) -> Iterator[None]:
    while not os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        yield
        time.sleep(interval_seconds)


class PeakMemory:
    """The highest sum of proportional set sizes."""

    mebibytes = 0.0

    def watch(self, pid: int) -> None:
        for _ in while_alive(pid, 0.2):
            kibibytes = 0
            for member in process_tree(pid):
                with suppress(OSError, IndexError):
                    rollup = Path(f"/proc/{member}/smaps_rollup").read_text()
                    kibibytes += int(re.findall(r"^Pss: +(\d+)", rollup, re.MULTILINE)[0])
            self.mebibytes = max(self.mebibytes, kibibytes / 1024)


def cpu_seconds_of(pid: int) -> float:
    return sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9


def cached_bytes(directory: Path) -> int:
    command = ["find", directory, "-type", "f", "-exec", "fincore", "-nb", "-o", "RES", "{}", "+"]
    return sum(map(int, subprocess.check_output(list(map(str, command))).split()))
