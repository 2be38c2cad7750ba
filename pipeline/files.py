"""What several stages do to a file."""

import fcntl
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from bbpipe.pipeline._native import lacks_direct_io
from bbpipe.pipeline.errors import RunError


@contextmanager
def opened(path: bytes) -> Iterator[int]:
    """A descriptor for reading a file or a directory."""
    fd = os.open(path, os.O_RDONLY)
    try:
        yield fd
    finally:
        os.close(fd)


def sync_path(path: bytes) -> None:
    with opened(path) as fd:
        os.fsync(fd)


def exists(path: bytes) -> bool:
    """Unlike os.path.exists, this does not take a failing disk for a missing file."""
    return _mode(path) != 0


def is_directory(path: bytes) -> bool:
    return stat.S_ISDIR(_mode(path))


def _mode(path: bytes) -> int:
    try:
        return os.stat(path).st_mode
    except (FileNotFoundError, NotADirectoryError):
        return 0


def lock_directory(path: bytes) -> int:
    """The lock lasts until this descriptor is closed, in every process that has it."""
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(fd)
        raise busy(os.fsdecode(path)) from None
    return fd


def busy(location: str) -> RunError:
    return RunError(f"another run is writing to {location}", "wait for it to end, or stop it")


def turn_direct(fd: int) -> bool:
    """False if the file's filesystem has no direct I/O. Some, such as ext4 with data=journal, only pretend to."""
    with suppress(OSError):
        if lacks_direct_io(fd):
            return False
    try:
        fcntl.fcntl(fd, fcntl.F_SETFL, os.O_DIRECT)
    except OSError:
        return False
    return True
