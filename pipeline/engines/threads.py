"""The thread-pool engine, for hosts that deny io_uring."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import Empty, SimpleQueue

from bbpipe.pipeline.engines.base import Engine, Tag

MAX_THREADS = 64


class ThreadEngine(Engine[Tag]):
    name = "threads"

    def __init__(self, depth: int, threads: int | None) -> None:
        super().__init__(min(depth, MAX_THREADS))
        self._pool = ThreadPoolExecutor(threads or self.depth, "io")
        self._completions: SimpleQueue[tuple[int, int]] = SimpleQueue()

    def _queue(self, is_write: bool, fd: int, view: memoryview, offset: int, token: int) -> None:
        self._pool.submit(self._transfer, is_write, fd, view, offset, token)

    def _transfer(self, is_write: bool, fd: int, view: memoryview, offset: int, token: int) -> None:
        try:
            result = os.pwrite(fd, view, offset) if is_write else os.preadv(fd, [view], offset)
        except OSError as error:
            result = -(error.errno or errno.EIO)
        self._completions.put((token, result))

    def _collect(self, timeout_seconds: float) -> list[tuple[int, int]]:
        completions = []
        with suppress(Empty):
            completions.append(self._completions.get(timeout=timeout_seconds))
            while True:
                completions.append(self._completions.get_nowait())
        return completions
