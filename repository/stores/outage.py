"""Rides out a store's outage: how long a failed request is repeated, and when waiting for it ends."""

import ctypes
import random
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import TypeVar

from bbpipe.pipeline import outlet
from bbpipe.pipeline.context import TICK_SECONDS
from bbpipe.pipeline.errors import RunError
from bbpipe.pipeline.memory import anonymous_shared_memory
from bbpipe.repository.stores.deadline import Limit, limited

FIRST_PAUSE_SECONDS, MAX_PAUSE_SECONDS = 0.1, 10.0
FIRST_CONTACT_SECONDS = 5.0
"""How long to keep trying a store that has never answered. It is short, since the address is probably wrong."""
LAST_CHANCE_SECONDS = 5.0
"""How long a run that is stopping still waits for the store to serve a request."""
HURRIED_SECONDS = 0.5
"""How long a request that the run can do without is repeated."""
REMINDER_SECONDS = 60.0
PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
"""The HTTP statuses that mean an outage, whoever gives them."""

Result = TypeVar("Result")


class Unavailable(Exception):
    """A request has failed in a way that may pass. `error` is what to report if it does not."""

    def __init__(self, error: RunError, *, has_answered: bool) -> None:
        super().__init__(error.message)
        self.error = error
        self.has_answered = has_answered


class _Seen(ctypes.Structure):
    """What a run has seen of its store. The times are those of the monotonic clock, or 0 for never."""

    _fields_ = (
        ("has_answered", ctypes.c_bool),
        ("served_at", ctypes.c_double),
        ("failing_since", ctypes.c_double),
        ("told_at", ctypes.c_double),
    )


class Patience:
    """Repeats failed requests for as long as an outage may last.

    Make it before the fork, so that all of a run's processes wait out one outage together, not one after another.
    """

    def __init__(self, retry_seconds: float, section: str) -> None:
        """`section` names the part of the config that `retry_seconds` comes from, for use in a hint."""
        self._section = section
        self._retry_seconds = retry_seconds
        self._seen = _Seen.from_buffer(anonymous_shared_memory(ctypes.sizeof(_Seen)))
        self._telling = threading.Lock()
        self._thread = threading.local()

    @contextmanager
    def hurried(self) -> Iterator[None]:
        """During the block, this thread gives up soon, and its failures start no outage for the others."""
        before, self._thread.is_hurried = getattr(self._thread, "is_hurried", False), True
        try:
            yield
        finally:
            self._thread.is_hurried = before

    def repeat(self, request: Callable[[], Result], limit: Limit) -> Result:
        """Make the request until it no longer raises Unavailable, or the time is up. `limit` is for each attempt."""
        is_hurried = getattr(self._thread, "is_hurried", False)
        with limited(limit.hurried() if is_hurried else limit):
            return _repeat_briefly(request) if is_hurried else self._repeat_patiently(request)

    def _repeat_patiently(self, request: Callable[[], Result]) -> Result:
        failing_since, pause_seconds = float("inf"), FIRST_PAUSE_SECONDS
        while True:
            try:
                result = request()
            except Unavailable as failure:
                # Other requests that succeed end the store's outage, but do not give this one more time.
                failing_since = min(failing_since, self._note_failure(failure))
                left_seconds = self._seconds_left(failing_since)
                if left_seconds <= 0:
                    raise self._given_up(failure.error, failing_since) from None
                self._tell(failure.error, left_seconds)
                time.sleep(min(left_seconds, random.uniform(pause_seconds / 2, pause_seconds)))
                pause_seconds = min(2 * pause_seconds, MAX_PAUSE_SECONDS)
            except RunError:
                # A refusal also shows that the store works, so it ends the outage.
                self._note_service()
                raise
            else:
                self._note_service()
                return result

    def finish(self, work: Callable[[], None], is_stopping: Callable[[], bool]) -> bool:
        """Run `work`, which makes requests. Once the run is stopping, wait only while the store keeps serving them.

        Return False if the work was abandoned. Its thread may hang in a request, so the process must then end soon.
        """
        pool = ThreadPoolExecutor(1, "store")
        future, began = pool.submit(work), time.monotonic()
        pool.shutdown(wait=False)
        while not wait([future], TICK_SECONDS).done:
            if is_stopping() and time.monotonic() > max(began, self._seen.served_at) + LAST_CHANCE_SECONDS:
                return False
        future.result()
        return True

    def _note_service(self) -> None:
        self._seen.has_answered = True
        self._seen.served_at = time.monotonic()
        self._seen.failing_since = 0

    def _note_failure(self, failure: Unavailable) -> float:
        """Note a failed request, and return the time at which the outage began."""
        if failure.has_answered:
            self._seen.has_answered = True
        since = self._seen.failing_since
        if not since:
            since = self._seen.failing_since = time.monotonic()
        return float(since)

    def _seconds_left(self, failing_since: float) -> float:
        limit_seconds = self._retry_seconds
        if not self._seen.has_answered:
            limit_seconds = min(limit_seconds, FIRST_CONTACT_SECONDS)
        return failing_since + limit_seconds - time.monotonic()

    def _tell(self, error: RunError, left_seconds: float) -> None:
        with self._telling:
            if not self._seen.told_at or time.monotonic() > self._seen.told_at + REMINDER_SECONDS:
                self._seen.told_at = time.monotonic()
                outlet.notice(f"{error.message}; trying again for up to {left_seconds:.0f} s")

    def _given_up(self, error: RunError, failing_since: float) -> RunError:
        if not self._seen.has_answered:
            return error
        return RunError(
            f"{error.message}; gave up after {time.monotonic() - failing_since:.0f} s",
            f"check the store and the network, then run again; {self._section}.retry_seconds sets how long to wait",
        )


def _repeat_briefly(request: Callable[[], Result]) -> Result:
    deadline = time.monotonic() + HURRIED_SECONDS
    while True:
        try:
            return request()
        except Unavailable as failure:
            if time.monotonic() > deadline:
                raise failure.error from None
            time.sleep(HURRIED_SECONDS / 2)
