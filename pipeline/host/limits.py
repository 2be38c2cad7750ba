"""Finds the CPUs and memory that this process may use. A container's limits are treated as if they were hardware."""

import math
import os
import re
import resource
from pathlib import Path

import msgspec

from bbpipe.pipeline.host.attributes import read_text
from bbpipe.pipeline.host.cgroups import CgroupLimits, find_cgroup_limits
from bbpipe.pipeline.quantities import format_bytes

_PROCESSOR_FIELD = 36
"""The index of the last-used CPU in /proc/self/stat, counted from the field after the command's name."""


Core = frozenset[int]
"""The usable CPUs of one physical core (more than one with SMT)."""


class Limits(msgspec.Struct, frozen=True, kw_only=True):
    """What this process may use. `cpu_quota` is in CPUs. It and `memlock_bytes` are None where there is no limit."""

    cores: tuple[Core, ...]
    cpu_quota: float | None = None
    memory_bytes: int
    shm_free_bytes: int
    memlock_bytes: int | None = None
    machine: str = ""
    """The product name, which on a cloud host is the instance type."""

    @property
    def cpus(self) -> frozenset[int]:
        """The CPUs that the process may run on."""
        return Core().union(*self.cores)

    @property
    def usable_cpus(self) -> int:
        """How many CPUs the process can keep busy at once, given its quota."""
        return min(len(self.cpus), math.ceil(self.cpu_quota or len(self.cpus)))

    def describe(self) -> str:
        quota = f" (a quota of {self.cpu_quota:g} on {len(self.cpus)})" if self.cpu_quota else ""
        unit = "CPUs" if self.usable_cpus > 1 else "CPU"
        return (
            f"{self.usable_cpus} {unit}{quota}, "
            f"{format_bytes(self.memory_bytes)} of memory, "
            f"{format_bytes(self.shm_free_bytes)} free in /dev/shm"
        )


def usable_memory_bytes(cgroup: CgroupLimits) -> int:
    physical_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min(physical_bytes, cgroup.memory_bytes or physical_bytes)


def find_limits(root: Path = Path("/")) -> Limits:
    """Read this process's limits. `root` is the directory that holds proc, sys and dev."""
    cgroup = find_cgroup_limits(root)
    memory_bytes = usable_memory_bytes(cgroup)
    memlock_bytes, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    return Limits(
        cores=find_cores(frozenset(os.sched_getaffinity(0)), root / "sys"),
        cpu_quota=cgroup.cpu_quota,
        memory_bytes=memory_bytes,
        shm_free_bytes=_free_bytes(root / "dev/shm", unlimited_bytes=memory_bytes),
        memlock_bytes=None if memlock_bytes == resource.RLIM_INFINITY else memlock_bytes,
        machine=read_text(root / "sys/class/dmi/id/product_name"),
    )


def find_cores(cpus: frozenset[int], sysfs: Path) -> tuple[Core, ...]:
    """Group CPUs by physical core."""
    cores, left = [], set(cpus)
    while left:
        cpu = min(left)
        siblings = read_text(f"{sysfs}/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.append((parse_cpu_list(siblings) | {cpu}) & left)
        left -= cores[-1]
    return tuple(cores)


def current_cpu() -> int:
    fields = read_text("/proc/self/stat").rpartition(")")[2].split()
    return int(fields[_PROCESSOR_FIELD]) if fields else 0


def parse_cpu_list(text: str) -> frozenset[int]:
    """Read the kernel's list format, as in "0-3,8". Raises ValueError."""
    cpus: set[int] = set()
    for span in text.split(",") if text else ():
        match = re.fullmatch(r"([0-9]{1,4})(?:-([0-9]{1,4}))?", span.strip())
        if not match or not (numbers := range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise ValueError(span)
        cpus.update(numbers)
    return frozenset(cpus)


def format_cpu_list(cpus: frozenset[int]) -> str:
    firsts = sorted(cpu for cpu in cpus if cpu - 1 not in cpus)
    lasts = sorted(cpu for cpu in cpus if cpu + 1 not in cpus)
    return ",".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True))


def _free_bytes(path: Path, unlimited_bytes: int) -> int:
    try:
        status = os.statvfs(path)
    except OSError:
        return 0
    # A tmpfs mounted with size=0 has no limit, and reports no blocks at all.
    return status.f_bavail * status.f_frsize if status.f_blocks else unlimited_bytes
