"""Reads the CPU and memory limits of this process's control groups, version 1 or 2."""

from pathlib import Path, PurePosixPath

import msgspec

from bbpipe.pipeline.host.attributes import read_number, read_text
from bbpipe.pipeline.host.filesystem import Mount, parse_mount


class CgroupLimits(msgspec.Struct, frozen=True):
    """The limits on CPU time, in CPUs, and on memory. None stands for no limit."""

    cpu_quota: float | None
    memory_bytes: int | None


def find_cgroup_limits(root: Path) -> CgroupLimits:
    """The tightest limits of the process's groups and of all their ancestors."""
    memberships = _memberships(root)
    quotas, sizes = [], []
    for mount in _hierarchies(root):
        if mount.type == "cgroup2":
            for directory in _lineage(root, mount, memberships.get("", "/")):
                quota, _, period = read_text(directory / "cpu.max").partition(" ")
                quotas.append(int(quota) / int(period) if quota.isdecimal() else 0)
                sizes += [read_number(directory / name) for name in ("memory.max", "memory.high")]
        if "cpu" in mount.options:
            for directory in _lineage(root, mount, memberships.get("cpu", "/")):
                period_microseconds = read_number(directory / "cpu.cfs_period_us") or 1
                quotas.append(read_number(directory / "cpu.cfs_quota_us") / period_microseconds)
        if "memory" in mount.options:
            for directory in _lineage(root, mount, memberships.get("memory", "/")):
                sizes.append(read_number(directory / "memory.limit_in_bytes"))
    return CgroupLimits(min(filter(None, quotas), default=None), min(filter(None, sizes), default=None))


def find_cpu_group(root: Path) -> Path | None:
    """The directory of the control group whose weight sets this process's share of CPU time."""
    memberships = _memberships(root)
    controller = "cpu" if "cpu" in memberships else ""
    for mount in _hierarchies(root):
        has_controller = ("cpu" in mount.options) if controller else (mount.type == "cgroup2")
        if has_controller:
            return next(iter(_lineage(root, mount, memberships.get(controller, "/"))), None)
    return None


def _memberships(root: Path) -> dict[str, str]:
    """This process's group for each controller. Version 2 names no controllers, so its group has the key ""."""
    memberships: dict[str, str] = {}
    for line in read_text(root / "proc/self/cgroup").split("\n"):
        controllers, _, group = line.partition(":")[2].partition(":")
        memberships |= dict.fromkeys(controllers.split(","), group)
    return memberships


def _hierarchies(root: Path) -> list[Mount]:
    return [parse_mount(line) for line in read_text(root / "proc/self/mountinfo").split("\n") if " - cgroup" in line]


def _lineage(root: Path, mount: Mount, group: str) -> list[Path]:
    """The directories of a group and its ancestors. A container may have only its own subtree mounted."""
    path = PurePosixPath(group)
    if not path.is_relative_to(mount.root) or ".." in path.parts:
        return []
    inside = path.relative_to(mount.root)
    return [root / mount.point.lstrip("/") / level for level in (inside, *inside.parents)]
