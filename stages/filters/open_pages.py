"""Knows, while a chain is read newest backup first, which pages of each patched file have yet to be given."""

import os
import re
import tempfile
import zlib
from collections.abc import Iterator

from bbpipe.pgformats.incremental import IncrementalHeader
from bbpipe.pgformats.relations import PAGE_BYTES
from bbpipe.pipeline.memory import SharedLock, anonymous_shared_memory, round_up
from bbpipe.stages.deferred.spool import naming_temporary_folder

_OPEN = b"\1"
_OPEN_RUN = re.compile(_OPEN + b"+")


class PageMask(bytearray):
    """A byte for each page of the finished file. A page is open until a backup has given it."""

    def open_between(self, start: int, end: int) -> Iterator[tuple[int, int]]:
        """The stretches between these offsets that lie in open pages."""
        for run in _OPEN_RUN.finditer(self, start // PAGE_BYTES, round_up(end, PAGE_BYTES) // PAGE_BYTES):
            yield max(start, run.start() * PAGE_BYTES), min(end, run.end() * PAGE_BYTES)

    def without_blocks(self, header: IncrementalHeader) -> "PageMask":
        rest = PageMask(self)
        for block in header.blocks:
            if block < len(rest):
                rest[block] = 0
        return rest


class OpenPages:
    """The length and the mask of each patched file, by its number. Make it before the fork.

    A file has a stored mask only once a backup has given some of its pages. The masks lie in a temporary file,
    compressed.
    """

    def __init__(self, files: int) -> None:
        with naming_temporary_folder():
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._lock = SharedLock()
        self._end = anonymous_shared_memory(8).cast("q")
        self._starts = anonymous_shared_memory(8 * files + 8).cast("q")
        self._lengths = anonymous_shared_memory(4 * files + 4).cast("i")
        self._pages = anonymous_shared_memory(4 * files + 4).cast("i")
        """One more than the finished file has, so that 0 stands for a file of which no patch has come."""

    def settle_pages(self, number: int, pages: int) -> int:
        """Return the length of the finished file. The first call for a file, which is for its newest patch, sets it."""
        self._pages[number] = self._pages[number] or pages + 1
        return self._pages[number] - 1

    def is_begun(self, number: int) -> bool:
        return bool(self._lengths[number])

    def changed_size(self, number: int, base_bytes: int | None) -> int | None:
        """The size of the finished file, or None if its patches leave a base of this size as it is."""
        size = (self._pages[number] - 1) * PAGE_BYTES
        return size if size >= 0 and (size != base_bytes or self.is_begun(number)) else None

    def get(self, number: int) -> PageMask:
        if not (length := self._lengths[number]):
            return PageMask(_OPEN * (self._pages[number] - 1))
        return PageMask(zlib.decompress(os.pread(self._file.fileno(), length, self._starts[number])))

    def put(self, number: int, mask: bytes | bytearray) -> None:
        packed = zlib.compress(mask, level=1)
        with self._lock:
            start = self._end[0]
            self._end[0] = start + len(packed)
        self._starts[number], self._lengths[number] = start, len(packed)
        with naming_temporary_folder():
            while packed:
                count = os.pwrite(self._file.fileno(), packed, start)
                packed, start = packed[count:], start + count
