"""Reads the CPU and memory limits of this process's control groups, version 1 or 2."""

from pathlib import Path, PurePosixPath

import msgspec

from pipeline.host.attributes import read_number, read_text
from pipeline.host.filesystem import Mount, parse_mount


class CgroupLimits(msgspec.Struct, frozen=True):
    """None stands for no limit."""

    cpu_quota: float | None
    memory_bytes: int | None


def find_cgroup_limits(root: Path) -> CgroupLimits:
    """The tightest limits of the process's groups and of all their ancestors."""
    memberships: dict[str, str] = {}
    for line in read_text(root / "proc/self/cgroup").split("\n"):
        controllers, _, group = line.partition(":")[2].partition(":")
        memberships |= dict.fromkeys(controllers.split(","), group)
    quotas, sizes = [], []
    for line in read_text(root / "proc/self/mountinfo").split("\n"):
        if " - cgroup" not in line:
            continue
        mount = parse_mount(line)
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


def _lineage(root: Path, mount: Mount, group: str) -> list[Path]:
    """The directories of a group and its ancestors. A container may have only its own subtree mounted."""
    path = PurePosixPath(group)
    if not path.is_relative_to(mount.root) or ".." in path.parts:
        return []
    inside = path.relative_to(mount.root)
    return [root / mount.point.lstrip("/") / level for level in (inside, *inside.parents)]
