"""Reads any range of the tar in an archive that has no map."""

from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate

from bbpipe.formats.frames import TAIL_BYTES, Compression, Span, decode_index, measure_index
from bbpipe.pgformats.errors import FormatError
from bbpipe.pipeline.caching import cached
from bbpipe.pipeline.quantities import MIB
from bbpipe.repository.stored_file import FIRST_READ_BYTES, StoredFile

NEAR_BYTES = 4 * MIB
"""To get this far in a compressed tar, reading on costs less than starting at a span."""
MOST_FIRST_READ_BYTES = 16 * MIB


class SeekableTar:
    """Reading on from the last read is cheap. It is for one thread at a time.

    A jump in a compressed archive decompresses all from the start of a span or, if it has none, of the archive.
    """

    def __init__(self, file: StoredFile, compression: Compression | None) -> None:
        self._file = file
        self._compression = compression
        self._following: Iterator[bytes] | None = None
        """What comes after `_held`."""
        self._held = bytearray()
        self._held_offset = 0

    @cached
    def spans(self) -> list[Span]:
        """Those in the index that earlier releases put at the end of a compressed archive."""
        file, compression = self._file, self._compression
        with suppress(FormatError):
            if compression and (index_bytes := measure_index(compression, file.tail(TAIL_BYTES))):
                return decode_index(compression, file.tail(index_bytes), file.size)
        return []

    @cached
    def _span_starts(self) -> list[int]:
        return list(accumulate((span.tar_bytes for span in self.spans[:-1]), initial=0))

    def span_start(self, offset: int) -> int:
        """Where in the tar the span with that offset starts. An archive without an index is a single one."""
        return self._span_starts[bisect_right(self._span_starts, offset) - 1]

    def read(self, offset: int, length: int) -> bytes:
        """It gives less where the tar ends."""
        following = self._approach(offset, length)
        # A generator that has raised would seem to have ended.
        self._following = None
        while True:
            passed_bytes = min(len(self._held), offset - self._held_offset)
            del self._held[:passed_bytes]
            self._held_offset += passed_bytes
            if self._held_offset + len(self._held) >= offset + length or (chunk := next(following, None)) is None:
                break
            self._held += chunk
        self._following = following
        return bytes(self._held[:length])

    def release(self) -> None:
        self._following, self._held = None, bytearray()

    def _approach(self, offset: int, length: int) -> Iterator[bytes]:
        """Go on from what is held, or start anew if that is nearer to `offset`."""
        following = self._following if self._held_offset <= offset else None
        reached = self._held_offset + len(self._held) if following else 0
        if not self._compression:
            if following and offset <= reached + FIRST_READ_BYTES:
                return following
            start, following = offset, self._file.chunks(offset, first_bytes=max(length, FIRST_READ_BYTES))
        elif offset > reached + NEAR_BYTES and (start := self.span_start(offset)) > reached:
            first, last = self.spans[self._span_starts.index(start)], self.spans[-1]
            first_bytes = min(first.stored_bytes, MOST_FIRST_READ_BYTES)
            chunks = self._file.chunks(first.offset, last.offset + last.stored_bytes, first_bytes)
            following = _decompressed(self._compression, chunks, is_span=True)
        elif following:
            return following
        else:
            start, following = 0, _decompressed(self._compression, self._file.chunks(), is_span=False)
        self._held, self._held_offset = bytearray(), start
        return following


def _decompressed(compression: Compression, chunks: Iterator[bytes], *, is_span: bool) -> Iterator[bytes]:
    from bbpipe.formats.compression import Decompressor

    decompressor = Decompressor(compression, span=is_span)
    for chunk in chunks:
        yield from decompressor.feed(memoryview(chunk))
    decompressor.finish()
