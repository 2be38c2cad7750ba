"""Knows, while a chain is read newest backup first, which pages of each patched file have yet to be given."""

import os
import re
import weakref
from collections.abc import Iterable, Iterator, Sequence

from bbpipe.pgformats.relations import PAGE_BYTES
from bbpipe.pipeline._native import memory_file
from bbpipe.pipeline.memory import SharedLock, anonymous_shared_memory, round_up

_OPEN, _CLOSED = b"1", b"0"
"""Binary digits, so that `int` can pack a mask into bits."""
_OPEN_RUN = re.compile(_OPEN + b"+")


class PageMask(bytearray):
    """A byte for each page of the finished file. A page is open until a backup has given it."""

    @classmethod
    def all_open(cls, pages: int) -> "PageMask":
        return cls(_OPEN * pages)

    @property
    def is_all_closed(self) -> bool:
        return self.find(_OPEN) < 0

    def has_gap(self, pages: int) -> bool:
        """Whether so many pages in a row are closed."""
        return self.find(_CLOSED * pages) >= 0

    def of_blocks(self, blocks: Sequence[int]) -> "PageMask":
        """A mask with an item for each of the blocks, which ascend. Those past the file's end are closed."""
        pages = self.ljust(blocks[-1] + 1 if blocks else 0, _CLOSED)
        if isinstance(blocks, range):
            return PageMask(pages[blocks.start : blocks.stop])
        return PageMask(map(pages.__getitem__, blocks))

    def open_between(self, start: int, end: int) -> Iterator[tuple[int, int]]:
        """The stretches between these offsets that lie in open pages."""
        for run in _OPEN_RUN.finditer(self, start // PAGE_BYTES, round_up(end, PAGE_BYTES) // PAGE_BYTES):
            yield max(start, run.start() * PAGE_BYTES), min(end, run.end() * PAGE_BYTES)

    def without(self, blocks: Iterable[int]) -> "PageMask":
        rest, closed = PageMask(self), ord(_CLOSED)
        for block in blocks:
            if block < len(rest):
                rest[block] = closed
        return rest

    def closed_from(self, page: int) -> "PageMask":
        return PageMask(self[:page].ljust(len(self), _CLOSED))


class OpenPages:
    """The length and the mask of each patched file, by its number. Make it before the fork.

    A file has a stored mask only once a backup has given some of its pages. The masks lie in a memory file, at
    a bit for each page.
    """

    def __init__(self, files: int) -> None:
        self._fd = memory_file()
        weakref.finalize(self, os.close, self._fd)
        self._lock = SharedLock()
        self._end = anonymous_shared_memory(8).cast("q")
        self._ends = anonymous_shared_memory(8 * files + 8).cast("q")
        """Where each mask ends in the file, or 0."""
        self._pages = anonymous_shared_memory(4 * files + 4).cast("i")
        """One more than the finished file has, so that 0 stands for a file of which no patch has come."""

    def settle_pages(self, number: int, pages: int) -> int:
        """Return the length of the finished file. The first call for a file, which is for its newest patch, sets it."""
        self._pages[number] = self._pages[number] or pages + 1
        return self._pages[number] - 1

    def is_settled(self, number: int) -> bool:
        return bool(self._pages[number])

    def is_begun(self, number: int) -> bool:
        return bool(self._ends[number])

    def changed_size(self, number: int, base_bytes: int | None) -> int | None:
        """The size of the finished file, or None if its patches leave a base of this size as it is."""
        size = (self._pages[number] - 1) * PAGE_BYTES
        return size if size >= 0 and (size != base_bytes or self.is_begun(number)) else None

    def get(self, number: int) -> PageMask:
        pages = self._pages[number] - 1
        if not self.is_begun(number):
            return PageMask.all_open(pages)
        length = pages // 8 + 1
        bits = int.from_bytes(os.pread(self._fd, length, self._ends[number] - length))
        return PageMask(f"{bits:0{pages}b}".encode())

    def put(self, number: int, mask: PageMask) -> None:
        packed = int(mask, 2).to_bytes(len(mask) // 8 + 1)
        if not self.is_begun(number):
            with self._lock:
                self._end[0] = self._ends[number] = self._end[0] + len(packed)
        while packed:
            packed = packed[os.pwrite(self._fd, packed, self._ends[number] - len(packed)) :]
