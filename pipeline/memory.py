"""Memory and semaphores that forked processes share. Their names are unlinked at once, so nothing can leak."""

import mmap
import os
from contextlib import suppress

import posix_ipc

from bbpipe.pipeline._native import keep_freed_memory, map_aligned
from bbpipe.pipeline.errors import RunError

ALIGNMENT_BYTES = 4096
"""The alignment of every slot, and of every direct read and write."""
HUGE_PAGE_BYTES = 2 << 20
# A direct write from a huge page pins one page and needs one descriptor, instead of hundreds. With this advice,
# Linux 6.1 and later give huge pages if any are free, whatever the host's setting for shared memory is.
_MADV_COLLAPSE = 25


def round_up(count: int, unit: int = ALIGNMENT_BYTES) -> int:
    return -(-count // unit) * unit


def shared_memory(size_bytes: int) -> memoryview:
    """Zeroed, aligned memory in /dev/shm. It is allocated at once, or a full /dev/shm would cause SIGBUS later."""
    try:
        segment = posix_ipc.SharedMemory(None, posix_ipc.O_CREX)
        segment.unlink()
        try:
            # The advice needs one small page in each huge page. Any further ones would have to be copied into it.
            os.ftruncate(segment.fd, size_bytes)
            for offset in range(0, size_bytes, HUGE_PAGE_BYTES):
                os.posix_fallocate(segment.fd, offset, 1)
            memory = map_aligned(segment.fd, size_bytes, HUGE_PAGE_BYTES, _MADV_COLLAPSE)
            os.posix_fallocate(segment.fd, 0, size_bytes)
            return memory
        finally:
            segment.close_fd()
    except (OSError, MemoryError, posix_ipc.Error) as error:
        raise _shortage(error) from error


def anonymous_shared_memory(size_bytes: int) -> memoryview:
    """Zeroed memory for tables that grow with the number of files. It takes no room in /dev/shm."""
    return memoryview(mmap.mmap(-1, max(1, size_bytes)))[:size_bytes]


def private_memory(size_bytes: int) -> memoryview:
    """Zeroed, aligned memory for one process."""
    memory = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)


def reuse_freed_memory() -> None:
    """Let this process use the memory of a freed frame or download for the next one.

    Otherwise malloc gives such megabytes back to the kernel, and each of their pages is faulted in and zeroed again.
    These are the highest limits that glibc would come to by itself.
    """
    keep_freed_memory(32 << 20, 64 << 20)


class Semaphore:
    def __init__(self, value: int) -> None:
        try:
            self._semaphore = posix_ipc.Semaphore(None, posix_ipc.O_CREX, initial_value=value)
        except (OSError, MemoryError, posix_ipc.Error) as error:
            raise _shortage(error) from error
        self._semaphore.unlink()

    def acquire(self, timeout_seconds: float) -> bool:
        try:
            self._semaphore.acquire(timeout_seconds)
        except (posix_ipc.BusyError, posix_ipc.SignalError):
            return False
        return True

    def release(self) -> None:
        self._semaphore.release()


def _shortage(error: Exception) -> RunError:
    return RunError(
        f"cannot allocate shared memory in /dev/shm: {getattr(error, 'strerror', None) or error}",
        "lower io.memory, or give /dev/shm more room (docker run --shm-size); check ulimit -n too",
    )


class SharedLock:
    """A lock among processes, for a block that only reads and writes memory and so is soon over."""

    def __init__(self) -> None:
        self._semaphore = Semaphore(1)

    def __enter__(self) -> None:
        # This wait need not check for cancellation. If the holder was killed, the supervisor kills this process too.
        while not self._semaphore.acquire(1):
            pass

    def __exit__(self, *exception: object) -> None:
        self._semaphore.release()


class SharedCounter:
    """Hands out the numbers from 0 up among several processes, each number exactly once."""

    def __init__(self) -> None:
        self._lock = SharedLock()
        self._next = anonymous_shared_memory(8).cast("q")

    @property
    def taken(self) -> int:
        return self._next[0]

    def take(self) -> int:
        with self._lock:
            number = self._next[0]
            self._next[0] = number + 1
        return number
