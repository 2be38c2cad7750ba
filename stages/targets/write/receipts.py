"""Tells the finisher what a writer has written. Waking it for each slot would cost more than all else that it does."""

import time

import msgspec

from bbpipe.contracts.directives import DIRECTIVE_BYTES
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.ring import Outbox, Ring

GATHER_SECONDS = 0.01
_ARRAY_HEADER_BYTES = 3


class Receipts:
    """Gathers the directives of written slots. Each slot of the ring gets a list, with one list of directives for each.

    The finisher looks at the ring when it starts a round of syncing. It is woken only for what cannot wait.
    """

    def __init__(self, ring: Ring, most_cached_bytes: int, context: Context) -> None:
        """`most_cached_bytes` bounds the buffered writes that the finisher, which limits them, has not yet heard of."""
        self._most_cached_bytes = most_cached_bytes
        self._context = context
        self._outbox = Outbox([ring], context)
        self._gathered: list[msgspec.Raw] = []
        self._directive_bytes = self._cached_bytes = 0
        self._has_milestone = False
        self._due = 0.0

    @property
    def is_empty(self) -> bool:
        return not self._gathered

    def add(self, directives: memoryview, cached_bytes: int, has_milestone: bool, timeout_seconds: float) -> bool:
        """Take a written slot's directives. Return False if the finisher did not make room for them in time."""
        is_full = (
            self._directive_bytes + len(directives) > DIRECTIVE_BYTES - _ARRAY_HEADER_BYTES
            or self._cached_bytes + cached_bytes > self._most_cached_bytes
        )
        if is_full and self._gathered and not self._publish(timeout_seconds, is_pressing=True):
            return False
        self._gathered.append(msgspec.Raw(bytes(directives)))
        self._directive_bytes += len(directives)
        self._cached_bytes += cached_bytes
        self._has_milestone |= has_milestone
        return True

    def pass_on(self) -> None:
        """Publish what has been gathered, if it is time and there is room."""
        if self._gathered and (self._has_milestone or time.monotonic() >= self._due):
            self._publish(0, is_pressing=self._has_milestone)

    def close(self) -> None:
        if self._gathered:
            self._await_room()
            self._publish(0, is_pressing=False)
        self._await_room()
        self._outbox.close()
        self._context.bell.release()

    def _await_room(self) -> None:
        if not self._outbox.try_acquire():
            self._context.bell.release()
            self._outbox.acquire()

    def _publish(self, timeout_seconds: float, *, is_pressing: bool) -> bool:
        if not self._outbox.try_acquire():
            if is_pressing:
                self._context.bell.release()
            if not self._outbox.try_acquire(timeout_seconds):
                return False
        self._outbox.publish(0, msgspec.msgpack.encode(self._gathered))
        if self._has_milestone:
            self._context.bell.release()
        self._gathered, self._directive_bytes, self._cached_bytes, self._has_milestone = [], 0, 0, False
        self._due = time.monotonic() + GATHER_SECONDS
        return True
