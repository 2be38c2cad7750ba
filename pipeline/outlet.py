"""Takes notices to the user from code that is far from any stage's context or any display."""

import os
from collections.abc import Callable
from contextlib import suppress

from bbpipe.pipeline.messages import Notice

_listeners: dict[int, Callable[[Notice], None]] = {}
"""By process, since a forked one cannot use its parent's connections."""


def connect(listener: Callable[[Notice], None]) -> None:
    """Send this process's notices there from now on. Any of its threads may call the listener."""
    _listeners[os.getpid()] = listener


def tell(notice: Notice) -> None:
    _listeners.get(os.getpid(), _print)(notice)


def _print(notice: Notice) -> None:
    if notice.level != "debug":
        # The text may quote a server, which must not drive the terminal.
        text = "".join(letter if letter.isprintable() else "?" for letter in notice.text)
        with suppress(OSError):
            os.write(2, f"bbpipe: {notice.level}: {text}\n".encode())
