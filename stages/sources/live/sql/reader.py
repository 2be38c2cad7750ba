"""Turns pieces of files into short statements, and their answers back into a stream."""

import errno
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import tee

from bbpipe.formats.map.tables import HASH_BYTES
from bbpipe.pgformats.errors import shown
from bbpipe.pgformats.relations import PAGE_BYTES, parse_relation_path
from bbpipe.pipeline.reads import Piece, Unreadable
from bbpipe.server.file_reads import Chunk, judging_answer
from bbpipe.server.page_hashes import read_difference
from bbpipe.stages.comparing.audit import HEAD_BYTES, DifferingPage
from bbpipe.stages.sources.live.files import GROWTH_BYTES, Compared, FileReader, KnownPages, WholeFile
from bbpipe.stages.sources.live.sql.comparer import Comparer
from bbpipe.stages.sources.live.sql.links import ServerLink

CHUNK_BYTES = 128 << 10
"""The server copies a chunk three times, which is cheap only while it stays in the CPU's cache."""
_CHUNK_PAGES = CHUNK_BYTES // PAGE_BYTES
STATEMENTS_AHEAD = 4
"""A long statement would hold back vacuum, and a standby's recovery. So several short ones wait at the server."""


class SqlReader(FileReader):
    """Reads files through a link to the server, and keeps up to `window_bytes` asked for ahead of the caller."""

    def __init__(self, link: ServerLink, window_bytes: int, comparer: Comparer | None = None) -> None:
        self._link = link
        self._comparer = comparer
        self._statement_bytes = max(PAGE_BYTES, window_bytes // STATEMENTS_AHEAD // PAGE_BYTES * PAGE_BYTES)
        self._statements: deque[deque[Chunk]] = deque()
        """For each statement that has been sent, the chunks that are still unanswered."""

    def stream(self, pieces: Iterator[Piece], *, checks_pages: bool) -> Iterator[memoryview | Unreadable]:
        if comparer := self._comparer:
            chunks: Iterator[Chunk] = map(comparer.with_hashes, self._chunks(comparer.foreseeing(pieces), checks_pages))
        else:
            chunks = self._chunks(pieces, checks_pages)
        for chunk, content in self._answers(chunks):
            if comparer:
                answer, content = content, comparer.completed(chunk, content)
                self.spared_bytes += len(content or b"") - len(answer or b"")
            if content is None:
                yield Unreadable(chunk.length, f"{shown(chunk.path)} is gone from the server", errno.ENOENT)
                continue
            if content:
                yield content
            if missing_bytes := chunk.length - len(content):
                yield Unreadable(missing_bytes, f"{shown(chunk.path)} on the server has become shorter", 0)

    def compare(self, wanted: Iterator[KnownPages], seed: int) -> Iterator[Compared]:
        """The server does the hashing, with the seed that its link's query has."""
        to_ask, to_compare = tee(wanted)
        answers = self._answers(chunk for pages in to_ask for chunk in _chunks_with_hashes(pages))
        for path, blocks, _ in to_compare:
            found = Compared()
            for first in blocks[::_CHUNK_PAGES]:
                chunk, answer = next(answers)
                # What follows a gap is left to the second pass.
                if answer is not None and first == blocks.start + found.read_pages:
                    with judging_answer(path):
                        length, heads = read_difference(answer, HEAD_BYTES, chunk.length)
                    whole = sorted(start for start in heads if start + PAGE_BYTES <= length)
                    found.differing += [DifferingPage(first + at // PAGE_BYTES, bytes(heads[at])) for at in whole]
                    found.read_pages += length // PAGE_BYTES
                    found.received_bytes += len(answer)
            yield found
        assert next(answers, None) is None

    def _answers(self, chunks: Iterator[Chunk]) -> Iterator[tuple[Chunk, memoryview | None]]:
        statements, upcoming = self._statements, self._grouped(chunks)
        while True:
            while len(statements) < STATEMENTS_AHEAD and (statement := next(upcoming, None)):
                statements.append(deque(statement))
                self._link.ask(statement)
            if not statements:
                return
            unanswered = statements[0]
            while unanswered:
                content = self._answer(unanswered[0])
                yield unanswered.popleft(), content
            statements.popleft()

    def _answer(self, chunk: Chunk) -> memoryview | None:
        return self._link.answer(chunk)

    def _go_on_with(self, link: ServerLink) -> None:
        """Change to another link, and ask it for all that the old one has not answered."""
        self._link = link
        for unanswered in filter(None, self._statements):
            link.ask(list(unanswered))

    def _chunks(self, pieces: Iterator[Piece], checks_pages: bool) -> Iterator[Chunk]:
        step, name, needs_digest = min(CHUNK_BYTES, self._statement_bytes), b"", True
        for piece in pieces:
            if isinstance(piece, WholeFile):
                yield Chunk(piece.name, 0, piece.length, spare_bytes=GROWTH_BYTES)
                continue
            if piece.name != name:
                name, needs_digest = piece.name, not (checks_pages and parse_relation_path(piece.name))
            end = piece.offset + piece.length
            for offset in range(piece.offset, end, step):
                length = min(step, end - offset)
                yield Chunk(name, offset, length, needs_digest or bool(length % PAGE_BYTES))

    def _grouped(self, chunks: Iterable[Chunk]) -> Iterator[list[Chunk]]:
        statement, total_bytes = [], 0
        for chunk in chunks:
            statement.append(chunk)
            total_bytes += max(PAGE_BYTES, chunk.likely_bytes)
            if total_bytes >= self._statement_bytes:
                yield statement
                statement, total_bytes = [], 0
        if statement:
            yield statement


def _chunks_with_hashes(pages: KnownPages) -> Iterator[Chunk]:
    for index in range(0, len(pages.blocks), _CHUNK_PAGES):
        blocks, hashes = pages.blocks[index:][:_CHUNK_PAGES], pages.hashes[index * HASH_BYTES :]
        offset, length = blocks.start * PAGE_BYTES, len(blocks) * PAGE_BYTES
        yield Chunk(pages.path, offset, length, hashes=hashes[: len(blocks) * HASH_BYTES], shown_bytes=HEAD_BYTES)
