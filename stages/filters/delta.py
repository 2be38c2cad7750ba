"""The filter that passes on only the pages which the target directory does not hold already."""

import os
from collections.abc import Callable

from msgspec.structs import replace

from bbpipe.contracts.directives import Roots
from bbpipe.contracts.news import News, Upcoming
from bbpipe.contracts.sink import FileSink, Filter
from bbpipe.pgformats.archives import Entry
from bbpipe.pgformats.relations import PAGE_BYTES
from bbpipe.pgformats.tar import Kind
from bbpipe.pipeline._native import differing_runs
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import RunError
from bbpipe.stages.filters.journal.others import is_other
from bbpipe.workdir.delta.own_pages import OwnPages
from bbpipe.workdir.delta.present import Present


class Delta(Filter):
    """Turns each file that is `present` into a patch, or into nothing. Any other passes as it is.

    It takes whole files, parts of them, sparse ones, and patches that keep all of their file.
    """

    def __init__(
        self, onward: FileSink, context: Context, *, present: Present, own_pages: Callable[[Context], OwnPages]
    ) -> None:
        super().__init__(onward, context)
        self._present = present
        self._own = own_pages(context)
        self._is_cleared = False
        self._file: _Comparison | None = None

    def add(self, entry: Entry) -> None:
        self._await_clearing()
        self._require_room(entry)
        self.onward.add(entry)

    def open(self, entry: Entry) -> None:
        self._await_clearing()
        path = entry.manifest_path
        if (present_bytes := self._present.size(path)) is None:
            self._require_room(entry)
            self.onward.open(entry)
        else:
            self._present.see(path)
            self._file = _Comparison(entry, present_bytes, self._own, self.onward)

    def write(self, pieces: list[memoryview]) -> None:
        if self._file:
            self._file.write(pieces)
        else:
            self.onward.write(pieces)

    def seek(self, offset: int) -> None:
        (self._file or self.onward).seek(offset)

    def close(self) -> None:
        (self._file or self.onward).close()
        self._file = None

    def tell(self, news: News) -> None:
        if isinstance(news, Upcoming):
            self._own.expect(news.pieces)
        self.onward.tell(news)

    def finish(self) -> None:
        self._own.close()
        self.onward.finish()

    def _require_room(self, entry: Entry) -> None:
        """Refuse an entry that would take the name of one of the user's files.

        Once the journal has noted a name as bbpipe's own, the next run would remove whatever has that name.
        """
        if not is_other(entry) or entry.kind is Kind.LINK or (entry.part and entry.part.start):
            return
        location = self._present.location(entry.manifest_path)
        if os.path.lexists(location) and not (entry.kind is Kind.DIRECTORY and os.path.isdir(location)):
            raise RunError(
                f"{os.fsdecode(location)} is in the way of the source's file or directory of that name",
                "move it away, and run again",
            )

    def _await_clearing(self) -> None:
        """Wait until the target has cleared the directory. Before that, it may remove a file or rewrite the journal."""
        if not self._is_cleared:
            self.context.wait(Roots)
            self._is_cleared = True


class _Comparison:
    """One entry on its way. The sink gets a patch only once there is something to change."""

    def __init__(self, entry: Entry, present_bytes: int, own: OwnPages, sink: FileSink) -> None:
        self._entry = entry
        self._path = entry.manifest_path
        self._own = own
        self._sink = sink
        self._offset, self._end = (entry.part.start, entry.part.stop) if entry.part else (0, entry.size)
        self._patch_offset = self._offset
        self._is_open = False
        self._partial_page = bytearray()
        # A file's first part allocates it, and its last gives it its size.
        if present_bytes != entry.size and (self._offset == 0 or self._end == entry.size):
            self._open_patch()

    def write(self, pieces: list[memoryview]) -> None:
        for view in pieces:
            start = min(len(view), -len(self._partial_page) % PAGE_BYTES)
            self._partial_page += view[:start]
            if len(self._partial_page) == PAGE_BYTES:
                self._end_page()
            end = len(view) - (len(view) - start) % PAGE_BYTES
            self._compare(view[start:end])
            self._partial_page += view[end:]

    def seek(self, offset: int) -> None:
        self._end_page()
        self._offset = offset

    def close(self) -> None:
        self._end_page()
        if self._is_open:
            self._sink.close()

    def _end_page(self) -> None:
        page, self._partial_page = self._partial_page, bytearray()
        self._compare(memoryview(page))

    def _compare(self, pages: memoryview) -> None:
        while pages:
            own = self._own.at(self._path, self._offset, self._end)
            # Where the directory has less than a page, it has nothing more for now.
            count = min(len(pages), len(own) - len(own) % PAGE_BYTES or len(pages))
            for start, end in differing_runs(pages[:count], own, PAGE_BYTES):
                self._patch(self._offset + start, pages[start:end])
            self._offset += count
            pages = pages[count:]

    def _patch(self, offset: int, pages: memoryview) -> None:
        if not self._is_open:
            self._open_patch()
        if offset != self._patch_offset:
            self._sink.seek(offset)
        self._sink.write([pages])
        self._patch_offset = offset + len(pages)

    def _open_patch(self) -> None:
        self._sink.open(replace(self._entry, keep_bytes=self._entry.size))
        self._is_open = True
