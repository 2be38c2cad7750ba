"""Fails a run whose target has stopped taking data while the server holds WAL for it."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import RunError

LOOK_SECONDS = 1.0


@contextmanager
def bounded_stall(limit_seconds: float, context: Context) -> Iterator[None]:
    """Fail the run if, during the block, the stage waits that long for its output and passes no byte on.

    A limit of 0 means that it may wait for ever.
    """
    ended = threading.Event()

    def watch() -> None:
        before, since = context.meter.sample(context.name), time.monotonic()
        while not ended.wait(LOOK_SECONDS):
            now = context.meter.sample(context.name)
            if now.bytes != before.bytes or now.blocked_seconds == before.blocked_seconds:
                since = time.monotonic()
            elif time.monotonic() - since > limit_seconds:
                raise RunError(
                    f"the target has taken nothing for {limit_seconds:g} s, while the server holds WAL for this backup",
                    "check the target's disk, store or reader; if it may pause for longer, raise wal.stall_seconds",
                )
            before = now

    if limit_seconds:
        context.spawn(watch, "stall")
    try:
        yield
    finally:
        ended.set()
