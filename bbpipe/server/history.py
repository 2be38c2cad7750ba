"""Reads a data directory's own timeline history."""

import os
from collections.abc import Callable

from bbpipe.pgformats.wal import History, history_name
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import RunError
from bbpipe.pipeline.files import read_if_present


class MissingHistory(RunError):
    """A timeline's history file is missing. A server runs well without it, so the loss can go unnoticed."""

    def __init__(self, timeline: int, owner: str) -> None:
        super().__init__(
            f"{owner} lacks pg_wal/{history_name(timeline)}, the history of its timeline",
            "put that file back, from the WAL archive or from another server of the cluster",
        )

    def warn_of_copy(self, context: Context) -> None:
        """Report this as a warning only. That suits a full copy, which can do without the file."""
        context.warn(f"{self.message}; so will the copy, and no new standby can stream from either", self.hint)


def read_history(pgdata: bytes, timeline: int) -> History:
    """The history in a data directory on this host."""
    return history_through(lambda path: read_if_present(os.path.join(pgdata, path)), pgdata, timeline)


def history_through(read: Callable[[bytes], bytes | None], pgdata: bytes, timeline: int) -> History:
    """Read a timeline's history with `read`, which takes a path in `pgdata` and returns None for a missing file."""
    content = b"" if timeline == 1 else read(b"pg_wal/" + history_name(timeline).encode())
    if content is None:
        raise MissingHistory(timeline, os.fsdecode(pgdata))
    return History.parse(timeline, content)
