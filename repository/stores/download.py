"""Downloads many ranges at once, into buffers that are used again."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from threading import get_ident

from bbpipe.pipeline.context import Context
from bbpipe.pipeline.memory import private_memory
from bbpipe.pipeline.reads import SLICE_BYTES, Piece

LEAST_CONNECTIONS, MAX_CONNECTIONS = 16, 64
MIN_RANGE_BYTES, RANGE_BYTES = 1 << 20, 8 << 20
AHEAD_SECONDS = 0.75
"""The ranges of a stream are sized so that all that are in flight hold no more than comes in this time.

Ranges that share a slow link all end together, so the last ones can be unpacked only when the link is idle.
"""
_RATES_AVERAGED = 16

ReadInto = Callable[[Piece, memoryview], None]


class Downloader:
    """What one process keeps from one stream to the next: its buffers, and how fast the bytes have come."""

    def __init__(self) -> None:
        self._free: dict[int, list[memoryview]] = defaultdict(list)
        """By size. New memory would cost more to clear than to fill."""
        self._bytes_per_second = 0.0
        """Of all connections together."""
        self._fetching: set[int] = set()
        """The threads that are in a request."""

    def stream(
        self,
        read_into: ReadInto,
        pieces: Iterator[Piece | None],
        memory_bytes: int,
        context: Context,
    ) -> Iterator[memoryview]:
        """Yield the bytes of the pieces in order, downloading as many ranges ahead as fit into `memory_bytes`.

        `pieces` may give None to say that it has no more for now, but only while bytes are still to come.
        """
        # A store limits each connection, so with little memory the ranges shrink before they become fewer.
        buffer_bytes = RANGE_BYTES
        while buffer_bytes > MIN_RANGE_BYTES and memory_bytes // buffer_bytes <= LEAST_CONNECTIONS:
            buffer_bytes //= 2
        depth = min(MAX_CONNECTIONS, max(2, memory_bytes // buffer_bytes - 1))
        pool, free = ThreadPoolExecutor(depth, "download"), self._free[buffer_bytes]
        flying: deque[tuple[Future[memoryview], memoryview]] = deque()

        def oldest() -> Iterator[memoryview]:
            future, buffer = flying.popleft()
            with context.timed(context.starved):
                view = context.result_of(future)
            for start in range(0, len(view), SLICE_BYTES):
                yield view[start : start + SLICE_BYTES]
            free.append(buffer)

        for each in self._ranges(pieces, buffer_bytes, depth):
            if each:
                buffer = free.pop() if free else private_memory(buffer_bytes)
                flying.append((pool.submit(self._fetch, read_into, each, buffer[: each.length]), buffer))
            if not each or len(flying) > depth:
                yield from oldest()
        while flying:
            yield from oldest()
        pool.shutdown()

    def _ranges(self, pieces: Iterator[Piece | None], most_bytes: int, depth: int) -> Iterator[Piece | None]:
        for piece in pieces:
            if piece is None:
                yield None
                continue
            start, end = piece.offset, piece.offset + piece.length
            while start < end:
                step = most_bytes
                while step > max(MIN_RANGE_BYTES, self._bytes_per_second * AHEAD_SECONDS / depth):
                    step //= 2
                # A range that straddles two of the store's own chunks makes it read both.
                length = min(end - start, step - start % step)
                yield Piece(piece.name, start, length)
                start += length

    def _fetch(self, read_into: ReadInto, piece: Piece, view: memoryview) -> memoryview:
        self._fetching.add(thread := get_ident())
        since, requests_at_start = time.monotonic(), len(self._fetching)
        try:
            read_into(piece, view)
            requests = (requests_at_start + len(self._fetching)) / 2
        finally:
            self._fetching.remove(thread)
        # The time of a small range is mostly that of the round trip.
        if piece.length >= MIN_RANGE_BYTES:
            rate = requests * piece.length / (time.monotonic() - since)
            self._bytes_per_second += (rate - self._bytes_per_second) / _RATES_AVERAGED
        return view
