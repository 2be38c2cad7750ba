"""What a call of bbpipe-wal asks for, as front.c sends it.

The first message has the caller's directory and its arguments. The environment follows, cut into messages that start
with "+" or, for the last, with ".". Each text is ended by a zero.
"""

import os
import socket
from dataclasses import dataclass
from functools import cached_property

from bbpipe.archiving.hook.call import MESSAGE_BYTES
from bbpipe.archiving.hook.data_directory import CallersDirectory

_MORE = b"+"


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
