"""A local folder, read with direct I/O."""

import fcntl
import os
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from pipeline.context import TICK_SECONDS, Context
from pipeline.engines import Engine, Transfer, open_engine
from pipeline.errors import RunError, os_failure, os_problem
from pipeline.memory import PAGE_BYTES, private_memory, round_up
from stages.facts import IoMode
from stages.storage.base import Item, Piece, ReadSettings, Store, Unreadable

SLICE_BYTES = 512 << 10
"""A large read is handed on in slices, so that each is still in the cache when it is copied."""


class Folder(Store):
    def __init__(self, location: str) -> None:
        self.location = location
        self.path = os.fsencode(location)

    def items(self) -> dict[bytes, Item]:
        files = (entry for entry in self._entries() if entry.is_file())
        return {entry.name: Item(entry.stat().st_size, entry.stat().st_mtime) for entry in files}

    def folders(self) -> list[Store]:
        return [Folder(os.fsdecode(entry.path)) for entry in self._entries() if entry.is_dir(follow_symlinks=False)]

    def parent(self) -> Store:
        return Folder(os.path.dirname(self.location))

    def read(self, piece: Piece) -> bytes:
        path = os.path.join(self.path, piece.name)
        try:
            with open(path, "rb") as file:
                file.seek(piece.offset)
                return file.read(piece.length)
        except OSError as error:
            raise os_failure("read", path, error) from None

    def remove(self, names: Sequence[bytes]) -> None:
        try:
            for name in names:
                os.unlink(path := os.path.join(self.path, name))
                fd = os.open(os.path.dirname(path), os.O_RDONLY)
                os.fsync(fd)
                os.close(fd)
        except OSError as error:
            raise os_failure("remove", error.filename or self.path, error) from None

    def stream(
        self, pieces: Iterator[Piece], settings: ReadSettings, context: Context
    ) -> Iterator[memoryview | Unreadable]:
        return _ReadAhead(self.path, settings, context).stream(pieces)

    def _entries(self) -> list[os.DirEntry[bytes]]:
        try:
            with os.scandir(self.path) as entries:
                return list(entries)
        except OSError as error:
            raise os_failure("read", self.path, error) from None


@dataclass(slots=True)
class _Read:
    piece: Piece
    fd: int
    """Or minus the error number of the open."""
    is_last: bool
    start: int = 0
    transfer: "Transfer[_Read] | None" = None
    done: bool = False


class _ReadAhead:
    """Keeps reads in flight across files, into one buffer that is used in a circle."""

    def __init__(self, root: bytes, settings: ReadSettings, context: Context) -> None:
        self._root = root
        self._settings = settings
        self._context = context
        self._engine: Engine[_Read] = open_engine(settings.engine, settings.queue_depth, context.notice)
        self._buffer = private_memory(max(settings.memory_bytes, 2 * settings.read_bytes))
        self._reads: deque[_Read] = deque()
        self._next_start = 0
        self._buffered = settings.direct == "off"
        context.post(IoMode(self._engine.name, direct=not self._buffered, writes=False))

    def stream(self, pieces: Iterator[Piece]) -> Iterator[memoryview | Unreadable]:
        try:
            for read in self._split(pieces):
                while not self._start(read):
                    yield from self._finish_oldest()
            while self._reads:
                yield from self._finish_oldest()
        finally:
            self._engine.abandon()

    def _split(self, pieces: Iterator[Piece]) -> Iterator[_Read]:
        step = self._settings.read_bytes
        for piece in pieces:
            offset, end = piece.offset, piece.offset + piece.length
            fd = self._open(piece.name) if piece.length else 0
            while offset < end:
                stop = min(end, offset - offset % step + step)
                yield _Read(Piece(piece.name, offset, stop - offset), fd, stop == end)
                offset = stop

    def _open(self, name: bytes) -> int:
        try:
            fd = os.open(os.path.join(self._root, name), os.O_RDONLY | os.O_CLOEXEC)
        except OSError as error:
            return -(error.errno or 1)
        if self._settings.direct != "off":
            try:
                fcntl.fcntl(fd, fcntl.F_SETFL, os.O_DIRECT)
            except OSError:
                self._give_up_direct()
        return fd

    def _give_up_direct(self) -> None:
        cause = f"the filesystem of {os.fsdecode(self._root)} does not support direct I/O"
        if self._settings.direct == "on":
            raise RunError(cause, 'set io.direct = "auto"')
        if not self._buffered:
            self._buffered = True
            self._context.notice(f"{cause}; reading through the page cache instead")
            self._context.post(IoMode(self._engine.name, direct=False, writes=False))

    def _start(self, read: _Read) -> bool:
        """False if there is no room yet."""
        skipped = read.piece.offset % PAGE_BYTES
        length, start = round_up(skipped + read.piece.length), self._next_start
        if start + length > len(self._buffer):
            start = 0
        if self._reads:
            oldest = self._reads[0].start
            wraps = start < self._next_start
            overtakes = (oldest >= self._next_start and wraps) or start <= oldest < start + length
            if overtakes or len(self._reads) >= self._engine.depth:
                return False
        read.start, read.done, self._next_start = start, read.fd < 0, start + length
        if not read.done:
            view = self._buffer[start : start + length]
            read.transfer = Transfer(False, read.fd, view, read.piece.offset - skipped, read)
            self._engine.start(read.transfer)
        self._reads.append(read)
        return True

    def _finish_oldest(self) -> Iterator[memoryview | Unreadable]:
        read = self._reads[0]
        with self._context.timed(self._context.starved):
            self._reap(0)
            while not read.done:
                self._context.check()
                self._reap(TICK_SECONDS)
        piece, transfer = read.piece, read.transfer
        first, path = piece.offset % PAGE_BYTES, os.path.join(self._root, piece.name)
        if transfer is None or transfer.error:
            number = transfer.error if transfer else -read.fd
            yield Unreadable(piece.length, os_problem("read", path, OSError(number, os.strerror(number))).message)
        elif transfer.done_bytes < first + piece.length:
            yield Unreadable(piece.length, f"{os.fsdecode(path)} has become shorter")
        else:
            view = transfer.view[first : first + piece.length]
            for start in range(0, piece.length, SLICE_BYTES):
                yield view[start : start + SLICE_BYTES]
        self._reads.popleft()
        if read.fd >= 0:
            if self._buffered:
                with suppress(OSError):
                    os.posix_fadvise(read.fd, piece.offset, piece.length, os.POSIX_FADV_DONTNEED)
            if read.is_last:
                os.close(read.fd)

    def _reap(self, timeout_seconds: float) -> None:
        for transfer in self._engine.reap(timeout_seconds):
            transfer.tag.done = True
