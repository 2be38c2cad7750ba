"""Small filesystems to test on: loop-mounted images, tmpfs and ramfs. All of them need root."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from harness.account import SCRATCH_ROOT, make_server_dir, scratch_dir
from harness.waiting import wait_until

MIB = 1 << 20
BLOCK_BYTES = 4096


@dataclass(frozen=True)
class Image:
    """A mounted filesystem. Its root, `path`, belongs to the server's account."""

    path: Path
    device: str

    def shut_down(self) -> None:
        """Stops the filesystem without flushing its log. From now on every write and sync fails with EIO."""
        _run("xfs_io", "-x", "-c", "shutdown", self.path)

    def remount(self) -> None:
        """Mounts it afresh, with nothing cached. No process may still have a file open on it."""

        # A killed process's io_uring, or another test's mount namespace, can keep the old instance alive a while.
        def is_fresh() -> bool:
            if subprocess.run(["umount", self.path], capture_output=True).returncode:
                return False
            _run("mount", self.device, self.path)
            try:
                os.utime(self.path)
            except OSError:
                return False
            return True

        wait_until(is_fresh, "a fresh mount")

    def power_cut(self) -> None:
        """Loses all that was not synced. Under a running job: `shut_down`, end the job, then `remount`."""
        self.shut_down()
        self.remount()


@contextmanager
def loop_image(
    filesystem: Literal["ext4", "xfs"] = "ext4",
    *,
    size_bytes: int = 512 * MIB,
    chunk_bytes: int = 0,
    members: int = 1,
    sector_bytes: int = 512,
    options: str = "defaults",
) -> Iterator[Image]:
    """A sparse image, made for `members` disks if `chunk_bytes` is given. XFS needs at least 300 MiB."""
    with ExitStack() as stack:
        # The loop device keeps the file alive, so it needs no name.
        with tempfile.NamedTemporaryFile(prefix="bbpipe-image-", dir=SCRATCH_ROOT) as file:
            file.truncate(size_bytes)
            device = _run("losetup", "--find", "--show", "--sector-size", sector_bytes, file.name)
            stack.callback(_run, "losetup", "--detach", device)
        _run(f"mkfs.{filesystem}", "-q", *_mkfs_options(filesystem, chunk_bytes, members), device)
        yield Image(stack.enter_context(mounted(filesystem, device, options)), device)


@contextmanager
def tmpfs(size_bytes: int = 512 * MIB) -> Iterator[Path]:
    with mounted("tmpfs", "tmpfs", f"size={size_bytes}") as path:
        yield path


@contextmanager
def ramfs() -> Iterator[Path]:
    """A filesystem with neither O_DIRECT nor fallocate."""
    with mounted("ramfs", "ramfs") as path:
        yield path


@contextmanager
def overlayfs() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="bbpipe-layers-", dir=SCRATCH_ROOT) as layers:
        options = [f"{name}dir={make_server_dir(Path(layers, name))}" for name in ("lower", "upper", "work")]
        with mounted("overlay", "overlay", ",".join(options)) as path:
            yield path


@contextmanager
def fuse() -> Iterator[Path]:
    with scratch_dir() as behind, mounted("fuse.bindfs", str(behind)) as path:
        yield path


@contextmanager
def mounted(filesystem: str, source: str, options: str = "defaults") -> Iterator[Path]:
    """Mounts on a new directory, and gives the mount's root to the server's account."""
    path = Path(tempfile.mkdtemp(prefix="bbpipe-mount-", dir=SCRATCH_ROOT))
    with ExitStack() as stack:
        stack.callback(path.rmdir)
        _run("mount", "-t", filesystem, "-o", options, source, path)
        # Lazily, so that a process left by a failed test cannot keep the mount in place.
        stack.callback(_run, "umount", "--lazy", path)
        make_server_dir(path).chmod(0o755)
        _run("sync", "--file-system", path)
        yield path


@contextmanager
def throttled(image: Image, bytes_per_second: int) -> Iterator[list[str]]:
    """A command prefix under which writes to the image are that slow."""
    number = os.stat(image.device).st_rdev
    device = f"{os.major(number)}:{os.minor(number)}"
    with control_group("blkio") as (group, wrapper):
        if (group / "io.max").exists():
            (group / "io.max").write_text(f"{device} wbps={bytes_per_second}")
        else:
            (group / "blkio.throttle.write_bps_device").write_text(f"{device} {bytes_per_second}")
        yield wrapper


@contextmanager
def control_group(controller: str) -> Iterator[tuple[Path, list[str]]]:
    """A new group's directory, and a command prefix that runs the command in it."""
    version_1 = Path("/sys/fs/cgroup", controller)
    group = Path(tempfile.mkdtemp(prefix="bbpipe-", dir=version_1 if version_1.exists() else version_1.parent))
    try:
        yield group, ["sh", "-c", f'echo $$ >{group}/cgroup.procs && exec "$@"', "sh"]
    finally:
        wait_until(lambda: not (group / "cgroup.procs").read_text(), "the control group to empty")
        group.rmdir()


def with_small_shm(size_bytes: int) -> list[str]:
    """A command prefix that gives the command a /dev/shm of its own, as a container does."""
    script = f'mount -t tmpfs -o size={size_bytes} tmpfs /dev/shm && exec "$@"'
    return ["unshare", "--mount", "sh", "-c", script, "sh"]


def _mkfs_options(filesystem: str, chunk_bytes: int, members: int) -> list[str]:
    if filesystem == "xfs":
        return ["-K", *(["-d", f"su={chunk_bytes},sw={members}"] if chunk_bytes else [])]
    stride = chunk_bytes // BLOCK_BYTES
    extended = f"nodiscard,lazy_journal_init=1,stride={stride},stripe_width={stride * members}"
    return ["-b", str(BLOCK_BYTES), "-m", "0", "-E", extended]


def _run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(done.args)} failed: {done.stderr}")
    return done.stdout.strip()


def with_file(path: str, replacement: Path) -> list[str]:
    """A command prefix under which another file or directory stands in the place of one of the system's."""
    return ["unshare", "--mount", "sh", "-c", f'mount --bind {replacement} {path} && exec "$@"', "sh"]
