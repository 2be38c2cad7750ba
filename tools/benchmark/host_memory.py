"""Spares the peers a cost that only a virtual machine has.

The guest hands memory that has been free for some seconds back to its host, and taking it again can cost several
times as much as writing to it. A program that writes through the page cache would pay that for every byte, and bbpipe
would not.
"""

import mmap

BYTES_PER_ORDER = 1024
"""A little more than fresh shop takes."""


def take_back(size_bytes: int) -> None:
    """Touch that much memory and free it, for the program that runs next."""
    mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE).close()
