"""Runs one py-spy process for each stage, and collects the stacks that they sample."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from bbpipe.pipeline.errors import RunError

SAMPLES_PER_SECOND = 100
PARTING_SECONDS = 5
Stacks = Counter[tuple[str, ...]]
"""How many samples found each stack, outermost frame first."""

_PTRACE_HINT = "run as root, or set sysctl kernel.yama.ptrace_scope=0; in a container, add the capability SYS_PTRACE"


class Spies:
    def __init__(self) -> None:
        search_path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
        program = shutil.which("py-spy", path=search_path)
        if not program:
            raise RunError("py-spy is not installed", "pip install py-spy")
        self._program = program
        self._scratch = tempfile.TemporaryDirectory(prefix="bbpipe-profile-")
        self._processes: dict[str, subprocess.Popen[str]] = {}

    def attach(self, pids: Mapping[str, int]) -> None:
        """Start a py-spy on each stage, and return once all are sampling.

        They never pause a stage, so they hardly slow it.
        """
        for name, pid in pids.items():
            options = f"record --nonblocking --function --format raw --rate {SAMPLES_PER_SECOND} --pid {pid}"
            self._processes[name] = subprocess.Popen(
                [self._program, *options.split(), "--output", os.path.join(self._scratch.name, name)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                process_group=0,
            )
        for name, process in self._processes.items():
            assert process.stdout
            said = []
            for line in process.stdout:
                if "Sampling process" in line:
                    break
                said.append(line.strip())
            else:
                # py-spy ended without sampling. That is no error of its own if the stage has already failed and exited,
                # since the run reports that failure.
                if os.path.exists(f"/proc/{pids[name]}/exe") or "ermission" in "".join(said):
                    cause = next(filter(None, said), "it gave no reason")
                    raise RunError(f"py-spy may not read the {name} stage (ptrace): {cause}", _PTRACE_HINT)

    def collect(self) -> dict[str, Stacks]:
        """Wait for the py-spy processes, and return each stage's stacks. Call this after the stages have exited."""
        for process in self._processes.values():
            try:
                process.communicate(timeout=PARTING_SECONDS)
            except subprocess.TimeoutExpired:
                process.send_signal(signal.SIGINT)
                process.communicate()
        with self._scratch:
            return {name: _read_stacks(Path(self._scratch.name, name)) for name in self._processes}


def _read_stacks(path: Path) -> Stacks:
    stacks: Stacks = Counter()
    for line in path.read_text(errors="replace").splitlines() if path.exists() else []:
        text, _, count = line.rpartition(" ")
        frames = text.split(";")
        # Every stack starts with the supervisor's frames from before the fork. Cut those off.
        starts = [number + 1 for number, frame in enumerate(frames) if "_work (" in frame or "guard (" in frame]
        if text and count.isdigit():
            stacks[tuple(frames[max(starts, default=0) :] or frames[-1:])] += int(count)
    return stacks
