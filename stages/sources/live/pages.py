"""Checks the pages that are read from a live data directory."""

import time
from collections.abc import Sequence

from bbpipe.contracts.facts import PagesChecked
from bbpipe.pgformats.errors import shown
from bbpipe.pgformats.relations import PAGE_BYTES, SEGMENT_BLOCKS
from bbpipe.pipeline._native import first_bad_page, first_unproved_page
from bbpipe.pipeline.context import Context
from bbpipe.stages.sources.live.files import FileReader
from bbpipe.stages.verdicts.damaged_pages import DamageLog

PAUSES_SECONDS = (0, 0.01, 0.05, 0.2)
MAX_REPORTS_PER_FILE = 5


class PageCheck:
    """A page that changed after `start_lsn` may fail its checksum, since recovery replaces it whole.

    But that excuse counts only on a second read: in the first, the LSN itself may be what was damaged on the way.
    """

    def __init__(self, files: FileReader, start_lsn: int, context: Context) -> None:
        self._files = files
        self._start_lsn = start_lsn
        self._context = context
        self._reports: dict[bytes, int] = {}
        self._damage = DamageLog(context, allows_damage=context.wait(PagesChecked).allows_damage)

    def check_runs(self, path: bytes, segment: int, runs: Sequence[tuple[int, int]], view: memoryview) -> None:
        """`view` holds those offsets and lengths of the file, one after another."""
        position, first = 0, segment * SEGMENT_BLOCKS
        for offset, length in runs:
            pages = view[position : position + length]
            if first_unproved_page(pages, first + offset // PAGE_BYTES) >= 0:
                self._check(path, segment, offset, pages)
            position += length

    def _check(self, path: bytes, segment: int, offset: int, view: memoryview) -> None:
        """`view` is whole pages from that offset. A page that was only torn is replaced in it."""
        block, first = offset // PAGE_BYTES, segment * SEGMENT_BLOCKS
        while (index := first_unproved_page(view, first + block)) >= 0:
            if self._reports.get(path) == MAX_REPORTS_PER_FILE:
                return
            block, view = block + index, view[index * PAGE_BYTES :]
            if not self._heals(path, block, first + block, view[:PAGE_BYTES]):
                self._reports[path] = self._reports.get(path, 0) + 1
                self._damage.note(path, block)
                self._damage.spoil(f"the source has a damaged page: file {shown(path)}, block {block}")
            block, view = block + 1, view[PAGE_BYTES:]

    def _heals(self, path: bytes, block: int, number: int, page: memoryview) -> bool:
        """Read a bad page again, since a read can overlap a write, and put it in `page` if it is good now.

        A page that is gone by now counts as good, because recovery removes it from the copy too.
        """
        for pause_seconds in PAUSES_SECONDS:
            time.sleep(pause_seconds)
            self._context.check()
            again = self._files.read(path, block * PAGE_BYTES, PAGE_BYTES) or b""
            if first_bad_page(again, number, self._start_lsn) < 0:
                page[:] = again if len(again) == PAGE_BYTES else bytes(PAGE_BYTES)
                return True
        return False
