"""Finds what this process may use. A container's limits count as the hardware."""

import math
import os
import resource
from pathlib import Path

import msgspec

from pipeline.host.attributes import read_text
from pipeline.host.cgroups import find_cgroup_limits


class Core(msgspec.Struct, frozen=True):
    """The usable CPUs of one physical core (more than one with SMT), and its NUMA node."""

    cpus: frozenset[int]
    node: int = 0


class Limits(msgspec.Struct, frozen=True, kw_only=True):
    """`cpu_quota` is in CPUs. It and `memlock_bytes` are None where there is no limit."""

    cores: tuple[Core, ...]
    cpu_quota: float | None = None
    memory_bytes: int
    shm_free_bytes: int
    memlock_bytes: int | None = None
    open_files: int = 1024

    @property
    def cpus(self) -> frozenset[int]:
        """The CPUs that the process may run on."""
        return frozenset(cpu for core in self.cores for cpu in core.cpus)

    @property
    def usable_cpus(self) -> int:
        """How many of them it can keep busy at once."""
        return min(len(self.cpus), math.ceil(self.cpu_quota or len(self.cpus)))


def find_limits(root: Path = Path("/")) -> Limits:
    """`root` is where proc, sys and dev are."""
    cgroup = find_cgroup_limits(root)
    physical_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    memory_bytes = min(physical_bytes, cgroup.memory_bytes or physical_bytes)
    memlock_bytes, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    return Limits(
        cores=find_cores(frozenset(os.sched_getaffinity(0)), root / "sys"),
        cpu_quota=cgroup.cpu_quota,
        memory_bytes=memory_bytes,
        shm_free_bytes=_free_bytes(root / "dev/shm", unlimited_bytes=memory_bytes),
        memlock_bytes=None if memlock_bytes == resource.RLIM_INFINITY else memlock_bytes,
        open_files=resource.getrlimit(resource.RLIMIT_NOFILE)[0],
    )


def find_cores(cpus: frozenset[int], sysfs: Path) -> tuple[Core, ...]:
    """Groups CPUs by physical core."""
    system = f"{sysfs}/devices/system"
    nodes = {
        cpu: node
        for node in _read_list(f"{system}/node/online")
        for cpu in _read_list(f"{system}/node/node{node}/cpulist")
    }
    cores, left = [], set(cpus)
    while left:
        cpu = min(left)
        siblings = (_read_list(f"{system}/cpu/cpu{cpu}/topology/thread_siblings_list") | {cpu}) & left
        cores.append(Core(siblings, nodes.get(cpu, 0)))
        left -= siblings
    return tuple(cores)


def _read_list(path: str) -> frozenset[int]:
    """Reads the kernel's list format, as in "0-3,8"."""
    spans = (span.split("-") for span in read_text(path).split(",") if span)
    return frozenset(number for ends in spans for number in range(int(ends[0]), int(ends[-1]) + 1))


def _free_bytes(path: Path, unlimited_bytes: int) -> int:
    try:
        status = os.statvfs(path)
    except OSError:
        return 0
    # A tmpfs mounted with size=0 has no limit, and reports no blocks at all.
    return status.f_bavail * status.f_frsize if status.f_blocks else unlimited_bytes
