"""One call of bbpipe-wal, as its worker sees it."""

import select
import socket
from contextlib import suppress

from bbpipe.display.base import printable
from bbpipe.pipeline.errors import encodable
from bbpipe.pipeline.messages import Notice

MESSAGE_BYTES = 1 << 16

_STDOUT, _STDERR, _EXIT = b"1", b"2", b"x"
"""The first byte of a message to front.c, which says what the rest is for."""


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
