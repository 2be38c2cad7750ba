"""Where a history keeps its backups and its WAL, what can go wrong there, and a way to look that nothing disturbs."""

import os
import random
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from azure.core.exceptions import ResourceNotFoundError
from botocore.exceptions import ClientError

from harness.account import make_server_dir
from harness.azure import AzureServer
from harness.s3 import S3Server
from harness.unreliable import FALSE_ANSWERS, Fault, unreliable

WAL_FOLDER, MANIFEST, CLAIM = "bbpipe-wal/", "backup_manifest", "bbpipe.unfinished"


@dataclass(frozen=True)
class Trouble:
    name: str
    faults: Sequence[str] = ()
    """What the relay may do to a request."""
    share: float = 1
    """How many of the requests it does that to."""
    spares_reads: bool = False
    spares_archivers: bool = False
    """It touches only old objects, of which an archiver needs none."""
    exit_codes: Sequence[int] = (1,)
    """Those with which it may make a command fail."""

    def __str__(self) -> str:
        if not self.faults:
            return self.name
        requests = "writes" if self.spares_reads else "requests"
        return f"{self.name} ({', '.join(self.faults)}) for {self.share:.0%} of the {requests}"


VANISHED_VOLUME = Trouble("a vanished volume")
COLD_OBJECTS = Trouble("cold objects", spares_archivers=True)
DAMAGED_OBJECTS = Trouble("damaged objects", spares_archivers=True, exit_codes=(1, 3))
FALSE_SUCCESS = Trouble("false 200s", [name for name, answer in FALSE_ANSWERS.items() if answer.status < 300])
REMOTE_TROUBLES = (
    Trouble("errors", ["500", "502", "503", "unavailable", "403", "409"]),
    Trouble("a proxy's errors", [name for name, answer in FALSE_ANSWERS.items() if answer.status >= 300]),
    Trouble("resets", ["reset", "cut"]),
    Trouble("lost replies", ["lose answer"]),
    Trouble("trickles", ["trickle headers", "trickle body", "stall", "read nothing"]),
    FALSE_SUCCESS,
    COLD_OBJECTS,
)


class Place:
    """A folder that nothing happens to. `str` gives its location. A *name* is a path below that."""

    troubles: Sequence[Trouble] = ()
    environment: Mapping[str, str] = {}
    """What bbpipe needs in order to reach it."""
    impatience: Sequence[str] = ()
    """The options with which bbpipe soon gives up on it."""
    failed_requests = 0

    def __init__(self, folder: Path) -> None:
        self.location = str(folder)
        self.folder = folder
        """Where its files really are."""

    def __str__(self) -> str:
        return self.location

    def names(self, prefix: str = "") -> list[str]:
        paths = (Path(folder, name) for folder, _, files in os.walk(self.folder / prefix) for name in files)
        return sorted(str(path.relative_to(self.folder)) for path in paths)

    def read(self, name: str) -> bytes:
        """Raises FileNotFoundError if there is no such object."""
        return (self.folder / name).read_bytes()

    def remove(self, name: str) -> None:
        (self.folder / name).unlink()

    def disturb(self, trouble: Trouble) -> None:
        raise ValueError(f"{self} cannot have {trouble}")

    def calm(self) -> None:
        """Ends the trouble."""


class Volume(Place):
    """A folder on a filesystem of its own, or the root of one. Without it, the mount point is bare and writable."""

    troubles = (VANISHED_VOLUME, DAMAGED_OBJECTS)

    def __init__(self, home: Path, subfolder: str, cleanup: ExitStack) -> None:
        self._disk, self._mount_point = make_server_dir(home / "disk"), make_server_dir(home / "mounted")
        subprocess.run(["mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", self._disk], check=True)
        cleanup.callback(_unmount, self._disk)
        make_server_dir(self._disk)
        super().__init__(make_server_dir(self._disk / subfolder))
        self.location = str(self._mount_point / subfolder)
        self._damaged: dict[str, bytes] = {}
        """What each of these held before."""
        self.calm()
        cleanup.callback(_unmount, self._mount_point)

    def read(self, name: str) -> bytes:
        """It sees through the damage that it has done."""
        content = super().read(name)
        return self._damaged[name] if name in self._damaged and content == _rubbish(content) else content

    def disturb(self, trouble: Trouble) -> None:
        if trouble.name == VANISHED_VOLUME.name:
            _unmount(self._mount_point)
            return
        for name in self.names(WAL_FOLDER):
            with suppress(FileNotFoundError):
                if not Path(name).name.startswith("."):
                    self._damaged[name] = self.read(name)
                    overwrite(self.folder / name, _rubbish(self._damaged[name]))

    def calm(self) -> None:
        if not self._mount_point.is_mount():
            subprocess.run(["mount", "--bind", self._disk, self._mount_point], check=True)
        for name in self._damaged:
            with suppress(FileNotFoundError):
                if (content := self.read(name)) is self._damaged[name]:
                    overwrite(self.folder / name, content)
        self._damaged.clear()


def _rubbish(content: bytes) -> bytes:
    return b"\xa5" * len(content)


def overwrite(path: Path, content: bytes) -> None:
    """As decay does, without a new time. It never brings back a file that has been removed."""
    with path.open("r+b", buffering=0) as file:
        status = os.fstat(file.fileno())
        file.write(content)
        file.truncate()
        os.utime(file.fileno(), ns=(status.st_atime_ns, status.st_mtime_ns))


def _unmount(path: Path) -> None:
    if path.is_mount():
        subprocess.run(["umount", "--lazy", path], check=True)


class Remote(Place):
    """A prefix in S3 or Azure, which bbpipe reaches through a relay."""

    troubles = REMOTE_TROUBLES

    def __init__(self, server: S3Server | AzureServer, seed: int, cleanup: ExitStack) -> None:
        self.location = server.place()
        self._server = server
        self._random = random.Random(f"relay {seed}")
        self._trouble: Trouble | None = None
        self._cold: set[str] = set()
        cleanup.callback(self._remove_all)
        relay = unreliable(server, self._choose, cold=self._cold)  # type: ignore[type-var]
        self.environment = cleanup.enter_context(relay).env
        section = "s3" if isinstance(server, S3Server) else "azure"
        self.impatience = [f"--set={section}.timeout_seconds=2", f"--set={section}.retry_seconds=2"]

    def names(self, prefix: str = "") -> list[str]:
        return sorted(name for name in self._server.keys(self.location) if name.startswith(prefix))

    def read(self, name: str) -> bytes:
        try:
            return self._server.get(self.location, name)
        except (ClientError, ResourceNotFoundError):
            if name in self.names():
                raise
            raise FileNotFoundError(name) from None

    def remove(self, name: str) -> None:
        self._server.delete(self.location, name)

    def disturb(self, trouble: Trouble) -> None:
        """All the WAL goes cold, and so do the backups' data."""
        if trouble.name == COLD_OBJECTS.name:
            self._cold.update(name for name in self.names() if name.startswith(WAL_FOLDER) or ".tar" in name)
        self._trouble = trouble

    def calm(self) -> None:
        self._trouble = None
        self._cold.clear()

    def _choose(self, method: str, path: str) -> Fault:
        trouble = self._trouble
        if not (trouble and trouble.faults) or (trouble.spares_reads and method in ("GET", "HEAD")):
            return None
        if self._random.random() >= trouble.share:
            return None
        self.failed_requests += 1
        return self._random.choice(trouble.faults)

    def _remove_all(self) -> None:
        for name in self.names():
            self.remove(name)
