"""Finds the mount that a path is on, or will be on once it is created."""

import os
import re
from pathlib import Path

import msgspec

from bbpipe.pipeline.host.attributes import read_text

AnyPath = str | bytes | os.PathLike[str]

_FAMILIES = {"fuseblk": "fuse", "virtiofs": "fuse", "nfs4": "nfs", "smb3": "cifs"}


class Mount(msgspec.Struct, frozen=True):
    """A line of /proc/self/mountinfo. `root` is the directory of the filesystem that shows at `point`."""

    id: int
    root: str
    point: str
    type: str
    source: str
    options: tuple[str, ...] = ()

    def option(self, name: str) -> str:
        """The value of a `name=value` option, or ""."""
        return next((text.partition("=")[2] for text in self.options if text.startswith(f"{name}=")), "")


UNKNOWN_MOUNT = Mount(id=0, root="/", point="/", type="unknown", source="")


def nearest_existing(path: AnyPath) -> Path:
    """The path itself if it exists, else its closest ancestor that does. Links are followed."""
    resolved = Path(os.path.realpath(os.fsdecode(path)))
    return next(candidate for candidate in (resolved, *resolved.parents) if os.path.exists(candidate))


def filesystem_type(path: AnyPath) -> str:
    """The type of the filesystem at a path, such as "ext4", "xfs", "tmpfs" or "nfs".

    Every FUSE filesystem gives "fuse". Without /proc the type is "unknown".
    """
    return find_mount(path).type


def find_mount(path: AnyPath) -> Mount:
    # Ask the kernel for the mount's id. Comparing the path with mount points goes wrong where one mount hides another.
    descriptor = os.open(nearest_existing(path), os.O_PATH)
    try:
        found = re.search(r"^mnt_id:\s*(\d+)", read_text(f"/proc/self/fdinfo/{descriptor}"), re.MULTILINE)
    finally:
        os.close(descriptor)
    for line in read_text("/proc/self/mountinfo").split("\n"):
        if found and line.startswith(f"{found[1]} "):
            return parse_mount(line)
    return UNKNOWN_MOUNT


def fstab_points() -> list[str]:
    """The mount points that /etc/fstab lists."""
    rows = (line.split() for line in read_text("/etc/fstab").split("\n"))
    points = (_unescape(row[1]) for row in rows if len(row) > 2 and not row[0].startswith("#"))
    return [os.path.normpath(point) for point in points if point.startswith("/")]


def parse_mount(line: str) -> Mount:
    mount, _, filesystem = line.partition(" - ")
    mount_id, _, _, root, point, *_ = mount.split(" ")
    full_type, source, options = filesystem.split(" ", 2)
    kind = full_type.partition(".")[0]
    return Mount(
        id=int(mount_id),
        root=_unescape(root),
        point=_unescape(point),
        type=_FAMILIES.get(kind, kind),
        source=_unescape(source),
        options=tuple(map(_unescape, options.split(","))),
    )


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)
