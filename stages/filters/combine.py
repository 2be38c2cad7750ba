"""Makes one data directory out of a chain of backups, which pass through newest first.

So each page is given once, as it is to be in the end. Oldest first, a page would be written for each backup that has
it, and a delta would overwrite a page that is right with an older one.
"""

from collections.abc import Callable, Container, Iterable

from msgspec.structs import replace

from bbpipe.contracts.directives import Roots
from bbpipe.contracts.news import Upcoming
from bbpipe.contracts.sink import FileSink, Filter, put_file, write_zeros
from bbpipe.pgformats.archives import Entry
from bbpipe.pgformats.errors import FormatError, shown
from bbpipe.pgformats.incremental import Blocks, IncrementalDecoder, IncrementalHeader, runs_of
from bbpipe.pgformats.label import LABEL_PATH
from bbpipe.pgformats.relations import PAGE_BYTES, is_incremental, whole_path
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.reads import Piece
from bbpipe.stages.filters.combination import Combination
from bbpipe.stages.filters.open_pages import PageMask
from bbpipe.stages.filters.patch import as_whole_file


class Combine(Filter):
    """Takes one backup of the chain, and passes on what no newer backup has replaced.

    The open pages of an incremental file, or of its base, become a patch to a file that has its final size from the
    start. A base that no incremental file changes passes as it is. For a delta, `present` has the directory's files.
    """

    def __init__(
        self,
        onward: FileSink,
        context: Context,
        *,
        combination: Combination,
        backup: int,
        found: Callable[[str], None],
        present: Container[bytes] | None = None,
    ) -> None:
        super().__init__(onward, context)
        self._combination = combination
        self._backup = backup
        self._found = found
        self._present = present
        self._is_passing = False
        self._decoder: IncrementalDecoder | None = None
        self._overlay: _Overlay | None = None

    def add(self, entry: Entry) -> None:
        if self._backup == self._combination.newest:
            self.onward.add(entry)

    def open(self, entry: Entry) -> None:
        combination, path = self._combination, entry.manifest_path
        if self._backup < combination.newest or (self._backup and is_incremental(path)):
            if (number := combination.patched_number(self._backup, path)) is not None:
                self._open_patched(combination.as_in_newest(entry), number)
        elif self._backup and path == LABEL_PATH:
            put_file(self.onward, entry.archive, entry.path, combination.label, entry.mode)
        elif combination.needs(self._backup, path):
            self._pass(combination.as_in_newest(entry) if self._backup else entry)

    def write(self, pieces: list[memoryview]) -> None:
        if self._is_passing:
            self.onward.write(pieces)
        elif self._decoder:
            self._decode(self._decoder, pieces)
        elif self._overlay:
            for view in pieces:
                self._overlay.write(self._offset, view)
                self._offset += len(view)

    def seek(self, offset: int) -> None:
        if self._is_passing:
            self.onward.seek(offset)
        else:
            self._decoder, self._offset = None, offset

    def close(self) -> None:
        if self._is_passing:
            self.onward.close()
        elif self._overlay:
            self._overlay.close()
        self._is_passing, self._decoder, self._overlay = False, None, None

    def _pass(self, entry: Entry) -> None:
        self.onward.open(entry)
        self._is_passing = True

    def _open_patched(self, entry: Entry, number: int) -> None:
        """Take the base of the patched file with this number, or one of its incremental files."""
        self._entry, self._number, open_pages = entry, number, self._combination.open_pages
        if is_incremental(entry.manifest_path):
            try:
                self._decoder = IncrementalDecoder(entry.size)
            except FormatError as error:
                self._found(f"{shown(entry.manifest_path)}: {error}")
        elif (size := open_pages.changed_size(number, entry.size)) is None:
            self._pass(entry)
        else:
            self._open_base(entry, size)

    def _open_base(self, entry: Entry, size: int) -> None:
        """Take a base, or a part of one, for a file that is to have this size."""
        part, mask = entry.part or range(entry.size), self._combination.open_pages.get(self._number)
        is_last = part.stop == entry.size
        part = range(part.start, size if is_last else min(size, part.stop))
        if part.start and not part:
            return
        # If the file is yet to be made, no backup has given any of its pages, and so they come without a gap.
        keep_bytes = size if self._exists(entry) else None
        self.onward.open(replace(entry, size=size, keep_bytes=keep_bytes, part=part if entry.part else None))
        # The pages that are still open past the end of the base are zeros, which its last part gives.
        self._overlay = _Overlay(self.onward, mask, mask.open_between(entry.size, size) if is_last else (), part.start)
        self._offset = part.start

    def _decode(self, decoder: IncrementalDecoder, pieces: list[memoryview]) -> None:
        try:
            for piece in pieces:
                for event in decoder.feed(piece):
                    if not isinstance(event, Blocks):
                        self._take_header(event)
                    elif self._overlay:
                        self._overlay.write(event.offset, event.view)
        except FormatError as error:
            self._decoder = None
            self._found(f"{shown(self._entry.manifest_path)}: {error}")

    def _take_header(self, header: IncrementalHeader) -> None:
        """Close the pages that an incremental file gives: its blocks, and as zeros all others past its truncation."""
        open_pages, kept_pages = self._combination.open_pages, header.truncation_blocks
        pages = open_pages.settle_pages(self._number, header.result_blocks)
        if kept_pages >= pages and not header.blocks:
            return
        mask = open_pages.get(self._number)
        rest = mask.without(header.blocks)
        if (still_open := rest.closed_from(kept_pages)) == mask:
            return
        if self._present is not None and not self._entry.is_sparse:
            path, runs = whole_path(self._entry.manifest_path), runs_of(header.blocks)
            self.onward.tell(Upcoming([Piece(path, at * PAGE_BYTES, (end - at) * PAGE_BYTES) for at, end in runs]))
        entry, size = replace(as_whole_file(self._entry), is_partial=True), pages * PAGE_BYTES
        if not self._exists(entry):
            self.onward.open(Entry(entry.archive, entry.kind, entry.path, 0, entry.mode, is_partial=True))
            self.onward.close()
        self.onward.open(replace(entry, size=size, keep_bytes=size))
        self._overlay = _Overlay(self.onward, mask, rest.open_between(kept_pages * PAGE_BYTES, size), 0)
        open_pages.put(self._number, still_open)

    def _exists(self, entry: Entry) -> bool:
        """Whether the target has the file, from a newer backup or from before this run."""
        if self._combination.open_pages.is_begun(self._number):
            return True
        if self._present is None:
            return False
        # Until it has cleared the directory, the target may still give up some of the files.
        self.context.wait(Roots)
        return entry.manifest_path in self._present


class _Overlay:
    """Writes to a patch that is open in the sink: the bytes that lie in open pages, and last the stretches of zeros."""

    def __init__(self, sink: FileSink, mask: PageMask, zeros: Iterable[tuple[int, int]], offset: int) -> None:
        self._sink = sink
        self._mask = mask
        self._zeros = zeros
        self._offset = offset

    def write(self, offset: int, view: memoryview) -> None:
        for start, end in self._mask.open_between(offset, offset + len(view)):
            self._move_to(start, end)
            self._sink.write([view[start - offset : end - offset]])

    def close(self) -> None:
        for start, end in self._zeros:
            self._move_to(start, end)
            write_zeros(self._sink, end - start)
        self._sink.close()

    def _move_to(self, start: int, end: int) -> None:
        if start != self._offset:
            self._sink.seek(start)
        self._offset = end
