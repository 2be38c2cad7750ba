"""Unpacks some of an archive's frames, and hands out the tar's bytes by their offsets."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator

from bbpipe.formats.compression import Decompressor
from bbpipe.formats.frames import Compression
from bbpipe.formats.map.reader import MappedFrame
from bbpipe.pgformats.errors import FormatError

_ZEROS_BYTES = 1 << 20


class TarCursor:
    """It only moves forward. `take` gives the next so many stored bytes, which are those of the frames, in order.

    Damage costs only the rest of its frame, in the place of which come zeros.
    """

    def __init__(
        self,
        frames: Iterable[MappedFrame],
        compression: Compression | None,
        take: Callable[[int], Iterator[memoryview]],
    ) -> None:
        self._compression = compression
        self._take = take
        self._views = self._unpacked(frames)
        self._start, self._view = 0, memoryview(b"")
        self.cause: str | None = None
        """Why the last view has zeros in the place of the tar's bytes, if it has."""
        self.causes: list[str] = []
        """What was wrong with each damaged frame so far."""

    def at(self, offset: int, most_bytes: int) -> memoryview:
        """At least one byte from this offset on, which must lie in a frame. The view lasts until the next call."""
        while (skipped := offset - self._start) >= len(self._view):
            self._start, self._view = next(self._views)
        assert skipped >= 0
        return self._view[skipped : skipped + most_bytes]

    def finish(self) -> None:
        """Take the rest of the frames' stored bytes."""
        deque(self._views, maxlen=0)

    def _unpacked(self, frames: Iterable[MappedFrame]) -> Iterator[tuple[int, memoryview]]:
        decompressor = None
        for frame in frames:
            offset, end = frame.tar_offset, frame.tar_offset + frame.tar_bytes
            chunks, self.cause = self._take(frame.stored_bytes), None
            if self._compression:
                decompressor = decompressor or Decompressor(self._compression, span=True)
            try:
                for view in _decompressed(chunks, decompressor) if decompressor else chunks:
                    if offset + len(view) > end:
                        raise FormatError("a frame is longer than the map says")
                    yield offset, view
                    offset += len(view)
                if offset < end:
                    raise FormatError("a frame is shorter than the map says")
            except FormatError as error:
                decompressor, self.cause = None, str(error)
                self.causes.append(self.cause)
                deque(chunks, maxlen=0)
                for start in range(offset, end, _ZEROS_BYTES):
                    yield start, memoryview(bytes(min(_ZEROS_BYTES, end - start)))


def _decompressed(chunks: Iterator[memoryview], decompressor: Decompressor) -> Iterator[memoryview]:
    for chunk in chunks:
        yield from (memoryview(output) for output in decompressor.feed(chunk))
    decompressor.finish()
