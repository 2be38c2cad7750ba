"""How much room reading ahead may take, in a recovering server's pg_wal and in memory."""

import os
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from bbpipe.pipeline.files import open_nameless
from bbpipe.pipeline.host.cgroups import find_cgroup_limits
from bbpipe.pipeline.host.filesystem import find_mount
from bbpipe.pipeline.host.limits import usable_memory_bytes
from bbpipe.pipeline.quantities import MIB

RESERVE_BYTES = 512 * MIB
"""What the server may write between two looks at its volume, besides its next segments."""
MEMORY_SHARE = 8
_OWNERS_QUOTAS = {"quota", "usrquota", "grpquota", "usrjquota", "grpjquota"}
"""Unlike a project's quota, these do not show in a filesystem's free space. Nor do those of btrfs."""


class SpareRoom:
    def __init__(self, folder: str, segment_bytes: int) -> None:
        self.folder = folder
        self._segment_bytes = segment_bytes
        self._reserve_bytes = RESERVE_BYTES + 2 * segment_bytes
        self.may_use_volume = _has_nameless_files(folder) and not _may_hide_quota(folder)

    @property
    def is_short(self) -> bool:
        """Whether the server is about to need all that has been taken from its volume."""
        return self._free_bytes() < self._reserve_bytes

    def segments_on_volume(self) -> int:
        """How many more fit. They leave twice the reserve, so that they are not given back at once."""
        if not self.may_use_volume:
            return 0
        return max(0, self._free_bytes() - 2 * self._reserve_bytes) // self._segment_bytes

    @cached_property
    def segments_in_memory(self) -> int:
        """How many may be there at a time. In a container, they count against the server's own limit."""
        return usable_memory_bytes(find_cgroup_limits(Path("/"))) // MEMORY_SHARE // self._segment_bytes

    def _free_bytes(self) -> int:
        with suppress(OSError):
            status = os.statvfs(self.folder)
            return status.f_bavail * status.f_frsize
        return 0


def _has_nameless_files(folder: str) -> bool:
    with suppress(OSError):
        if (fd := open_nameless(os.fsencode(folder))) is not None:
            os.close(fd)
            return True
    return False


def _may_hide_quota(folder: str) -> bool:
    mount = find_mount(folder)
    return mount.type == "btrfs" or any(option.partition("=")[0] in _OWNERS_QUOTAS for option in mount.options)
