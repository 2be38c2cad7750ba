"""The filter that turns one backup of a chain into the finished files whose bases it has."""

from bisect import bisect_left
from collections.abc import Container

from msgspec.structs import replace

from bbpipe.contracts.sink import FileSink, Filter, put_file, write_summed
from bbpipe.pgformats.archives import Entry
from bbpipe.pgformats.checksums import Checksum, new_checksum
from bbpipe.pgformats.label import LABEL_PATH
from bbpipe.pgformats.relations import PAGE_BYTES, is_incremental
from bbpipe.pipeline.context import Context
from bbpipe.stages.filters.pack import resized
from bbpipe.stages.sources.stored.chain.fetcher import PatchFetcher
from bbpipe.stages.sources.stored.chain.overlay import HELD, OPEN, Overlay
from bbpipe.stages.sources.stored.chain.overlays import Overlays
from bbpipe.stages.sources.stored.chain.result import Result

_ZEROS = memoryview(bytes(1 << 20))


class Combine(Filter):
    """Passes on the newest backup's whole files, and each base with the newer backups' pages laid over it.

    So each byte of the result is given once, and a file's bytes in their order. Files that are `kept` are dropped.
    """

    def __init__(
        self,
        onward: FileSink,
        context: Context,
        *,
        overlays: Overlays,
        result: Result,
        backup: int,
        kept: Container[bytes] = (),
    ) -> None:
        super().__init__(onward, context)
        self._overlays = overlays
        self._combination = overlays.combination
        self._result = result
        self._backup = backup
        self._kept = kept
        self._entry: Entry | None = None
        """The file that is open in the onward sink."""
        self._laying: _Laying | None = None
        self._sum: tuple[int, Checksum] | None = None
        """The number and the checksum of that file, if it needs a new one."""

    def add(self, entry: Entry) -> None:
        if self._backup == self._combination.newest:
            self.onward.add(entry)

    def open(self, entry: Entry) -> None:
        bases, path = self._combination.bases, entry.manifest_path
        if self._backup < bases.newest:
            if (number := bases.based_number(self._backup, path)) is not None and path not in self._kept:
                self._open_base(self._combination.as_in_newest(entry), number)
        elif self._backup and path == LABEL_PATH:
            put_file(self.onward, entry.archive, entry.path, self._result.label, entry.mode)
        elif not (path in self._result.left_out or (self._backup and is_incremental(path))):
            lacks_checksum = self._result.lacks_checksum(self._backup, path) and path in bases.numbering.paths
            self._pass(entry, bases.numbering.paths.number(path) if lacks_checksum else None)

    def write(self, pieces: list[memoryview]) -> None:
        if self._laying:
            self._laying.write(pieces)
        elif self._sum:
            write_summed(self.onward, pieces, self._sum[1])
        elif self._entry:
            self.onward.write(pieces)

    def seek(self, offset: int) -> None:
        if self._laying:
            self._laying.seek(offset)
        elif self._entry:
            self.onward.seek(offset)

    def close(self) -> None:
        if self._laying:
            self._laying.close()
        if self._entry:
            self.onward.close()
            if self._sum:
                self._result.add(self._sum[0], self._entry, self._sum[1].digest())
        self._entry = self._laying = self._sum = None

    def _pass(self, entry: Entry, summed_number: int | None) -> None:
        self._entry = entry
        if summed_number is not None:
            self._sum = summed_number, new_checksum(self._result.algorithm)
        self.onward.open(entry)

    def _open_base(self, entry: Entry, number: int) -> None:
        path, base_part = entry.manifest_path, entry.part or range(entry.size)
        if not (overlay := self._overlays.take(self._backup, path, entry.size, base_part)):
            self._pass(entry, number if self._result.lacks_checksum(self._backup, path) else None)
            return
        self.context.meter.add_payload_bytes(max(0, len(overlay.part) - len(base_part)))
        if base_part.start and not overlay.part:
            return
        is_sparse, part = HELD in overlay.fates, overlay.part if entry.part else None
        self._pass(replace(resized(entry, overlay.size), part=part, is_sparse=is_sparse), None if is_sparse else number)
        self._laying = _Laying(overlay, self._overlays.fetcher, self.onward, self._sum[1] if self._sum else Checksum())


class _Laying:
    """Takes a base's bytes, which ascend but may have gaps, and writes the overlay's part to a sink."""

    def __init__(self, overlay: Overlay, fetcher: PatchFetcher, sink: FileSink, checksum: Checksum) -> None:
        self._overlay = overlay
        self._fetcher = fetcher
        self._sink = sink
        self._checksum = checksum
        self._places, self._next_place = overlay.places(), 0
        self._pages: dict[int, memoryview] = {}
        """Those that have been fetched and not yet written, by their offsets."""
        self._base_offset = self._done = overlay.part.start
        """`_done` is the sink's position. It passes the base's where that ends inside a page which a patch gives."""

    def write(self, pieces: list[memoryview]) -> None:
        for view in pieces:
            offset = self._base_offset
            self._base_offset += len(view)
            if offset < self._overlay.base_end:
                self._lay_over(offset, view[: self._overlay.base_end - offset])

    def seek(self, offset: int) -> None:
        self._fill(offset)
        if offset > self._done:
            self._move_to(offset)
        self._base_offset = offset

    def close(self) -> None:
        self._fill(self._overlay.part.stop)

    def _fill(self, stop: int) -> None:
        """Go on to `stop` without the base. What is due up to there is the patches', or zeros."""
        overlay = self._overlay
        if self._done >= stop:
            return
        first, end = ((at - overlay.part.start) // PAGE_BYTES for at in (self._done, min(stop, overlay.base_end)))
        assert self._done >= overlay.base_end or OPEN not in overlay.fates[first:end], "the base has left pages out"
        for start, run_stop in overlay.given_runs(self._done, stop):
            if start > self._done:
                self._move_to(start)
            for offset in range(start, run_stop, len(_ZEROS)):
                self._lay_over(offset, _ZEROS[: run_stop - offset])

    def _move_to(self, offset: int) -> None:
        self._sink.seek(offset)
        self._done = offset

    def _lay_over(self, offset: int, view: memoryview) -> None:
        """Write the view, with each page that a patch has in the place of its own."""
        end, batches, pages = offset + len(view), self._overlay.batches, self._pages
        while batches and batches[0].place < end:
            pages.update(self._fetcher.pages(batches.popleft()))
        first, self._next_place = self._next_place, bisect_left(self._places, end, self._next_place)
        pieces, done = [], self._done
        for place in self._places[first : self._next_place]:
            if done < place:
                pieces.append(view[done - offset : place - offset])
            pieces.append(pages.pop(place))
            done = place + PAGE_BYTES
        if done < end:
            pieces.append(view[done - offset :])
        self._done = max(done, end)
        write_summed(self._sink, pieces, self._checksum)
