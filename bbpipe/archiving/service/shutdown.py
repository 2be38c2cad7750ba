"""Sees that a server is shutting down, which it cannot finish while a WAL stream is behind."""

import math
import time

from bbpipe.pipeline.errors import TransientError
from bbpipe.server.connection import Connection

PING_SECONDS = 1.0
GRACE_SECONDS = 2.0
"""How long a shutdown waits for the store."""


class ShutdownWatch:
    """A stream that waits for the store reads nothing, so it can learn of a shutdown only by a new connection."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.note_caught_up()

    def note_caught_up(self) -> None:
        self._ping_at = time.monotonic() + PING_SECONDS
        self._leave_at = math.inf

    def check(self) -> None:
        """Raise TransientError if the stream has held up a shutdown for long enough."""
        now = time.monotonic()
        if now > self._leave_at:
            raise TransientError(
                "the server seems to be shutting down, and is not kept waiting for the store",
                "the replication slot holds the rest of its WAL until it runs again",
            )
        if now > self._ping_at and self._leave_at == math.inf:
            if self._connection.is_server_stopping():
                self._leave_at = now + GRACE_SECONDS
            self._ping_at = time.monotonic() + PING_SECONDS
