"""Hashes pages as the map has them."""

from bbpipe.pgformats.relations import PAGE_BYTES
from bbpipe.pipeline._native import array_hashes


class PageHasher:
    """Takes a stream of pages, which may be split anywhere, and keeps no view of it."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._held = b""
        self.hashes = bytearray()

    def update(self, pieces: list[memoryview]) -> None:
        data = b"".join([self._held, *pieces])
        pages = len(data) // PAGE_BYTES
        if pages:
            self.hashes += array_hashes(data[: pages * PAGE_BYTES], pages, self._seed)
        self._held = data[pages * PAGE_BYTES :]

    def drop_partial_page(self) -> None:
        """Call this at the end of a file, so that the next one starts a page."""
        self._held = b""

    def take(self) -> bytes:
        """The hashes of all the whole pages that have come since the last call."""
        hashes, self.hashes = bytes(self.hashes), bytearray()
        return hashes
