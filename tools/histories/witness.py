"""Records what bbpipe has told a server is stored, together with that server's bytes, and asks bbpipe for neither."""

import socket
import struct
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

from harness.account import make_server_dir
from harness.relay import Link, Message, read_messages
from histories.server import SEGMENT_BYTES, parse_lsn, segment_name

COPY_DATA, QUERY = b"d", b"Q"
WAL_DATA, STATUS_UPDATE = struct.Struct("!cQ16x"), struct.Struct("!c8xQ")
"""The first has the position of the WAL that follows, and the second the position that is flushed."""


@dataclass(frozen=True)
class Promise:
    """That the store has this WAL file, or of a segment at least this beginning."""

    name: str
    content: bytes
    giver: str


@dataclass
class _Stream:
    timeline: int
    start_lsn: int
    stale_lsn: int
    """What was reported last before this stream began. It speaks of an earlier timeline."""
    wal: bytearray = field(default_factory=bytearray)
    flushed_lsn: int = 0

    def promises(self) -> list[Promise]:
        wal = bytes(self.wal[: max(0, self.flushed_lsn - self.start_lsn)])
        return [
            Promise(segment_name(self.timeline, self.start_lsn + at), wal[at : at + SEGMENT_BYTES], "the service")
            for at in range(0, len(wal), SEGMENT_BYTES)
        ]


class Witness:
    """Stands after the push in archive_command, and between the service and the primary."""

    def __init__(self, home: Path, primary_port: Callable[[], int], cleanup: ExitStack) -> None:
        self._pushed = make_server_dir(home / "pushed")
        self._primary_port = primary_port
        self._streams: list[_Stream] = []
        self.flush_count = 0
        """How often the service has reported more WAL as flushed."""

        self._listener = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
        cleanup.callback(self._listener.shutdown, socket.SHUT_RDWR)
        threading.Thread(target=self._accept, daemon=True).start()
        self.dsn = f"host=127.0.0.1 port={self._listener.getsockname()[1]} user=postgres"
        self.dsn += " sslmode=disable gssencmode=disable"
        """It leads to whichever server is the primary, as an address that moves in a failover does."""

    def watching(self, archive_command: str) -> str:
        return f"{archive_command} && cp %p {self._pushed}/.$$ && mv {self._pushed}/.$$ {self._pushed}/%f-$$"

    def promises(self) -> list[Promise]:
        files = sorted(self._pushed.glob("0*"))
        pushed = [Promise(path.name.partition("-")[0], path.read_bytes(), "a push") for path in files]
        return pushed + [promise for stream in list(self._streams) for promise in stream.promises()]

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        with suppress(OSError), client, socket.create_connection(("127.0.0.1", self._primary_port())) as server:
            for each in (client, server):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # Only the first message has no type.
            length = client.recv(4, socket.MSG_WAITALL)
            server.sendall(length + client.recv(max(0, int.from_bytes(length) - 4), socket.MSG_WAITALL))
            link, streams = Link(client, server), list[_Stream]()
            replies = threading.Thread(target=_pass_on, args=[link, server, client, streams, _note_reply], daemon=True)
            replies.start()
            _pass_on(link, client, server, streams, self._note_request)
            replies.join()

    def _note_request(self, message: Message, streams: list[_Stream]) -> None:
        if message.kind == QUERY and message.body.startswith(b"START_REPLICATION"):
            *_, lsn, _, timeline = message.body.rstrip(b"\0").decode().split()
            stale_lsn = (streams[-1].flushed_lsn or streams[-1].stale_lsn) if streams else 0
            streams.append(_Stream(int(timeline), parse_lsn(lsn), stale_lsn))
            self._streams.append(streams[-1])
        elif message.kind == COPY_DATA and message.body.startswith(b"r"):
            _, lsn = STATUS_UPDATE.unpack_from(message.body)
            if lsn > streams[-1].flushed_lsn and lsn != streams[-1].stale_lsn:
                streams[-1].flushed_lsn = lsn
                self.flush_count += 1


def _note_reply(message: Message, streams: list[_Stream]) -> None:
    if message.kind == COPY_DATA and message.body.startswith(b"w"):
        streams[-1].wal += message.body[WAL_DATA.size :]


def _pass_on(
    link: Link,
    source: socket.socket,
    target: socket.socket,
    streams: list[_Stream],
    note: Callable[[Message, list[_Stream]], None],
) -> None:
    """`streams` are those of this one connection."""
    with suppress(OSError):
        for message in read_messages(source):
            note(message, streams)
            target.sendall(bytes(message))
    link.cut()
