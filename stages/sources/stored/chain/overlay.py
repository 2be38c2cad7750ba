"""Says, for a range of a finished file, which pages come from which patch."""

import re
from array import array
from bisect import bisect_left
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING

from bbpipe.pgformats.relations import PAGE_BYTES
from bbpipe.stages.sources.stored.chain.combination import FileLayout
from bbpipe.stages.sources.stored.chain.layers import StoredPatch

if TYPE_CHECKING:
    from bbpipe.stages.sources.stored.chain.fetcher import PageBatch

OPEN, PATCHED, HELD = 0, 1, 2
"""What becomes of a page: it is the base's or zeros, a patch gives it, or the directory holds it already."""
_OPEN_RUN, _GIVEN_RUN, _PATCHED_PAGE = re.compile(b"\0+"), re.compile(b"[\0\1]+"), re.compile(b"\1")


class Overlay:
    """What is laid over `base_part` of a base that has `base_bytes`. Offsets are in bytes of the finished file."""

    def __init__(self, layout: FileLayout, base_bytes: int, base_part: range) -> None:
        self.size = size = layout.size
        self.base_end = min(base_bytes, layout.kept_bytes)
        # The base's last part also gives all that the file has gained.
        stop = size if base_part.stop == base_bytes else min(size, base_part.stop)
        self.part = range(base_part.start, max(base_part.start, stop))
        self.first_page, stop_page = self.part.start // PAGE_BYTES, self.part.stop // PAGE_BYTES
        self.fates = bytearray(stop_page - self.first_page)
        """One for each page of the part."""
        self.sources: list[tuple[StoredPatch, array[int]]] = []
        """The patches that give pages, each with the places of those pages in its header's list."""
        self.batches: deque[PageBatch] = deque()
        """The reads that bring those pages, once the `PatchFetcher` has scheduled them."""
        for patch, kept_pages in layout.patches:
            self._add(patch, min(stop_page, kept_pages))

    def places(self) -> list[int]:
        """The offsets of the pages that the patches give."""
        start = self.part.start
        return [start + page.start() * PAGE_BYTES for page in _PATCHED_PAGE.finditer(self.fates)]

    def hold(self, page: int) -> None:
        """Note that the directory has this page. Call `drop_held` after the last."""
        self.fates[page - self.first_page] = HELD

    def drop_held(self) -> None:
        fates, first = self.fates, self.first_page
        for patch, indexes in self.sources:
            blocks = patch.header.blocks
            indexes[:] = array("I", [index for index in indexes if fates[blocks[index] - first] != HELD])
        self.sources = [(patch, indexes) for patch, indexes in self.sources if indexes]

    def base_runs(self) -> Iterator[tuple[int, int]]:
        """The stretches that the base must give. It must be made of whole pages."""
        return self._runs(_OPEN_RUN, self.part.start, self.base_end)

    def given_runs(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """The stretches between these offsets that the directory does not hold."""
        return self._runs(_GIVEN_RUN, start, stop)

    def _runs(self, pattern: re.Pattern[bytes], start: int, stop: int) -> Iterator[tuple[int, int]]:
        offset = self.part.start
        for run in pattern.finditer(self.fates, (start - offset) // PAGE_BYTES, -((offset - stop) // PAGE_BYTES)):
            yield max(start, offset + run.start() * PAGE_BYTES), min(stop, offset + run.end() * PAGE_BYTES)

    def _add(self, patch: StoredPatch, stop_page: int) -> None:
        blocks, fates, first = patch.header.blocks, self.fates, self.first_page
        indexes = array("I")
        for index in range(bisect_left(blocks, first), bisect_left(blocks, stop_page)):
            if not fates[page := blocks[index] - first]:
                fates[page] = PATCHED
                indexes.append(index)
        if indexes:
            self.sources.append((patch, indexes))
