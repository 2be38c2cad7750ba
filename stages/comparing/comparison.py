"""Holds pages against the hashes of the parent's chain."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress, count
from operator import ne

from bbpipe.formats.map.hashes import hashes_of
from bbpipe.pgformats.relations import PAGE_BYTES, SEGMENT_BLOCKS
from bbpipe.repository.chain_hashes import ChainHashes, KnownFile
from bbpipe.stages.comparing.audit import HEAD_BYTES, Audit, Audited, DifferingPage


@dataclass(frozen=True)
class PageComparison:
    """What the planner gives a source that is to compare."""

    chain: ChainHashes
    audit: Audit | None

    def known(self, path: bytes, size: int) -> KnownFile | None:
        """The chain's pages of a file that has this size now, or None if the file must be stored whole."""
        if size % PAGE_BYTES or size > SEGMENT_BLOCKS * PAGE_BYTES or not (file := self.chain.find(path)):
            return None
        pages = min(file.pages, size // PAGE_BYTES)
        return file._replace(pages=pages) if pages else None

    def examine(self, path: bytes, file: KnownFile, pages: Sequence[DifferingPage]) -> Audited:
        """`pages` are some that differ, in their order."""
        if not (self.audit and pages):
            return Audited()
        first = pages[0].block
        origins = self.chain.origins(file, range(first, pages[-1].block + 1))
        return self.audit.examine(path, pages, (origins[page.block - first] for page in pages))


def differing_pages(view: memoryview, first_block: int, hashes: bytes | memoryview, seed: int) -> list[DifferingPage]:
    """Those whole pages of the view which do not have the hash that `hashes` has in their place."""
    found, wanted = memoryview(hashes_of(view, seed)).cast("Q"), memoryview(hashes).cast("Q")
    assert len(found) <= len(wanted)
    return [
        DifferingPage(first_block + index, bytes(view[index * PAGE_BYTES :][:HEAD_BYTES]))
        for index in compress(count(), map(ne, found, wanted))
    ]
