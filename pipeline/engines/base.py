"""What every I/O engine does: keep a bounded number of transfers in flight, and carry each to its end."""

import errno
import os
from abc import ABC, abstractmethod
from collections import deque
from typing import ClassVar, Generic, TypeVar

import msgspec

from bbpipe.pipeline.memory import ALIGNMENT_BYTES

Tag = TypeVar("Tag")


class Transfer(msgspec.Struct, Generic[Tag], gc=False):
    """One read or write. The engine owns `view` and `fd` from `start` until `reap` gives the transfer back."""

    is_write: bool
    fd: int
    view: memoryview
    offset: int
    tag: Tag
    done_bytes: int = 0
    """The bytes transferred. In the end that is all of `view`, unless there was an error or a read met end of file."""
    error: int = 0
    """The errno, or 0 if the transfer has not failed."""
    furthest_bytes: int = 0
    """The furthest point at which this read has stopped inside a page (see `_met_the_end`)."""


class Engine(ABC, Generic[Tag]):
    name: ClassVar[str]

    def __init__(self, depth: int) -> None:
        self.depth = depth
        self._waiting: deque[Transfer[Tag]] = deque()
        self._flying: dict[int, Transfer[Tag]] = {}

    @property
    def pending(self) -> int:
        """How many transfers were started and not yet given back."""
        return len(self._waiting) + len(self._flying)

    def start(self, transfer: Transfer[Tag]) -> None:
        """Add a transfer to the batch that the next `reap` submits."""
        self._waiting.append(transfer)

    def reap(self, timeout_seconds: float = 0) -> list[Transfer[Tag]]:
        """Submit, wait up to the timeout for a completion, and give back the transfers that have ended."""
        self._fill_queue()
        ended = []
        for token, result in self._collect(timeout_seconds):
            transfer = self._flying.pop(token)
            if _advance(transfer, result):
                ended.append(transfer)
            else:
                self._waiting.appendleft(transfer)
        return ended

    def abandon(self) -> None:
        """Drop what was not submitted and wait for the rest, so that nothing touches a file or buffer later."""
        self._waiting.clear()
        while self._flying:
            for token, _ in self._collect(0.1):
                del self._flying[token]

    def _fill_queue(self) -> None:
        while self._waiting and len(self._flying) < self.depth:
            transfer = self._waiting.popleft()
            token, done = id(transfer), transfer.done_bytes
            self._flying[token] = transfer
            self._queue(transfer.is_write, transfer.fd, transfer.view[done:], transfer.offset + done, token)

    @abstractmethod
    def _queue(self, is_write: bool, fd: int, view: memoryview, offset: int, token: int) -> None: ...

    @abstractmethod
    def _collect(self, timeout_seconds: float) -> list[tuple[int, int]]:
        """Give (token, bytes or -errno) for each completion."""


def _advance(transfer: Transfer[Tag], result: int) -> bool:
    """Account for one completion, and say whether the transfer has ended."""
    if result in (-errno.EINTR, -errno.EAGAIN):
        return False
    if result < 0 or (result == 0 and transfer.is_write):
        transfer.error = -result or errno.EIO
        return True
    transfer.done_bytes += result
    if not result or transfer.done_bytes == len(transfer.view):
        return True
    return not transfer.is_write and transfer.done_bytes % ALIGNMENT_BYTES != 0 and _met_the_end(transfer)


def _met_the_end(read: Transfer[Tag]) -> bool:
    """Whether a read that stopped inside a page has met the end of the file. If not, prepare it to go on.

    A read may stop short anywhere, but O_DIRECT refuses to go on from inside a page. So the read steps back to the
    start of that page. It does so only if it got further than before, so that it cannot loop for ever.
    """
    if os.fstat(read.fd).st_size <= read.offset + read.done_bytes:
        return True
    if read.done_bytes > read.furthest_bytes:
        read.furthest_bytes = read.done_bytes
        read.done_bytes -= read.done_bytes % ALIGNMENT_BYTES
    return False
