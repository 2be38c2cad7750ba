"""The C extension. Failed system calls raise OSError, and calls that may wait release the GIL."""

from array import array
from collections.abc import Callable
from mmap import mmap
from typing import final

def fallocate(fd: int, offset: int, length: int, /) -> None: ...
def syncfs(fd: int, /) -> None: ...
def set_parent_death_signal(number: int, /) -> None: ...
def lacks_direct_io(fd: int, /) -> bool:
    """Whether statx says that the file has no direct I/O. Before Linux 6.1 it cannot say, and this gives False."""

def memory_file() -> int: ...
def set_io_priority(priority: int, /) -> None: ...
def first_bad_page(pages: bytes | memoryview, first_block: int, before_lsn: int, /) -> int:
    """The index of the first page whose checksum is wrong, or -1. `first_block` is the block number of page 0.

    A page that is new, or whose LSN is `before_lsn` or later, is not checked.
    """

def first_unproved_page(pages: bytes | memoryview, first_block: int, /) -> int:
    """As `first_bad_page`, but every page must either have the right checksum or be all zeros."""

def array_hashes(data: bytes | memoryview, parts: int, seed: int, /) -> bytes:
    """Cut `data` into equal parts, and join their hashes.

    Each hash is what int8send(hash_array_extended(ARRAY[part], seed)) gives on a little-endian server.
    """

def hash_pages(held: memoryview, held_bytes: int, pieces: list[memoryview], seed: int, hashes: bytearray, /) -> int:
    """Hash the pages in `held` and then those in the pieces as `array_hashes` does, and append to `hashes`.

    Pages are hashed 16 at a time, and `held` has room for that many. The rest is left in it, and its size is returned.
    """

def differing_runs(wanted: bytes | memoryview, held: bytes | memoryview, unit_bytes: int, /) -> list[tuple[int, int]]:
    """The start and end of each run of units of `wanted` that differ in `held`, or reach past its end."""

def find_row(
    rows: mmap, slots: array[int], folders: list[bytes], path: bytes, path_hash: int, /
) -> tuple[int, int, int, int]:
    """As `PathMap._find`, whose fields it trusts. Only the low 32 bits of the hash count."""

def rehash_rows(rows: mmap, old_slots: array[int], new_slots: array[int], /) -> None:
    """Enter a PathMap's rows into a larger, empty array of the same type."""

def gather(area: memoryview, used: int, pieces: list[memoryview], /) -> tuple[int, list[memoryview]]:
    """Copy the pieces to `area[used:]`. Return the new value of `used`, and the pieces that did not fit."""

gather_crc32c: Callable[[memoryview, int, list[memoryview], int], tuple[int, list[memoryview], int]] | None
"""As `gather`, but it also takes a CRC32C, and returns it with the copied bytes added. Some CPUs lack it."""

def gather_cached(area: memoryview, used: int, pieces: list[memoryview], /) -> tuple[int, list[memoryview]]:
    """As `gather`, but for an area that this process is about to read, and so should stay in its cache."""

gather_cached_crc32c: Callable[[memoryview, int, list[memoryview], int], tuple[int, list[memoryview], int]] | None
"""As `gather_crc32c`, but it leaves the area in the cache, as `gather_cached` does."""

def map_aligned(fd: int, size: int, alignment: int, advice: int, /) -> memoryview:
    """Map the file at an aligned address for the life of the process. A failure to apply `advice` is ignored."""

def keep_freed_memory(block_bytes: int, spare_bytes: int, /) -> None:
    """Have glibc's malloc take blocks below `block_bytes` from its heaps, and keep `spare_bytes` free at their ends."""

def socket_fill(fd: int, view: memoryview, pause_seconds: float, most_seconds: float, /) -> tuple[int, float, int]:
    """Poll and read until the view is full, one wait lasts `pause_seconds`, or all together last `most_seconds`.

    Return the number of bytes read, the seconds waited, and errno: 0 if no read failed, and -1 if the peer has closed.
    """

def tls_read(
    ssl_read: int, ssl_get_error: int, ssl: int, view: memoryview, fd: int, seconds: float, /
) -> tuple[int, int, int]:
    """Call SSL_read until the view is full or a call fails. The first three arguments are addresses.

    During the first `seconds`, a call that needs the socket `fd` to be ready waits for that, and is repeated.
    Return the number of bytes read, the code from SSL_get_error (0 if no call failed), and errno.
    """

def tls_write(
    ssl_write: int, ssl_get_error: int, ssl: int, data: bytes | memoryview, fd: int, seconds: float, /
) -> tuple[int, int, int]:
    """As `tls_read`, but it calls SSL_write until all is sent or a call fails."""

@final
class Uring:
    def __new__(cls, depth: int, /) -> Uring: ...
    def queue(self, is_write: bool, fd: int, view: memoryview, offset: int, token: int, /) -> None:
        """Queue one transfer. The caller keeps `view` alive and `fd` open until its token is reaped."""

    def reap(self, timeout_ms: int, /) -> list[tuple[int, int]]:
        """Submit what is queued, wait for a completion, and give (token, bytes or -errno) for each."""
