"""The ways in which a reader gets chunks from the server. Each answers in the order in which it was asked."""

import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence

from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.statements import MessageBuffer, encode_execution, encode_preparation, split_row
from bbpipe.pgformats.wire import Message, parse_report
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import DamageError
from bbpipe.pipeline.memory import private_memory
from bbpipe.server.channels import WAKE_BYTES, DirectChannel
from bbpipe.server.connection import Connection, relay
from bbpipe.server.errors import server_error, silent_server
from bbpipe.server.file_reads import IN_FLIGHT_HINT, MAX_CHUNK_BYTES, Chunk, FileQuery, read_failure

HOT_BYTES = 512 << 10
"""How much of the receive buffer is in constant use, and so stays in the CPU's cache."""
_ROW_OVERHEAD_BYTES = 64 << 10
_ROW, _ERROR, _NOTICE = b"DEN"
_WITHOUT_NEWS = b"12CZSA"
"""The messages that only acknowledge a step, or tell of a changed setting or a notification."""


class ServerLink(ABC):
    @abstractmethod
    def ask(self, chunks: Sequence[Chunk]) -> None:
        """Ask for these in one statement. Any failure shows in `answer`."""

    @abstractmethod
    def answer(self, chunk: Chunk) -> memoryview | None:
        """The content of this chunk, the oldest that is still unanswered, or None if its file is gone."""

    def close(self) -> None:  # noqa: B027
        pass


class DirectLink(ServerLink):
    """Takes the connection over from libpq. It keeps statements queued at the server, and copies no byte."""

    def __init__(self, channel: DirectChannel, query: FileQuery, timeout_seconds: float, context: Context) -> None:
        self._channel = channel
        self._query = query
        self._timeout_seconds = timeout_seconds
        self._context = context
        memory = private_memory(HOT_BYTES + MAX_CHUNK_BYTES + _ROW_OVERHEAD_BYTES)
        self._buffer = MessageBuffer(memory, HOT_BYTES)
        self._unsent = deque([memoryview(encode_preparation(query.text))])
        self._due_bytes = 0
        """How much the server is sure to send, unless files have shrunk."""
        self._wake_bytes = 1
        self._is_drained = False
        channel.take_over()

    def ask(self, chunks: Sequence[Chunk]) -> None:
        self._unsent.append(memoryview(encode_execution(self._query.parameters(chunks))))
        self._due_bytes += sum(chunk.due_bytes for chunk in chunks)
        self._send()

    def answer(self, chunk: Chunk) -> memoryview | None:
        try:
            content = self._query.content(chunk, split_row(self._next_row()))
        except FormatError as error:
            raise DamageError(f"the server's reply is damaged: {error}", IN_FLIGHT_HINT) from None
        self._due_bytes -= chunk.due_bytes
        return content

    def close(self) -> None:
        self._channel.socket.close()

    def _next_row(self) -> memoryview:
        while True:
            while not (message := self._buffer.take()):
                self._receive()
            kind, body = message
            if kind == _ROW:
                return body
            if kind == _ERROR:
                report = parse_report(Message(b"E", bytes(body)))
                raise read_failure(server_error("could not read the server's files", report))
            if kind == _NOTICE:
                relay(parse_report(Message(b"N", bytes(body))), self._context)
            elif kind not in _WITHOUT_NEWS:
                raise FormatError(f"it has a message of the unknown type {bytes([kind])!r}")

    def _receive(self) -> None:
        room, began, count = self._buffer.room(), time.monotonic(), 0
        while not count:
            # Reading again at once would take the server's writes one by one, which costs more than their bytes.
            if self._is_drained:
                self._wait(began)
            count = self._channel.read_into(room)
            self._is_drained = count < len(room)
        self._buffer.received(count)

    def _wait(self, began: float) -> None:
        self._send()
        wake_bytes = WAKE_BYTES if self._due_bytes > 2 * WAKE_BYTES else 1
        if wake_bytes != self._wake_bytes:
            self._channel.wake_for(wake_bytes)
            self._wake_bytes = wake_bytes
        since = time.monotonic()
        self._channel.wait()
        self._context.starved(time.monotonic() - since)
        if 0 < self._timeout_seconds < since - began:
            raise silent_server(self._timeout_seconds)

    def _send(self) -> None:
        """Send what the socket takes, without waiting: a server that waits for us to read its rows reads nothing."""
        unsent = self._unsent
        while unsent and (count := self._channel.write(unsent[0])):
            unsent[0] = unsent[0][count:]
            if not unsent[0]:
                unsent.popleft()


class LibpqLink(ServerLink):
    """Runs one statement at a time, so the connection is free for other queries between two answers."""

    def __init__(self, connection: Connection, query: FileQuery, context: Context) -> None:
        self._connection = connection
        self._query = query
        self._context = context
        self._statements: deque[Sequence[Chunk]] = deque()
        self._contents: deque[memoryview | None] = deque()

    def ask(self, chunks: Sequence[Chunk]) -> None:
        self._statements.append(chunks)

    def answer(self, chunk: Chunk) -> memoryview | None:
        if not self._contents:
            with self._context.timed(self._context.starved):
                self._contents.extend(self._query.fetch(self._connection, self._statements.popleft()))
        return self._contents.popleft()
