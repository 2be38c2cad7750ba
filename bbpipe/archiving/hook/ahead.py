"""Unpacks an archive's objects into nameless files, and reads ahead the segments that recovery will want next.

A file in pg_wal is delivered by a link, which is fastest. So segments are read ahead into pg_wal while its volume has
room to spare, and otherwise into memory.
"""

import errno
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from io import BufferedRandom

from bbpipe.archiving.hook.room import SpareRoom
from bbpipe.pgformats.wal import segment_after
from bbpipe.pipeline._native import memory_file
from bbpipe.pipeline.errors import BbpipeError
from bbpipe.pipeline.files import open_nameless, opened
from bbpipe.repository.stores.base import AbsentError
from bbpipe.repository.wal.archive import WalArchive
from bbpipe.repository.wal.intake import parallel_segments

FIRST_SEGMENTS_AHEAD = 4
LOOK_SECONDS = 0.1
"""How often the volume's free space is looked at. The server can fill it without asking for any WAL."""
_FULL = (errno.ENOSPC, errno.EDQUOT)


class _SegmentRead:
    """The reading of one segment, into `folder` or, without one, into memory."""

    def __init__(self, pool: ThreadPoolExecutor, pieces: Iterator[bytes], folder: str | None) -> None:
        self.is_on_volume = folder is not None
        self._is_dropped = False
        self.future = pool.submit(_unpack, pieces, folder, lambda: self._is_dropped)

    def drop(self) -> None:
        """Give its room back, now or at its next write."""
        self._is_dropped = True
        self.future.cancel()
        self.future.add_done_callback(_close_result)


class ReaderAhead:
    def __init__(self, archive: WalArchive, parallel: int | None) -> None:
        self._archive = archive
        self._parallel = parallel
        self._pool: ThreadPoolExecutor | None = None
        self._room: SpareRoom | None = None
        self._ahead: dict[str, _SegmentRead] = {}
        """The reads of complete segments, which never change. One that found nothing is repeated at its call."""
        self._reach = FIRST_SEGMENTS_AHEAD
        """How many segments to read ahead after the next one that is found."""
        self._lock = threading.RLock()
        self._closed = threading.Event()

    def segment(self, name: str, folder: str) -> BufferedRandom | None:
        """The segment, if the archive has all of it."""
        if file := self._take_if_read_ahead(name) or self.if_stored(name, folder):
            self._work_ahead(name, size_of(file), folder)
        else:
            self._reach = 1
        return file

    def if_stored(self, name: str, folder: str) -> BufferedRandom | None:
        with suppress(AbsentError):
            return self.unpack(name, folder)
        return None

    def unpack(self, name: str, folder: str) -> BufferedRandom:
        try:
            return _unpack(self._archive.content(name), folder)
        except OSError as error:
            if not (error.errno in _FULL and self._leave_volume()):
                raise
        return _unpack(self._archive.content(name), folder)

    def close(self) -> None:
        self._closed.set()
        self._forget(lambda name, read: True)
        if self._pool:
            self._pool.shutdown(wait=False, cancel_futures=True)

    def _take_if_read_ahead(self, name: str) -> BufferedRandom | None:
        with self._lock:
            read = self._ahead.pop(name, None)
        if read:
            with suppress(BbpipeError, OSError):
                return read.future.result()
            self._forget(lambda name, read: True)
            self._reach = 1
        return None

    def _work_ahead(self, name: str, segment_bytes: int, folder: str) -> None:
        """Reach further with each segment that is there, so that a standby at the archive's end asks for few."""
        most = parallel_segments(self._parallel, segment_bytes)
        if not self._pool:
            self._pool = ThreadPoolExecutor(most, "fetch")
            threading.Thread(target=self._watch_volume, name="room").start()
        if not (self._room and self._room.folder == folder):
            self._forget(lambda name, read: True)
            self._room = SpareRoom(folder, segment_bytes)
        names = [segment_after(name, segment_bytes, count) for count in range(1, most + 1)]
        with self._lock:
            self._forget(lambda name, read: name not in names)
            self._begin([each for each in names[: self._reach] if each not in self._ahead], self._pool, self._room)
        self._reach = min(2 * self._reach, most)

    def _begin(self, names: list[str], pool: ThreadPoolExecutor, room: SpareRoom) -> None:
        """Begin to read as many as there is room for."""
        unwritten = sum(read.is_on_volume and not read.future.done() for read in self._ahead.values())
        fitting = room.segments_on_volume() - unwritten
        for number, name in enumerate(names):
            is_on_volume = number < fitting
            in_memory = sum(not read.is_on_volume for read in self._ahead.values())
            if is_on_volume or in_memory < room.segments_in_memory:
                self._ahead[name] = _SegmentRead(
                    pool, self._archive.content(name), room.folder if is_on_volume else None
                )

    def _watch_volume(self) -> None:
        while not self._closed.wait(LOOK_SECONDS):
            with self._lock:
                reads = [read for read in self._ahead.values() if read.is_on_volume]
            if any(_has_met_full_volume(read.future) for read in reads):
                self._leave_volume()
            elif reads and self._room and self._room.is_short:
                self._forget(lambda name, read: read.is_on_volume)

    def _leave_volume(self) -> bool:
        """For a volume that is full though its free space did not show it. Return whether any room was given back."""
        if not (self._room and self._room.may_use_volume):
            return False
        self._room.may_use_volume = False
        wait([read.future for read in self._forget(lambda name, read: read.is_on_volume)], timeout=1)
        return True

    def _forget(self, is_meant: Callable[[str, _SegmentRead], bool]) -> list[_SegmentRead]:
        with self._lock:
            reads = [self._ahead.pop(name) for name, read in list(self._ahead.items()) if is_meant(name, read)]
        for read in reads:
            read.drop()
        return reads


def _unpack(
    pieces: Iterator[bytes], folder: str | None, is_dropped: Callable[[], bool] = lambda: False
) -> BufferedRandom:
    with ExitStack() as unless_done:
        # An absent or damaged object raises here, before a file is opened.
        file = unless_done.enter_context(new_file(folder, next(pieces, b"")))
        for piece in pieces:
            if is_dropped():
                raise CancelledError
            file.write(piece)
        file.flush()
        unless_done.pop_all()
    return file


def _has_met_full_volume(future: Future[BufferedRandom]) -> bool:
    error = future.done() and not future.cancelled() and future.exception()
    return isinstance(error, OSError) and error.errno in _FULL


def _close_result(future: Future[BufferedRandom]) -> None:
    if not (future.cancelled() or future.exception()):
        future.result().close()


def new_file(folder: str | None, content: bytes) -> BufferedRandom:
    """A nameless file in `folder`. It is in memory if there is no folder, or its filesystem has no such files."""
    fd = None if folder is None else open_nameless(os.fsencode(folder))
    file = open(memory_file() if fd is None else fd, "r+b")  # noqa: SIM115
    file.write(content)
    file.flush()
    return file


def size_of(file: BufferedRandom) -> int:
    return os.fstat(file.fileno()).st_size


def deliver(file: BufferedRandom, path: str) -> None:
    """Give the file the name `path`. It needs no sync, since the server syncs a file that it keeps."""
    with suppress(FileNotFoundError):
        os.unlink(path)
    try:
        with opened(os.fsencode(os.path.dirname(path))) as folder:
            os.link(f"/proc/self/fd/{file.fileno()}", os.path.basename(path), dst_dir_fd=folder)
    except OSError:
        # The file is in memory, or on another filesystem.
        file.seek(0)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as copy:
            shutil.copyfileobj(file, copy)
