"""Reads a data directory's own timeline history."""

import os

from bbpipe.pgformats.wal import History, history_name
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import RunError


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
    if timeline == 1:
        return History.parse(1, b"")
    try:
        with open(os.path.join(pgdata, b"pg_wal", history_name(timeline).encode()), "rb") as file:
            return History.parse(timeline, file.read())
    except FileNotFoundError:
        raise MissingHistory(timeline, os.fsdecode(pgdata)) from None
