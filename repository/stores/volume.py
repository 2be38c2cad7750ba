"""Tells a folder that is absent from one whose volume is away.

A volume that is not mounted leaves its bare mount point behind. There every file is absent, and every write succeeds.
"""

import os
from contextlib import suppress
from urllib.parse import quote, unquote

from bbpipe.pipeline.errors import RunError
from bbpipe.pipeline.files import lies_in, list_if_present
from bbpipe.pipeline.host.filesystem import UNKNOWN_MOUNT, find_mount, fstab_points
from bbpipe.pipeline.host.state import state_folder

_MOUNT_HINT = "mount it, then run again"


class Volume:
    """The mount that a folder is on when it is opened. If nothing is there, it is any that it is known to belong on."""

    def __init__(self, location: str) -> None:
        mount = find_mount(location)
        self._location = location
        self._point, self._hint = mount.point, _MOUNT_HINT
        self._root = _identity(mount.point)
        if mount is not UNKNOWN_MOUNT and not _has_content(location):
            for point, way_out in _known_points().items():
                if lies_in(os.path.realpath(location), point) and not lies_in(self._point, point):
                    self._point, self._root, self._hint = point, None, f"mount it; if it is gone for good, {way_out}"

    def or_own_of(self, location: str) -> "Volume":
        """The volume of a folder further down, which may have one of its own."""
        inner = Volume(location)
        return self if lies_in(self._point, inner._point) else inner

    def require_mounted(self) -> None:
        if self._point == "/" or ((root := _identity(self._point)) and root == self._root):
            return
        # It may have been mounted anew, as an automounter does.
        if find_mount(self._point).point != self._point:
            raise RunError(f"{self._location} lies on the volume at {self._point}, which is not mounted", self._hint)
        self._root = root

    def remember(self) -> None:
        """Let this user's later runs know that a volume belongs here, even if /etc/fstab does not say so."""
        if self._point != "/":
            with suppress(OSError):
                os.makedirs(_memory_folder(), 0o700, exist_ok=True)
                name = quote(os.fsencode(self._point), safe="")
                os.close(os.open(os.path.join(_memory_folder(), name), os.O_CREAT, 0o600))


def require_no_broken_link(path: str) -> None:
    """For a path that was not found. A link on the way to it may lead to a volume that is away."""
    while not os.path.lexists(path) and path != os.path.dirname(path):
        path = os.path.dirname(path)
    if os.path.islink(path) and not os.path.exists(path):
        raise RunError(
            f"{path} is a link to {os.path.realpath(path)}, which is not there",
            "mount its volume; if that is gone for good, remove the link",
        )


def _known_points() -> dict[str, str]:
    """The mount points that ought to be in use, each with the way to say that it no longer is."""
    points = {}
    with suppress(OSError):
        points = {unquote(name): f"remove {_memory_folder()}/{name}" for name in list_if_present(_memory_folder())}
    return points | dict.fromkeys(fstab_points(), "take it out of /etc/fstab")


def _memory_folder() -> str:
    return os.path.join(state_folder(), "volumes")


def _identity(point: str) -> tuple[int, int] | None:
    with suppress(OSError):
        # The dot wakes an automounter.
        status = os.stat(f"{point}/.")
        return status.st_dev, status.st_ino
    return None


def _has_content(location: str) -> bool:
    with suppress(OSError), os.scandir(location) as entries:
        return any(entries)
    return False
