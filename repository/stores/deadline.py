"""How long one attempt at a request may take.

An attempt starts with `timeout_seconds` in hand, and spends them as it waits. Each PACE_BYTES that it moves earn that
much time again, but it never has more in hand than at its start. So a slow link may take long over a large part, and
an answer that stops or trickles is given up as soon at its end as at its start.
"""

import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

import msgspec

PACE_BYTES = 64 << 10
HURRIED_TIMEOUT_SECONDS = 5.0
LENGTHY_TIMEOUTS = 20
LEAST_KEYS_SECONDS = 5.0
"""Getting keys may mean starting a program, for which a short timeout was not meant."""

Value = TypeVar("Value")


class TooSlow(Exception):
    """An attempt has run out of time. It is no TimeoutError, which the clients would reword, or retry by themselves."""


class Limit(msgspec.Struct, frozen=True):
    seconds: float
    pace_bytes: int = PACE_BYTES
    most_seconds: float = math.inf
    """The attempt ends after this long, whatever it has earned."""

    def hurried(self) -> "Limit":
        seconds = min(self.seconds, HURRIED_TIMEOUT_SECONDS)
        return Limit(seconds, most_seconds=seconds)

    def lengthy(self) -> "Limit":
        """For a request on which the store may work for minutes, and meanwhile sends a blank now and then."""
        return Limit(self.seconds, pace_bytes=1, most_seconds=LENGTHY_TIMEOUTS * self.seconds)

    @property
    def keys_seconds(self) -> float:
        return max(self.seconds, LEAST_KEYS_SECONDS)


_limit = ContextVar[Limit]("limit")
current_limit = _limit.get


@contextmanager
def limited(limit: Limit) -> Iterator[None]:
    """Set the limit for what this thread's client does during the block. The clients offer no way to pass it down."""
    token = _limit.set(limit)
    try:
        yield
    finally:
        _limit.reset(token)


class Deadline:
    """The time that one attempt has left."""

    def __init__(self, limit: Limit) -> None:
        self._limit = limit
        self._began = time.monotonic()
        self._at = self._began + limit.seconds

    def earn(self, moved_bytes: int) -> None:
        earned_seconds = self._limit.seconds * moved_bytes / self._limit.pace_bytes
        self._put_off(min(self._at + earned_seconds, time.monotonic() + self._limit.seconds))

    def note_sent(self) -> None:
        """A proxy or a tunnel may still hold much of a slow upload, so the answer may take as long again."""
        now = time.monotonic()
        self._put_off(now + self._limit.seconds + (now - self._began))

    def _put_off(self, until: float) -> None:
        self._at = min(max(self._at, until), self._began + self._limit.most_seconds)

    def check(self, cause: str) -> None:
        if (now := time.monotonic()) > self._at:
            raise TooSlow(f"timed out after {now - self._began:.1f} s, since {cause}")


def within(seconds: float, what: str, work: Callable[[], Value]) -> Value:
    """Do work that cannot be interrupted, such as a name lookup, in a thread that is left behind if it hangs."""
    future: Future[Value] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    thread = threading.Thread(target=run, name=what, daemon=True)
    thread.start()
    if not wait([future], seconds).done:
        raise TooSlow(f"timed out after {seconds:g} s in {what}")
    thread.join()
    return future.result()


@contextmanager
def holding(lock: threading.Lock) -> Iterator[None]:
    """Hold a lock under which keys are got, but do not queue behind many threads that each wait for them in vain."""
    seconds = 2 * current_limit().keys_seconds
    if not lock.acquire(timeout=seconds):
        raise TooSlow(f"timed out after {seconds:g} s in getting the keys")
    try:
        yield
    finally:
        lock.release()
