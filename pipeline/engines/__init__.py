"""Asynchronous reads and writes, through io_uring or a thread pool."""

from collections.abc import Callable
from typing import Any, Literal

from bbpipe.pipeline.engines.base import Engine, Transfer
from bbpipe.pipeline.engines.uring import UringEngine
from bbpipe.pipeline.errors import RunError

__all__ = ["Engine", "EngineChoice", "Transfer", "open_engine"]

EngineChoice = Literal["auto", "io_uring", "threads"]


def open_engine(
    choice: EngineChoice, depth: int, notice: Callable[[str], None], threads: int | None = None
) -> Engine[Any]:
    """Open the chosen engine. With "auto", a host without io_uring gets threads and a notice."""
    if choice != "threads":
        try:
            return UringEngine(depth)
        except OSError as error:
            cause = f"io_uring is not available ({error.strerror})"
            if choice == "io_uring":
                raise RunError(
                    cause,
                    'allow it (the seccomp profile, sysctl kernel.io_uring_disabled), or set io.engine = "auto"',
                ) from error
            notice(f"{cause}; using threads instead")
    from bbpipe.pipeline.engines.threads import ThreadEngine

    return ThreadEngine(depth, threads)
