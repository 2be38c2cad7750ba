"""Replays a recorded backup with sendfile, so that the server's sender is not what limits a client."""

import time
from pathlib import Path

from benchmark.drain import drain
from harness.relay import HEADER, Link, Message, Relay


def record(port: int, path: Path) -> None:
    with path.open("wb") as file:
        drain(port, keep=file.write)


def enlarge_messages(recording: Path, path: Path, message_bytes: int) -> None:
    """The same reply, with its data in messages of that size."""
    with recording.open("rb") as source, path.open("wb") as target:
        data = bytearray()
        while header := source.read(HEADER.size):
            kind, length = HEADER.unpack(header)
            body = source.read(length - 4)
            is_data = kind == b"d" and body.startswith(b"d")
            if is_data:
                data += body[1:]
            while len(data) >= message_bytes or (data and not is_data):
                target.write(bytes(Message(b"d", b"d" + data[:message_bytes])))
                del data[:message_bytes]
            if not is_data:
                target.write(header + body)


class Replay(Relay):
    """Lets a real server answer all but BASE_BACKUP."""

    def __init__(self, server_port: int, recording: Path) -> None:
        self._recording = recording
        self.cpu_seconds = 0.0
        """Of the latest replay."""
        super().__init__(server_port)

    def answer(self, link: Link) -> bool:
        if not link.query.startswith(b"BASE_BACKUP"):
            return False
        since = time.thread_time()
        with self._recording.open("rb") as file:
            link.client.sendfile(file)
        self.cpu_seconds = time.thread_time() - since
        return True
