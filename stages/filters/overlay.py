"""Combines a chain newest backup first, so that each page is given once, as it is to be in the end.

Oldest first, a delta would overwrite a page that is right with an older one, only to put it right again.
"""

import os
import re
import tempfile
import zlib
from collections.abc import Iterator

from msgspec.structs import replace

from bbpipe.contracts.directives import Roots
from bbpipe.contracts.sink import FileSink, Filter, put_file, write_zeros
from bbpipe.pgformats.archives import Entry
from bbpipe.pgformats.relations import PAGE_BYTES
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.memory import SharedLock, anonymous_shared_memory, round_up
from bbpipe.stages.deferred.spool import naming_temporary_folder
from bbpipe.stages.filters.combine import Combination
from bbpipe.workdir.delta.present import Present

_OPEN = b"\1"
_OPEN_RUN = re.compile(_OPEN + b"+")


class OpenPages:
    """For each patched file, which of its pages no newer backup has given yet. Make it before the fork.

    A mask has a byte for each page of the finished file. The masks lie in a temporary file, compressed.
    """

    def __init__(self, files: int) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._lock = SharedLock()
        self._end = anonymous_shared_memory(8).cast("q")
        self._starts, self._lengths = (anonymous_shared_memory(8 * files + 8).cast("q") for _ in range(2))

    def get(self, number: int) -> bytearray | None:
        if not (length := self._lengths[number]):
            return None
        return bytearray(zlib.decompress(os.pread(self._file.fileno(), length, self._starts[number])))

    def put(self, number: int, mask: bytearray) -> None:
        packed = zlib.compress(mask, level=1)
        with self._lock:
            start = self._end[0]
            self._end[0] = start + len(packed)
        self._starts[number], self._lengths[number] = start, len(packed)
        with naming_temporary_folder():
            while packed:
                count = os.pwrite(self._file.fileno(), packed, start)
                packed, start = packed[count:], start + count


class Overlay(Filter):
    """Comes after `Combine`, for one backup of the chain. Of a patched file, it passes on only the open pages.

    Each becomes a patch that keeps all of its file, which has its final size from the newest backup on.
    """

    def __init__(
        self, onward: FileSink, context: Context, *, combination: Combination, open_pages: OpenPages, present: Present
    ) -> None:
        super().__init__(onward, context)
        self._combination = combination
        self._open_pages = open_pages
        self._present = present
        self._entry: Entry | None = None
        self._mask = bytearray()
        self._given: list[tuple[int, int]] = []
        """The runs of pages, as the first and the one past the last, that have been given of the open entry."""
        self._offset = self._onward_offset = 0

    def open(self, entry: Entry) -> None:
        path = entry.manifest_path
        if self._combination.base_of(path) is None:
            self.onward.open(entry)
            return
        if (mask := self._open_pages.get(self._combination.patched_number(path))) is None:
            mask = self._begin_file(entry)
        self._entry, self._mask, self._given = entry, mask, []
        self._offset = entry.part.start if entry.part else 0
        self._onward_offset = 0
        size = len(mask) * PAGE_BYTES
        self.onward.open(replace(entry, size=size, keep_bytes=size, part=None, is_held=False))

    def write(self, pieces: list[memoryview]) -> None:
        if not self._entry:
            self.onward.write(pieces)
            return
        for view in pieces:
            first, self._offset = self._offset, self._offset + len(view)
            for start, end in self._open_between(first, self._offset):
                self._move_to(start, end)
                self.onward.write([view[start - first : end - first]])

    def seek(self, offset: int) -> None:
        self._offset = offset

    def close(self) -> None:
        if entry := self._entry:
            self._end_file(entry)
        self._entry = None
        self.onward.close()

    def _begin_file(self, entry: Entry) -> bytearray:
        """Return the first mask of a file, at the length that the newest backup gives it, with every page open.

        If the directory lacks the file, an empty one is made, since a patch needs a file to go into.
        """
        self.context.wait(Roots)
        if entry.manifest_path not in self._present:
            put_file(self.onward, entry.archive, entry.path, b"", entry.mode)
        return bytearray(_OPEN) * (entry.size // PAGE_BYTES)

    def _end_file(self, entry: Entry) -> None:
        """Give zeros for the open pages past a truncation, or past the full backup's end, and save a patch's mask.

        No older backup may fill those pages.
        """
        is_patch, size = entry.keep_bytes is not None, len(self._mask) * PAGE_BYTES
        if is_patch:
            self._close_given()
        elif entry.part and entry.part.stop < entry.size:
            return
        zeros_from = entry.size if entry.keep_bytes is None else entry.keep_bytes
        for start, end in list(self._open_between(zeros_from, size)):
            self._move_to(start, end)
            write_zeros(self.onward, end - start)
        if is_patch:
            self._close_given()
            self._open_pages.put(self._combination.patched_number(entry.manifest_path), self._mask)

    def _open_between(self, start: int, end: int) -> Iterator[tuple[int, int]]:
        """The stretches between these offsets that lie in open pages."""
        for run in _OPEN_RUN.finditer(self._mask, start // PAGE_BYTES, round_up(end, PAGE_BYTES) // PAGE_BYTES):
            yield max(start, run.start() * PAGE_BYTES), min(end, run.end() * PAGE_BYTES)

    def _move_to(self, start: int, end: int) -> None:
        """Get the sink ready for the bytes between these offsets, and note their pages as given."""
        if start != self._onward_offset:
            self.onward.seek(start)
        self._onward_offset = end
        self._given.append((start // PAGE_BYTES, end // PAGE_BYTES))

    def _close_given(self) -> None:
        for first, end in self._given:
            self._mask[first:end] = bytes(end - first)
        self._given.clear()
