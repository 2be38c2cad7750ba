"""A loopback TCP relay that caps each connection's rate and delays its bytes, as a cloud's network does.

It has a process of its own, so that the caller's threads cannot hold it up, and needs only the standard library.
"""

import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from queue import Queue
from threading import Thread

PIECE_SECONDS = 0.025
PIECES_IN_FLIGHT = 16


@contextmanager
def narrowed(server_port: int, bytes_per_second: float, round_trip_seconds: float = 0) -> Iterator[int]:
    """Gives the port to connect to. The cap applies to each direction of each connection by itself."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        arguments = [listener.fileno(), server_port, bytes_per_second, round_trip_seconds]
        command = [sys.executable, "-I", __file__, *map(str, arguments)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()]):
            yield listener.getsockname()[1]


@dataclass(frozen=True)
class _Piece:
    due: float
    data: bytes
    """Empty at the end of the stream."""


@dataclass(frozen=True)
class _Route:
    """Each piece is stamped with the time at which a real link would deliver its last byte, and held until then.

    So an idle connection saves nothing up for a burst, and waking late for one piece does not delay the next.
    """

    server_port: int
    bytes_per_second: float
    round_trip_seconds: float

    def accept(self, listener: socket.socket) -> None:
        while True:
            Thread(target=self._serve, args=[listener.accept()[0]], daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        with client, socket.create_connection(("127.0.0.1", self.server_port)) as server:
            threads = []
            for source, target in ((client, server), (server, client)):
                target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                in_flight = Queue[_Piece](PIECES_IN_FLIGHT)
                threads.append(Thread(target=self._stamp, args=[source, in_flight]))
                threads.append(Thread(target=_deliver, args=[in_flight, source, target]))
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()

    def _stamp(self, source: socket.socket, in_flight: Queue[_Piece]) -> None:
        piece_bytes = int(self.bytes_per_second * PIECE_SECONDS)
        # TCP's handshake takes the first round trip.
        busy_until = time.monotonic() + self.round_trip_seconds
        with suppress(OSError):
            while data := source.recv(piece_bytes):
                busy_until = max(busy_until, time.monotonic()) + len(data) / self.bytes_per_second
                in_flight.put(_Piece(busy_until + self.round_trip_seconds / 2, data))
        in_flight.put(_Piece(0, b""))


def _deliver(in_flight: Queue[_Piece], source: socket.socket, target: socket.socket) -> None:
    try:
        while (piece := in_flight.get()).data:
            time.sleep(max(0, piece.due - time.monotonic()))
            target.sendall(piece.data)
    except OSError:
        # The target has gone. Stop reading for it, and drop what is on its way.
        _shut(source, socket.SHUT_RD)
        while in_flight.get().data:
            pass
    _shut(target, socket.SHUT_WR)


def _shut(sock: socket.socket, how: int) -> None:
    with suppress(OSError):
        sock.shutdown(how)


def _main(descriptor: str, server_port: str, bytes_per_second: str, round_trip_seconds: str) -> None:
    """Relays until standard input closes, which it also does if the caller dies."""
    route = _Route(int(server_port), float(bytes_per_second), float(round_trip_seconds))
    Thread(target=route.accept, args=[socket.socket(fileno=int(descriptor))], daemon=True).start()
    sys.stdin.read()


if __name__ == "__main__":
    _main(*sys.argv[1:])
