"""Renews a run's holds for as long as it lives. Every job loads this module, so it loads no store."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from bbpipe.pipeline.errors import BbpipeError

if TYPE_CHECKING:
    from bbpipe.repository.holding import Holding

RENEWAL_SECONDS = 60
RELEASE_SECONDS = 2.0
"""How long a run that has ended waits for a store to let its holds go. They lapse by themselves in any case."""


class Holds:
    """All the holds of one run. No thread runs before `start_renewing`, so a planner may take them."""

    def __init__(self) -> None:
        self.holdings: list[Holding] = []
        self._thread: threading.Thread | None = None
        self._wake = threading.Event()
        self._is_stopping = False
        self._due_seconds = time.monotonic() + RENEWAL_SECONDS

    def take(self, holding: "Holding") -> None:
        """Raises RunError if the hold cannot be written now. Each renewal then tries again."""
        self.holdings.append(holding)
        holding.write()

    def write_waiting(self) -> None:
        """Have the thread that renews write the holds now, if any is still unwritten."""
        if not all(each.is_written for each in self.holdings):
            self._due_seconds = 0
            self._wake.set()

    def start_renewing(self) -> None:
        if self.holdings and not self._thread:
            self._is_stopping = False
            self._thread = threading.Thread(target=self._renew, name="holds", daemon=True)
            self._thread.start()
            _renewing.add(self)

    def stop_renewing(self) -> None:
        if thread := self._thread:
            self._is_stopping = True
            self._wake.set()
            thread.join()
            self._thread = None
            _renewing.discard(self)
            # The kernel counts a thread for a moment longer than Python does.
            while os.path.exists(f"/proc/self/task/{thread.native_id}"):
                time.sleep(0.001)

    def release(self) -> None:
        def work() -> None:
            self.stop_renewing()
            while self.holdings:
                self.holdings.pop().release()

        if self.holdings:
            thread = threading.Thread(target=work, name="holds", daemon=True)
            with suppress(RuntimeError):
                thread.start()
                thread.join(RELEASE_SECONDS)

    def _renew(self) -> None:
        # A signal that came to this thread would not wake the main one.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        while not self._is_stopping:
            if time.monotonic() >= self._due_seconds:
                self._due_seconds = time.monotonic() + RENEWAL_SECONDS
                for holding in list(self.holdings):
                    with suppress(BbpipeError):
                        holding.write()
            self._wake.wait(max(0, self._due_seconds - time.monotonic()))
            self._wake.clear()


_renewing: set[Holds] = set()


@contextmanager
def renewals_paused() -> Iterator[None]:
    """Leave this process without a thread that renews holds during the block, so that it may fork."""
    paused = list(_renewing)
    for holds in paused:
        holds.stop_renewing()
    try:
        yield
    finally:
        for holds in paused:
            holds.start_renewing()
