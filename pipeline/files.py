"""Operations on files and directories that several stages need: reading, syncing, locking and direct I/O."""

import errno
import fcntl
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import AnyStr

from bbpipe.pipeline._native import lacks_direct_io
from bbpipe.pipeline.errors import RunError


@contextmanager
def opened(path: bytes, flags: int = os.O_RDONLY) -> Iterator[int]:
    """A descriptor of a file or a directory, for as long as the block lasts."""
    fd = os.open(path, flags)
    try:
        yield fd
    finally:
        os.close(fd)


def open_nameless(folder: bytes) -> int | None:
    """Make a file that vanishes with its process unless it is linked. Return None if the filesystem has no such."""
    try:
        return os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o600)
    except OSError as error:
        if error.errno not in (errno.EOPNOTSUPP, errno.EISDIR):
            raise
    return None


def read_if_present(path: bytes, offset: int = 0, length: int = -1) -> bytes | None:
    """Return a file's content, or the given part of it. Return None if the file is missing."""
    with suppress(FileNotFoundError), open(path, "rb") as file:
        file.seek(offset)
        return file.read(length)
    return None


def sync_path(path: bytes) -> None:
    with opened(path) as fd:
        os.fsync(fd)


def exists(path: bytes) -> bool:
    """Whether the path exists. Unlike os.path.exists, this raises on a failing disk instead of returning False."""
    return _mode(path) != 0


def is_directory(path: bytes) -> bool:
    return stat.S_ISDIR(_mode(path))


def _mode(path: bytes) -> int:
    try:
        return os.stat(path).st_mode
    except (FileNotFoundError, NotADirectoryError):
        return 0


def lock_directory(path: bytes) -> int:
    """Lock a directory against other runs, and return the descriptor that holds the lock.

    The lock lasts until every process that has the descriptor has closed it.
    """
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
    """Switch an open file to direct I/O, and return False if its filesystem has none.

    Some filesystems, such as ext4 with data=journal, accept O_DIRECT and still buffer. So statx is asked first.
    """
    with suppress(OSError):
        if lacks_direct_io(fd):
            return False
    try:
        fcntl.fcntl(fd, fcntl.F_SETFL, os.O_DIRECT)
    except OSError:
        return False
    return True


def list_if_present(folder: AnyStr) -> list[AnyStr]:
    with suppress(FileNotFoundError, NotADirectoryError):
        return os.listdir(folder)
    return []


def lies_in(path: str | bytes, folder: str | bytes) -> bool:
    """Whether the path is that folder or lies below it, going by the text alone."""
    return lies_below(os.fsencode(path) + b"/", folder)


def lies_below(path: str | bytes, folder: str | bytes) -> bool:
    return os.fsencode(path).startswith(os.fsencode(folder).rstrip(b"/") + b"/")
