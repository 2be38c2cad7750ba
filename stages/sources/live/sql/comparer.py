"""Lets a reader ask the server only for the pages that the target directory does not hold."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from bbpipe.pgformats.relations import PAGE_BYTES
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.quantities import MIB
from bbpipe.pipeline.reads import Piece
from bbpipe.server.file_reads import Chunk, judging_answer
from bbpipe.server.page_hashes import PageHash, apply_difference
from bbpipe.workdir.delta.own_pages import LentPages, OwnPages

FORESIGHT_BYTES = 4 * MIB


@dataclass(frozen=True)
class Comparing:
    """What the planner gives the lanes' readers."""

    own_pages: Callable[[Context], OwnPages]
    page_hash: PageHash
    lent: LentPages = field(default_factory=LentPages)
    """Where the lane's `Delta` filter finds the pages that the chunk on its way was compared with."""


class Comparer:
    """Sends the hashes of the directory's pages with each chunk, and lays the server's answer over those pages.

    Each chunk passes `with_hashes` before it is asked for, and `completed` once it is answered, both in the same order.
    """

    def __init__(self, comparing: Comparing, context: Context) -> None:
        self._own = comparing.own_pages(context)
        self._lent = comparing.lent
        self._page_hash = comparing.page_hash
        self._held: deque[memoryview] = deque()
        """The directory's pages for each chunk that is unanswered."""

    def foreseeing(self, pieces: Iterator[Piece]) -> Iterator[Piece]:
        """Yield the same pieces, each some time after the disk has been asked for the directory's pages of it."""
        waiting, waiting_bytes = deque[Piece](), 0
        for piece in pieces:
            self._own.expect([piece])
            waiting.append(piece)
            waiting_bytes += max(PAGE_BYTES, piece.length)
            while waiting_bytes - max(PAGE_BYTES, waiting[0].length) >= FORESIGHT_BYTES:
                waiting_bytes -= max(PAGE_BYTES, waiting[0].length)
                yield waiting.popleft()
        yield from waiting

    def with_hashes(self, chunk: Chunk) -> Chunk:
        pages, end = bytearray(), chunk.offset + chunk.length
        while len(pages) < chunk.length and (view := self._own.at(chunk.path, chunk.offset + len(pages), end)):
            pages += view[: chunk.length - len(pages)]
        own = memoryview(pages)
        self._held.append(own)
        if not (whole_pages := _whole_pages(own)):
            return chunk
        # A page's checksum would not show that another page was lost from the answer.
        return replace(chunk, hashes=self._page_hash.of_pages(whole_pages), needs_digest=True)

    def completed(self, chunk: Chunk, answer: memoryview | None) -> memoryview | None:
        own = self._held.popleft()
        self._lent.lend(chunk.path, chunk.offset, own)
        if answer is None or not chunk.hashes:
            return answer
        with judging_answer(chunk.path):
            return apply_difference(_whole_pages(own), answer, chunk.length)

    def close(self) -> None:
        self._own.close()


def _whole_pages(view: memoryview) -> memoryview:
    return view[: len(view) - len(view) % PAGE_BYTES]
