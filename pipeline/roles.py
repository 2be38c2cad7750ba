"""The parts that a stage can play in a job. Users know them by these names, as in io.cpus."""

from collections.abc import Sequence
from enum import StrEnum


class Role(StrEnum):
    """The roles, in the order in which data passes through them: the lanes, then the session, and then the WAL."""

    RECEIVE = "receive"
    PARSE = "parse"
    READ = "read"
    COMPRESS = "compress"
    SPLICE = "splice"
    WRITE = "write"
    UPLOAD = "upload"
    OUTPUT = "output"
    SESSION = "session"
    SESSION_SPLICE = "session-splice"
    SESSION_WRITE = "session-write"
    WAL = "wal"
    WAL_COMPRESS = "wal-compress"
    WAL_WRITE = "wal-write"
    WAL_UPLOAD = "wal-upload"
    FINISH = "finish"


def stage_numbers(count: int) -> Sequence[int | None]:
    """The numbers for `count` stages of one role. A stage that is alone in its role has no number."""
    return range(1, count + 1) if count > 1 else [None]


def stage_name(role: Role, number: int | None) -> str:
    return f"{role}-{number}" if number else role.value
