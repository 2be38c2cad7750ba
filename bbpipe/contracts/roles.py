"""The parts that a stage can play in a job. Users know them by these names, as in io.cpus."""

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
