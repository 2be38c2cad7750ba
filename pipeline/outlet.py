"""Lets code that has no `Context` and no display at hand send a notice to the user."""

import os
from collections.abc import Callable
from contextlib import suppress

from bbpipe.pipeline.messages import Notice

_listeners: dict[int, Callable[[Notice], None]] = {}
"""The listener of each process, by process id, since a forked process cannot use its parent's connections."""


def connect(listener: Callable[[Notice], None]) -> None:
    """Send this process's notices to `listener` from now on. Any thread of the process may call it."""
    _listeners[os.getpid()] = listener


def tell(message: Notice) -> None:
    """Pass a notice to this process's listener, or print it to stderr if there is none."""
    _listeners.get(os.getpid(), _print)(message)


def notice(text: str, hint: str | None = None) -> None:
    tell(Notice("notice", text, hint))


def warn(text: str, hint: str | None = None) -> None:
    tell(Notice("warning", text, hint))


def _print(message: Notice) -> None:
    if message.level != "debug":
        # The text may quote a server, which must not be able to send control characters to the terminal.
        for kind, words in ((message.level, message.text), ("hint", message.hint)):
            if words:
                text = "".join(letter if letter.isprintable() else "?" for letter in words)
                with suppress(OSError):
                    os.write(2, f"bbpipe: {kind}: {text}\n".encode())
