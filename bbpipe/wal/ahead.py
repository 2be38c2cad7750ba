"""Unpacks an archive's objects into nameless files, and reads ahead the segments that recovery will want next."""

import os
import shutil
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from io import BufferedRandom

from bbpipe.pgformats.wal import parse_segment_name, segment_name
from bbpipe.pipeline._native import memory_file
from bbpipe.pipeline.errors import BbpipeError
from bbpipe.pipeline.files import open_nameless, opened
from bbpipe.repository.stores.base import AbsentError
from bbpipe.repository.wal.archive import WalArchive
from bbpipe.repository.wal.intake import parallel_segments

FIRST_SEGMENTS_AHEAD = 4


class ReaderAhead:
    def __init__(self, archive: WalArchive, parallel: int | None) -> None:
        self._archive = archive
        self._parallel = parallel
        self._pool: ThreadPoolExecutor | None = None
        self._ahead: dict[str, Future[BufferedRandom]] = {}
        """The reads of complete segments, which never change. One that found nothing is repeated at its call."""
        self._reach = FIRST_SEGMENTS_AHEAD
        """How many segments to read ahead after the next one that is found."""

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
        pieces = self._archive.content(name)
        # An absent or damaged object raises here, before a file is opened.
        file = new_file(folder, next(pieces, b""))
        file.writelines(pieces)
        file.flush()
        return file

    def close(self) -> None:
        self._ahead.clear()
        if self._pool:
            self._pool.shutdown(wait=False, cancel_futures=True)

    def _take_if_read_ahead(self, name: str) -> BufferedRandom | None:
        if future := self._ahead.pop(name, None):
            with suppress(BbpipeError, OSError):
                return future.result()
            # The files that were read ahead may be what has filled the disk.
            self._forget(list(self._ahead))
            self._reach = 1
        return None

    def _work_ahead(self, name: str, segment_bytes: int, folder: str) -> None:
        """Reach further with each segment that is there, so that a standby at the archive's end asks for few."""
        most = parallel_segments(self._parallel, segment_bytes)
        self._pool = self._pool or ThreadPoolExecutor(most, "fetch")
        start = parse_segment_name(name, segment_bytes)
        names = [
            segment_name(start.timeline, start.lsn + step * segment_bytes, segment_bytes) for step in range(1, most + 1)
        ]
        self._forget([each for each in self._ahead if each not in names])
        for each in names[: self._reach]:
            if each not in self._ahead:
                self._ahead[each] = self._pool.submit(self.unpack, each, folder)
        self._reach = min(2 * self._reach, most)

    def _forget(self, names: list[str]) -> None:
        for name in names:
            self._ahead.pop(name).cancel()


def new_file(folder: str, content: bytes) -> BufferedRandom:
    """A nameless file in `folder` or, where the filesystem has no such files, in memory."""
    fd = open_nameless(os.fsencode(folder))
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
