"""Gives the pages that a target directory holds, to whoever compares them with a source's."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Generator, Iterable, Iterator

from bbpipe.pipeline.context import Context
from bbpipe.pipeline.read_ahead import ReadAhead
from bbpipe.pipeline.reads import Piece, ReadSettings, Unreadable
from bbpipe.workdir.delta.present import Present

NOTHING = memoryview(b"")


class OwnPages(ABC):
    """The target directory's pages. Paths are as a manifest gives them, and offsets lie at page boundaries."""

    @abstractmethod
    def at(self, path: bytes, offset: int, end: int) -> memoryview:
        """Some of the file's bytes from `offset` on, or none if there are none or they cannot be read.

        `end` says how far the caller may go on. The view lasts until the next call.
        """

    def expect(self, pieces: Iterable[Piece]) -> None:  # noqa: B027
        """These are likely to be asked for, in this order, after those that are expected already."""

    def close(self) -> None:  # noqa: B027
        pass


class DiskPages(OwnPages):
    """Reads ahead what is expected. A wrong guess costs only time."""

    def __init__(self, present: Present, settings: ReadSettings, context: Context) -> None:
        self._present = present
        self._settings = settings
        self._context = context
        self._unread: deque[Piece] = deque()
        self._flying: deque[Piece] = deque()
        """What has been asked of the disk, and not yet taken."""
        self._chunks: Generator[memoryview | Unreadable, None, None] | None = None
        self._taken, self._view = Piece(b"", 0, 0), NOTHING

    def expect(self, pieces: Iterable[Piece]) -> None:
        self._unread.extend(filter(None, map(self._clipped, pieces)))

    def at(self, path: bytes, offset: int, end: int) -> memoryview:
        if not (_holds(self._taken, path, offset) or self._schedule(path, offset, end)):
            return NOTHING
        while not _holds(self._taken, path, offset):
            self._take()
        return self._view[offset - self._taken.offset :]

    def close(self) -> None:
        if self._chunks:
            self._chunks.close()

    def _clipped(self, piece: Piece) -> Piece | None:
        length = min(piece.length, (self._present.size(piece.name) or 0) - piece.offset)
        return Piece(piece.name, piece.offset, length) if length > 0 else None

    def _schedule(self, path: bytes, offset: int, end: int) -> bool:
        """See that the page is being read, or is the next to be. Return False if it lies past the file's end."""
        if any(_holds(piece, path, offset) for piece in self._flying):
            return True
        if not (wanted := self._clipped(Piece(path, offset, end - offset))):
            return False
        while self._unread:
            if _holds(piece := self._unread.popleft(), path, offset):
                wanted = _rest(piece, offset - piece.offset)
                break
        self._unread.appendleft(wanted)
        return True

    def _take(self) -> None:
        self._chunks = self._chunks or ReadAhead(b"/", self._settings, self._context).stream(self._requests())
        chunk = next(self._chunks)
        piece = self._flying.popleft()
        if len(chunk) < piece.length:
            self._flying.appendleft(_rest(piece, len(chunk)))
        self._taken = Piece(piece.name, piece.offset, len(chunk))
        self._view = NOTHING if isinstance(chunk, Unreadable) else chunk

    def _requests(self) -> Iterator[Piece | None]:
        """Yield the expected pieces one read at a time, so that the rest of a piece can still be given up."""
        step = self._settings.read_bytes
        while True:
            if not self._unread:
                yield None
                continue
            piece = self._unread.popleft()
            length = min(piece.length, step - piece.offset % step)
            if length < piece.length:
                self._unread.appendleft(_rest(piece, length))
            self._flying.append(Piece(piece.name, piece.offset, length))
            yield Piece(self._present.location(piece.name), piece.offset, length)


class LentPages(OwnPages):
    """The pages that the source's reader has just compared, so that they need not be read from the disk again."""

    def __init__(self) -> None:
        self.lend(b"", 0, NOTHING)

    def lend(self, path: bytes, offset: int, pages: memoryview) -> None:
        self._piece, self._pages = Piece(path, offset, len(pages)), pages

    def at(self, path: bytes, offset: int, end: int) -> memoryview:
        return self._pages[offset - self._piece.offset :] if _holds(self._piece, path, offset) else NOTHING


def _holds(piece: Piece, path: bytes, offset: int) -> bool:
    return piece.name == path and piece.offset <= offset < piece.offset + piece.length


def _rest(piece: Piece, skipped_bytes: int) -> Piece:
    return Piece(piece.name, piece.offset + skipped_bytes, piece.length - skipped_bytes)
