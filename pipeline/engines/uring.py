"""The io_uring engine."""

import math

from bbpipe.pipeline._native import Uring
from bbpipe.pipeline.engines.base import Engine, Tag


class UringEngine(Engine[Tag]):
    name = "io_uring"

    def __init__(self, depth: int) -> None:
        super().__init__(depth)
        self._uring = Uring(depth)

    def _queue(self, is_write: bool, fd: int, view: memoryview, offset: int, token: int) -> None:
        self._uring.queue(is_write, fd, view, offset, token)

    def _collect(self, timeout_seconds: float) -> list[tuple[int, int]]:
        return self._uring.reap(math.ceil(timeout_seconds * 1000))
