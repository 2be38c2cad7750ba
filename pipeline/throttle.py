"""Limits the rate at which a stage handles bytes."""

import time

from bbpipe.pipeline.context import TICK_SECONDS, Context

CREDIT_SECONDS = 0.02
"""How much lost time a stage may make up. It covers sleeps that run over, but a longer pause earns no burst."""


class Throttle:
    def __init__(self, bytes_per_second: int | None, context: Context) -> None:
        self._rate = bytes_per_second
        self._context = context
        self._due = 0.0

    def pace(self, count: int) -> None:
        if self._rate:
            self._due = max(self._due, time.monotonic() - CREDIT_SECONDS) + count / self._rate
            while (early_seconds := self._due - time.monotonic()) > 0:
                with self._context.timed(self._context.starved):
                    time.sleep(min(early_seconds, TICK_SECONDS))
