"""The names that bbpipe gives to what it stores: archives, their numbered objects, and its own marks."""

import re
import time
from collections.abc import Container

from bbpipe.pgformats.archives import MAIN, MANIFEST_NAME, WAL

UNFINISHED = b".unfinished"
"""The suffix of each file that gets its real name only at the commit."""
JOURNAL_NAME = b"bbpipe.journal"
CLAIM_NAME = b"bbpipe" + UNFINISHED
"""The file that holds the claim of the run that is writing a tar backup. It never holds anything else."""
UNFINISHED_MANIFEST_NAME = MANIFEST_NAME + UNFINISHED
"""The manifest of a backup that is not committed. It is empty if the run failed before its manifest came."""
WAL_ARCHIVE_NAME = "bbpipe-wal"
"""The folder of a place that holds its archived WAL."""
LOGBOOK_NAME = "bbpipe-log"
"""The folder of a place that records its drills and its failed backups."""
HOLDS_NAME = "bbpipe-holds"
"""The folder of a place in which runs say what they need of it."""
HOLD_SUFFIX = b".hold"
AGE = b".age"
ENCRYPTED_MANIFEST_NAME = MANIFEST_NAME + AGE
"""An encrypted backup's whole manifest. The one under the usual name has no checksums, and no table of ranges."""
_CONTENT_NAME = re.compile(rb"(base|pg_wal|\d+)\.tar(\.\w+)?(\.age)?(\.\w+)?|backup_manifest\.age")
EXPIRED_NAME = b"expired" + UNFINISHED
"""The file that marks a backup as being removed."""
KEPT_NAME = b"bbpipe.kept"
"""In a store that lets no young file go, the newest file of a backup. It voids the claim and the mark of expiry."""
PART_NAME = re.compile(
    rb"(?P<archive>(?P<stem>base|pg_wal|[1-9]\d{0,9})\.tar(?P<suffix>\.gz|\.lz4|\.zst)?(?P<age>\.age)?)"
    rb"(?:\.(?P<number>\d{6}))?"
)

STAMP = re.compile(r"\d{8}T\d{6}Z")
"""Matches what `time_stamp` gives."""


def time_stamp(seconds: float | None = None) -> str:
    """That time, or the present one, as it stands in a name."""
    return time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(seconds))


def archive_number(stem: bytes) -> int:
    return int(stem) if stem.isdigit() else {b"base": MAIN, b"pg_wal": WAL}[stem]


def recorded_archive(name: str) -> int:
    """Return the archive number for a name in a record's `parts`, such as "base.tar.zst"."""
    return archive_number(name.encode().partition(b".")[0])


def part_name(name: bytes, number: int) -> bytes:
    """Name one of the numbered objects in which a large file is stored.

    The first has the file's own name, so an archive that fits in one object is a standard archive.
    """
    return b"%b.%06d" % (name, number) if number else name


def decrypted_name(name: bytes) -> bytes | None:
    """The name that an encrypted object of a backup would have in plain text, or None for any other name."""
    is_encrypted = name == ENCRYPTED_MANIFEST_NAME or ((match := PART_NAME.fullmatch(name)) and match["age"])
    return name.replace(AGE, b"") if is_encrypted else None


def is_backup_content(name: bytes) -> bool:
    """Whether it names an archive, one of its numbered objects or an encrypted manifest, finished or not."""
    return bool(_CONTENT_NAME.fullmatch(name.removesuffix(UNFINISHED)))


def is_expired(names: Container[bytes]) -> bool:
    """Whether the backup that has these files is being removed."""
    return EXPIRED_NAME in names and not (KEPT_NAME in names and MANIFEST_NAME in names)


def is_short_lived(name: bytes) -> bool:
    """Whether a file is soon removed again. A cheaper storage class would charge for weeks of it."""
    return name.endswith((UNFINISHED, HOLD_SUFFIX, b".partial"))
