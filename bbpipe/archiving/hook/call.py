"""One call of bbpipe-wal, as its worker sees it.

The first message from front.c has the caller's directory and its arguments. The environment follows, cut into messages
that start with "+" or, for the last, with ".". Each text is ended by a zero.
"""

import os
import select
import socket
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from bbpipe.archiving.hook.data_directory import CallersDirectory
from bbpipe.display.base import printable
from bbpipe.pipeline.errors import encodable
from bbpipe.pipeline.messages import Notice

MESSAGE_BYTES = 1 << 16

_STDOUT, _STDERR, _EXIT = b"1", b"2", b"x"
"""The first byte of a message to front.c, which says what the rest is for."""

_MORE = b"+"


class Call:
    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection

    @property
    def is_abandoned(self) -> bool:
        """Whether the caller has gone, as when its server has been stopped."""
        if (fd := self.connection.fileno()) < 0:
            return True
        poller = select.poll()
        poller.register(fd, select.POLLHUP)
        return bool(poller.poll(0))

    def print(self, text: str) -> None:
        self._send(_STDOUT + text.encode())

    def tell(self, notice: Notice) -> None:
        if notice.level != "debug":
            self.say(notice.level, notice.text, notice.hint)

    def say(self, level: str, text: str, hint: str | None = None) -> None:
        self._send(_STDERR + encodable(f"bbpipe-wal: {level}: {printable(text)}\n").encode())
        if hint:
            self.say("hint", hint)

    def show_life(self) -> None:
        with suppress(OSError):
            self.connection.send(_STDERR, socket.MSG_DONTWAIT)

    def end(self, code: int) -> None:
        self._send(_EXIT + bytes([code]))

    def _send(self, message: bytes) -> None:
        with suppress(OSError):
            self.connection.send(message[:MESSAGE_BYTES])


@dataclass(frozen=True)
class Request:
    directory: str
    arguments: list[str]
    variables: dict[bytes, bytes]

    @property
    def action(self) -> str:
        return self.arguments[0] if self.arguments else ""

    @cached_property
    def data_directory(self) -> CallersDirectory:
        """A wrapper may have left it, and then names the file in its pg_wal by a longer path."""
        wal_path = next((each for each in reversed(self.arguments) if "pg_wal/" in each), "pg_wal/file")
        return CallersDirectory.around(os.path.normpath(os.path.join(self.directory, wal_path)), self.directory)


def receive_request(connection: socket.socket) -> Request | None:
    """None if the caller has gone before it has said all."""
    call, environment = connection.recv(MESSAGE_BYTES), b""
    while message := connection.recv(MESSAGE_BYTES):
        environment += message[1:]
        if not message.startswith(_MORE):
            directory, *arguments = map(os.fsdecode, call.split(b"\0")[:-1])
            # Of two variables with one name, getenv finds the first.
            pairs = (each.partition(b"=") for each in reversed(environment.split(b"\0")))
            return Request(directory, arguments, {name: value for name, _, value in pairs if name})
    return None
