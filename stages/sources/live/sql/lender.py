"""Lets a lane read through the session's connection, when its own is busy with a stream or cannot be made."""

from collections.abc import Callable, Sequence

from bbpipe.pipeline.context import TICK_SECONDS, Context
from bbpipe.pipeline.memory import Semaphore, anonymous_shared_memory
from bbpipe.pipeline.sharing import Mailbox
from bbpipe.server.file_reads import MAX_CHUNK_BYTES, Chunk
from bbpipe.server.page_hashes import most_difference_bytes
from bbpipe.stages.sources.live.sql.links import ServerLink

_GONE = -1


class Lender:
    """Passes the lanes' requests to the session, and its answers back through shared memory. Make it before the fork.

    A lane's area takes up memory only if the lane comes to use it.
    """

    def __init__(self, lanes: int) -> None:
        self.requests: Mailbox[tuple[int, Chunk]] = Mailbox(tuple[int, Chunk])
        self._areas = [anonymous_shared_memory(most_difference_bytes(MAX_CHUNK_BYTES)) for _ in range(lanes)]
        self._lengths = anonymous_shared_memory(8 * lanes).cast("q")
        self._answered = [Semaphore(0) for _ in range(lanes)]

    def serve(self, read: Callable[[Chunk], memoryview | None]) -> None:
        if request := self.requests.take():
            lane, chunk = request
            content = read(chunk)
            if content is not None:
                self._areas[lane][: len(content)] = content
            self._lengths[lane] = _GONE if content is None else len(content)
            self._answered[lane].release()

    def borrow(self, lane: int, chunk: Chunk, context: Context) -> memoryview | None:
        self.requests.send((lane, chunk), context)
        is_answered = False
        while not is_answered:
            with context.timed(context.starved):
                is_answered = self._answered[lane].acquire(TICK_SECONDS)
        length = self._lengths[lane]
        return None if length == _GONE else memoryview(bytearray(self._areas[lane][:length]))


class BorrowedLink(ServerLink):
    def __init__(self, lender: Lender, lane: int, context: Context) -> None:
        self._lender = lender
        self._lane = lane
        self._context = context

    def ask(self, chunks: Sequence[Chunk]) -> None:
        pass

    def answer(self, chunk: Chunk) -> memoryview | None:
        return self._lender.borrow(self._lane, chunk, self._context)
