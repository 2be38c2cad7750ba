"""Makes this process, and those that it forks, give way to the host's other work."""

import math
import os
import shutil
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

from bbpipe.pipeline._native import set_io_priority
from bbpipe.pipeline.host.attributes import read_number, read_text
from bbpipe.pipeline.host.cgroups import find_cpu_group

NORMAL_WEIGHT = 100
GROUP_NAME = "bbpipe"
_LOWEST_BEST_EFFORT = 2 << 13 | 7
_NICE_STEP = 1.25
"""Each nice level divides the scheduler's weight by this."""


def scope_command(weight: int) -> list[str]:
    """A prefix that runs a command in a systemd scope with that CPU weight, or [] if none is needed or possible.

    Only root gets one, because an ordinary user's scope would be weighed only against that user's other work.
    """
    if (
        weight >= NORMAL_WEIGHT
        or os.geteuid()
        or not os.path.isdir("/run/systemd/system")
        or not shutil.which("systemd-run")
    ):
        return []
    prefix = ["systemd-run", "--scope", "--quiet", "--collect", f"--property=CPUWeight={weight}"]
    with suppress(OSError, subprocess.SubprocessError):
        subprocess.run([*prefix, "true"], check=True, capture_output=True, stdin=subprocess.DEVNULL, timeout=5)
        return prefix
    return []


def give_way(weight: int, cleanup: ExitStack, root: Path = Path("/")) -> str:
    """Lower this process's CPU and I/O priority, and return a description of how that was done.

    The CPU weight comes from the present cgroup if that is low enough, or else from a new child cgroup, or else from
    the nice level. `cleanup` gets the step that leaves the child cgroup.
    """
    if weight >= NORMAL_WEIGHT:
        return "normal"
    io = ""
    with suppress(OSError):
        set_io_priority(_LOWEST_BEST_EFFORT)
        io = ", and the lowest best-effort I/O priority"
    if group := find_cpu_group(root):
        if 0 < (present := read_number(group / "cpu.weight")) <= weight:
            return f"CPU weight {present} from {'a systemd scope' if group.suffix == '.scope' else 'its cgroup'}{io}"
        with suppress(OSError):
            _join_child_group(group, weight, cleanup)
            return f"CPU weight {weight} in a delegated cgroup{io}"
    return f"nice {os.nice(round(math.log(NORMAL_WEIGHT / weight, _NICE_STEP)))}{io}"


def _join_child_group(group: Path, weight: int, cleanup: ExitStack) -> None:
    is_version_1 = (group / "cpu.shares").exists()
    if not is_version_1 and "cpu" not in read_text(group / "cgroup.subtree_control").split():
        raise OSError("the group has no CPU controller to hand down")
    (child := group / GROUP_NAME).mkdir(exist_ok=True)

    def leave() -> None:
        with suppress(OSError):
            (group / "cgroup.procs").write_text(str(os.getpid()))
        # The removal fails if another run is still in the child group.
        with suppress(OSError):
            child.rmdir()

    cleanup.callback(leave)
    if is_version_1:
        (child / "cpu.shares").write_text(str(weight * 1024 // NORMAL_WEIGHT))
    else:
        (child / "cpu.weight").write_text(str(weight))
    (child / "cgroup.procs").write_text(str(os.getpid()))
