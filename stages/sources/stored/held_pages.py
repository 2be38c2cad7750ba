"""Finds, for a delta, which pages of a stored backup the directory holds already, by the hashes in the maps."""

from collections import defaultdict
from collections.abc import Iterator

from bbpipe.formats.map.hashes import PageHasher, hashes_of
from bbpipe.formats.map.tables import HASH_BYTES
from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.relations import PAGE_BYTES
from bbpipe.pipeline._native import differing_runs
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.reads import Piece
from bbpipe.stages.sources.stored.chain.overlay import Overlay
from bbpipe.workdir.delta.own_pages import OwnPages


class HeldPages:
    """One reader's. Each call reads its piece of the directory once, from its start."""

    def __init__(self, own: OwnPages, context: Context) -> None:
        self.own = own
        self._context = context
        self._hashers: dict[int, PageHasher] = {}

    def differing(self, piece: Piece, seed: int, hashes: bytes) -> Iterator[tuple[int, int]]:
        """The stretches of the piece, as offsets in its file, whose pages do not have these hashes."""
        own = b"".join([hashes_of(view, seed) for _, view in self._views(piece)])
        for run in differing_runs(hashes, own, HASH_BYTES):
            start, stop = (piece.offset + at // HASH_BYTES * PAGE_BYTES for at in run)
            yield start, stop

    def mark(self, piece: Piece, overlay: Overlay, seed: int, base_hashes: bytes) -> None:
        """Tell the overlay of each page that the directory holds, whether that is the base's or a patch's."""
        wanted = self._patched_hashes(overlay)
        for start, stop in overlay.base_runs():
            for page in range(start // PAGE_BYTES, stop // PAGE_BYTES):
                at = (page - overlay.first_page) * HASH_BYTES
                wanted[page] = seed, base_hashes[at : at + HASH_BYTES]
        # Each backup may have another seed, so the directory's pages are sorted by that.
        pages_by_seed = defaultdict[int, list[int]](list)
        for offset, view in self._views(piece):
            views = defaultdict[int, list[memoryview]](list)
            for page, at in enumerate(range(0, len(view), PAGE_BYTES), offset // PAGE_BYTES):
                if known := wanted.get(page):
                    pages_by_seed[known[0]].append(page)
                    views[known[0]].append(view[at : at + PAGE_BYTES])
            for each, pieces in views.items():
                self._hasher(each).update(pieces)
        for each, pages in pages_by_seed.items():
            hashes = self._hasher(each).take()
            for number, page in enumerate(pages):
                if hashes.startswith(wanted[page][1], number * HASH_BYTES):
                    overlay.hold(page)
        overlay.drop_held()

    def _patched_hashes(self, overlay: Overlay) -> dict[int, tuple[int, bytes]]:
        """The seed and the hash of each page that a patch with hashes gives, by its number."""
        wanted = {}
        for patch, indexes in overlay.sources:
            if (seed := patch.layer.seed) is None:
                continue
            try:
                hashes = patch.layer.hashes(patch, range(indexes[0], indexes[-1] + 1), self._context)
            except FormatError:
                # The damage is reported when the pages are fetched.
                continue
            for index in indexes:
                at = (index - indexes[0]) * HASH_BYTES
                wanted[patch.header.blocks[index]] = seed, hashes[at : at + HASH_BYTES]
        return wanted

    def _hasher(self, seed: int) -> PageHasher:
        if seed not in self._hashers:
            self._hashers[seed] = PageHasher(seed)
        return self._hashers[seed]

    def _views(self, piece: Piece) -> Iterator[tuple[int, memoryview]]:
        """The directory's whole pages in the piece, up to the first that it lacks, with their offsets."""
        offset, end = piece.offset, piece.offset + piece.length
        while offset < end:
            view = self.own.at(piece.name, offset, end)[: end - offset]
            if not (length := len(view) - len(view) % PAGE_BYTES):
                return
            yield offset, view[:length]
            offset += length
