"""A loopback TCP relay in front of a server: the place to slow, cut or damage what the server sends."""

import codecs
import itertools
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

HEADER = struct.Struct("!cI")
CHUNK_BYTES = 64 * 1024
TRANSLATED_FIELDS = (b"S", b"M", b"D", b"H", b"W")


@dataclass(frozen=True)
class Message:
    """A protocol message: its type byte, and what follows the length."""

    kind: bytes
    body: bytes

    def __bytes__(self) -> bytes:
        return HEADER.pack(self.kind, len(self.body) + 4) + self.body


def read_messages(sock: socket.socket) -> Iterator[Message]:
    with sock.makefile("rb") as stream:
        while len(header := stream.read(HEADER.size)) == HEADER.size:
            kind, length = HEADER.unpack(header)
            yield Message(kind, stream.read(length - 4))


@dataclass
class Link:
    """One relayed connection."""

    client: socket.socket
    server: socket.socket
    query: bytes = b""
    sent_bytes: int = 0

    def cut(self) -> None:
        for sock in (self.client, self.server):
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)


class Relay:
    """Listens from the moment it is made; use it in `with`, and connect to `.dsn`.

    Faults touch only replies to queries that start with `only`, such as "BASE_BACKUP"; by default, all
    that the server sends. Rates and byte counts apply to each connection by itself. `rewrite` gets pieces
    of any size. `rewrite_message` gets whole messages, and returns one, or raw bytes (none, to drop it).
    A connection on which the server is silent for `idle_seconds` is dropped.
    TLS passes through if `only` and `rewrite_message` are unused: connect to `.port`.
    """

    def __init__(
        self,
        server_port: int,
        *,
        listen_on: tuple[str, int] = ("127.0.0.1", 0),
        only: str = "",
        bytes_per_second: float | None = None,
        stall_after_bytes: int | None = None,
        cut_after_bytes: int | None = None,
        idle_seconds: float | None = None,
        rewrite: Callable[[bytes], bytes] | None = None,
        rewrite_message: Callable[[Message], Message | bytes] | None = None,
    ) -> None:
        self.server_port = server_port
        self.only = only.encode()
        self.bytes_per_second = bytes_per_second
        self.stall_after_bytes = stall_after_bytes
        self.cut_after_bytes = cut_after_bytes
        self.idle_seconds = idle_seconds
        self.rewrite = rewrite
        self.rewrite_message = rewrite_message
        self.links: list[Link] = []
        self.queries: list[str] = []
        self.stalled = threading.Event()
        self.has_stalled = False
        self._flowing = threading.Event()
        self._flowing.set()
        self._listener = socket.create_server(listen_on)
        self.port: int = self._listener.getsockname()[1]
        self.dsn = f"host={listen_on[0]} port={self.port} user=postgres sslmode=disable gssencmode=disable"
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    @property
    def sent_bytes(self) -> int:
        """How much has passed that faults could touch."""
        return sum(link.sent_bytes for link in self.links)

    def stall(self) -> None:
        """Holds back the server's bytes, and keeps the connections open."""
        self._flowing.clear()
        self.has_stalled = True
        self.stalled.set()

    def resume(self) -> None:
        self.stall_after_bytes = None
        self.stalled.clear()
        self._flowing.set()

    def cut(self) -> None:
        """Closes the present connections. New ones are still accepted."""
        for link in self.links:
            link.cut()

    def stop_accepting(self) -> None:
        """As a balancer does once it has marked its server as down. The present connections stay."""
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._acceptor.join()

    def close(self) -> None:
        self.stop_accepting()
        self._listener.close()
        self.cut()
        self.resume()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                link = Link(self._listener.accept()[0], socket.socket())
                self.links.append(link)
                threading.Thread(target=self._serve, args=[link], daemon=True).start()

    def _serve(self, link: Link) -> None:
        with link.client, link.server, suppress(OSError):
            link.server.connect(("127.0.0.1", self.port_for(link)))
            link.server.settimeout(self.idle_seconds)
            for sock in (link.client, link.server):
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            requests = threading.Thread(target=self._forward_requests, args=[link], daemon=True)
            requests.start()
            try:
                self._forward_replies(link)
            finally:
                link.cut()
                requests.join()

    def _forward_requests(self, link: Link) -> None:
        with suppress(OSError):
            while data := link.client.recv(CHUNK_BYTES):
                # A client writes a query at once and then waits, so it arrives alone.
                if data == bytes(Message(b"Q", data[HEADER.size :])):
                    link.query = data[HEADER.size : -1]
                    self.queries.append(link.query.decode(errors="replace"))
                    if self.answer(link):
                        continue
                link.server.sendall(data)
        link.cut()

    def port_for(self, link: Link) -> int:
        """A subclass may send each connection to another server."""
        return self.server_port

    def answer(self, link: Link) -> bool:
        """A subclass may reply to `link.query` in the server's place, and return True."""
        return False

    def touches(self, link: Link, piece: Message | bytes) -> bool:
        """A subclass may choose in its own way what faults apply to."""
        return link.query.startswith(self.only)

    def _forward_replies(self, link: Link) -> None:
        pieces = read_messages(link.server) if self.rewrite_message else self._read_chunks(link)
        for piece in pieces:
            if not self.touches(link, piece):
                link.client.sendall(bytes(piece))
                continue
            if self.rewrite_message and isinstance(piece, Message):
                piece = self.rewrite_message(piece)
            self._send(link, self.rewrite(bytes(piece)) if self.rewrite else bytes(piece))

    def _read_chunks(self, link: Link) -> Iterator[Message | bytes]:
        return iter(lambda: link.server.recv(CHUNK_BYTES), b"")

    def _send(self, link: Link, data: bytes) -> None:
        while data:
            if self.cut_after_bytes is not None and link.sent_bytes >= self.cut_after_bytes:
                raise ConnectionAbortedError
            if self.stall_after_bytes is not None and link.sent_bytes >= self.stall_after_bytes:
                self.stall()
            self._flowing.wait()
            marks = [mark - link.sent_bytes for mark in (self.cut_after_bytes, self.stall_after_bytes) if mark]
            count = min([len(data), *(mark for mark in marks if mark > 0)])
            link.client.sendall(data[:count])
            link.sent_bytes += count
            data = data[count:]
            if rate := self.bytes_per_second:
                time.sleep(count / rate)


class Balancer(Relay):
    """Gives each new connection to the next of several servers, as a TCP load balancer does."""

    def __init__(self, *server_ports: int) -> None:
        self._turns = itertools.cycle(server_ports)
        super().__init__(server_ports[0])

    def port_for(self, link: Link) -> int:
        return next(self._turns)


def in_another_language(message: Message) -> Message:
    """For `rewrite_message`: scrambles the very fields of errors and notices that lc_messages translates."""
    if message.kind not in (b"E", b"N"):
        return message
    fields = [
        field[:1] + codecs.encode(field[1:].decode(), "rot13").encode() if field[:1] in TRANSLATED_FIELDS else field
        for field in message.body.split(b"\0")
    ]
    return Message(message.kind, b"\0".join(fields))
