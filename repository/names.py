"""The names that bbpipe gives to what it stores: archives, their numbered objects, and its own marks."""

import re

from bbpipe.pgformats.archives import MAIN, MANIFEST_NAME, WAL

UNFINISHED = b".unfinished"
"""Ends the name of each file that gets its real name at the commit."""
JOURNAL_NAME = b"bbpipe.journal"
CLAIM_NAME = b"bbpipe" + UNFINISHED
"""Holds the claim of the run that is writing a tar backup there, and never anything else."""
UNFINISHED_MANIFEST_NAME = MANIFEST_NAME + UNFINISHED
"""The manifest of a backup that is not committed. It is empty if the run failed before its manifest came."""
ARCHIVE_NAME = re.compile(rb"(base|pg_wal|\d+)\.tar(\.\w+){0,2}")
"""Finished or not, and any of its numbered objects."""
EXPIRED_NAME = b"expired" + UNFINISHED
"""Marks a backup that is being removed."""
PART_NAME = re.compile(
    rb"(?P<archive>(?P<stem>base|pg_wal|[1-9]\d{0,9})\.tar(?P<suffix>\.gz|\.lz4|\.zst)?)(?:\.(?P<number>\d{6}))?"
)


def archive_number(stem: bytes) -> int:
    return int(stem) if stem.isdigit() else {b"base": MAIN, b"pg_wal": WAL}[stem]


def recorded_archive(name: str) -> int:
    """The number of an archive that `archive_sizes` has named."""
    return archive_number(name.encode().partition(b".")[0])


def part_name(name: bytes, number: int) -> bytes:
    """The first object has the file's own name, so that one which never rolls over is a standard archive."""
    return b"%b.%06d" % (name, number) if number else name
