"""Hashes pages as the map has them."""

import secrets

from bbpipe.pgformats.relations import PAGE_BYTES
from bbpipe.pipeline._native import array_hashes, hash_pages
from bbpipe.pipeline.memory import private_memory

_HELD_PAGES = 16


def new_seed() -> int:
    """Each chain has a seed of its own, so that nobody can make two pages with one hash in advance."""
    return secrets.randbits(63)


def hashes_of(pages: bytes | memoryview, seed: int) -> bytes:
    """The hash of each whole page."""
    count = len(pages) // PAGE_BYTES
    return array_hashes(memoryview(pages)[: count * PAGE_BYTES], count, seed) if count else b""


class PageHasher:
    """Takes a stream of pages, which may be split anywhere, and keeps no view of it.

    The hash is quick only on many pages at once, so the last few wait for more, even from the next file.
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._held = private_memory(_HELD_PAGES * PAGE_BYTES)
        self._held_bytes = 0
        self.hashes = bytearray()
        """The hashes that have been made and not yet taken."""

    def update(self, pieces: list[memoryview]) -> None:
        self._held_bytes = hash_pages(self._held, self._held_bytes, pieces, self._seed, self.hashes)

    def drop_partial_page(self) -> None:
        """Call this between two files, so that the second starts a page."""
        self._held_bytes -= self._held_bytes % PAGE_BYTES

    def take(self) -> bytes:
        """The hashes of all the whole pages that have come since the last call."""
        pages, rest_bytes = divmod(self._held_bytes, PAGE_BYTES)
        if pages:
            self.hashes += array_hashes(self._held[: pages * PAGE_BYTES], pages, self._seed)
            self._held[:rest_bytes] = self._held[pages * PAGE_BYTES : self._held_bytes]
            self._held_bytes = rest_bytes
        hashes, self.hashes = bytes(self.hashes), bytearray()
        return hashes
