"""The names that bbpipe gives to what it stores: archives, their numbered objects, and its own marks.

A name in a store is text. One that is not UTF-8 has surrogate escapes, as `os.fsdecode` gives them. The patterns are
ASCII, so that no file of the user's passes for one of bbpipe's. Only a path inside a data directory or a tar is bytes.
"""

import re
import time
from collections.abc import Container

from bbpipe.pgformats.archives import MAIN, MANIFEST_NAME, WAL

UNFINISHED_SUFFIX = ".unfinished"
"""The suffix of each file that gets its real name only at the commit."""

UNFINISHED = UNFINISHED_SUFFIX.encode()
"""The same, for a path inside a data directory or a tar."""

JOURNAL_NAME = b"bbpipe.journal"
STORED_MANIFEST_NAME = MANIFEST_NAME.decode()
CLAIM_NAME = "bbpipe" + UNFINISHED_SUFFIX
"""The file that holds the claim of the run that is writing a tar backup. It never holds anything else."""
UNFINISHED_MANIFEST_NAME = STORED_MANIFEST_NAME + UNFINISHED_SUFFIX
"""The manifest of a backup that is not committed. It is empty if the run failed before its manifest came."""
WAL_ARCHIVE_NAME = "bbpipe-wal"
"""The folder of a place that holds its archived WAL."""
LOGBOOK_NAME = "bbpipe-log"
"""The folder of a place that records its drills and its failed backups."""
HOLDS_NAME = "bbpipe-holds"
"""The folder of a place in which runs say what they need of it."""
HOLD_SUFFIX = ".hold"
PINS_NAME = "bbpipe-pins"
"""The folder of a place that says which backups are pinned."""
AGE = ".age"
ENCRYPTED_MANIFEST_NAME = STORED_MANIFEST_NAME + AGE
"""An encrypted backup's whole manifest. The one under the usual name has no checksums, and no table of ranges."""
MAP_COPY_NAME = "backup_map" + AGE
"""The copy of an encrypted backup's map that the next incremental backup reads."""
MAP_COPY_PART = re.compile(r"backup_map\.age(\.\d{6})?", re.ASCII)
_CONTENT_NAME = re.compile(
    rf"(base|pg_wal|\d+)\.tar(\.\w+)?(\.age)?(\.\w+)?|backup_manifest\.age|{MAP_COPY_PART.pattern}", re.ASCII
)
EXPIRED_NAME = "expired" + UNFINISHED_SUFFIX
"""The file that marks a backup as being removed."""
KEPT_NAME = "bbpipe.kept"
"""In a store that lets no young file go, the newest file of a backup. It voids the claim and the mark of expiry."""
PART_NAME = re.compile(
    r"(?P<archive>(?:base|pg_wal|[1-9]\d{0,9})\.tar(?P<suffix>\.gz|\.lz4|\.zst|\.pages)?(?P<age>\.age)?)"
    r"(?:\.(?P<number>\d{6}))?",
    re.ASCII,
)

MERGED_SUFFIX = "-merged"
STAMP = re.compile(rf"\d{{8}}T\d{{6}}Z(?:{MERGED_SUFFIX})?")
"""Matches what stands for {time} in a name: what `time_stamp` gives, with a suffix if the backup is a merged one."""


def time_stamp(seconds: float | None = None) -> str:
    """That time, or the present one, as it stands in a name."""
    return time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(seconds))


def archive_number(name: str) -> int:
    """The number of the archive that has a name such as "base.tar.zst"."""
    stem = name.partition(".")[0]
    return int(stem) if stem.isdigit() else {"base": MAIN, "pg_wal": WAL}[stem]


def part_name(name: str, number: int) -> str:
    """Name one of the numbered objects in which a large file is stored.

    The first has the file's own name, so an archive that fits in one object is a standard archive.
    """
    return f"{name}.{number:06d}" if number else name


def decrypted_name(name: str) -> str | None:
    """The name that an encrypted object of a backup would have in plain text, or None for any other name."""
    is_encrypted = name == ENCRYPTED_MANIFEST_NAME or ((match := PART_NAME.fullmatch(name)) and match["age"])
    return name.replace(AGE, "") if is_encrypted else None


def is_backup_content(name: str) -> bool:
    """Whether it names an archive, one of its numbered objects, or an encrypted manifest or map, finished or not."""
    return bool(_CONTENT_NAME.fullmatch(name.removesuffix(UNFINISHED_SUFFIX)))


def is_expired(names: Container[str]) -> bool:
    """Whether the backup that has these files is being removed."""
    return EXPIRED_NAME in names and not (KEPT_NAME in names and STORED_MANIFEST_NAME in names)


def is_short_lived(name: str) -> bool:
    """Whether a file is soon removed again. A cheaper storage class would charge for weeks of it."""
    return name.endswith((UNFINISHED_SUFFIX, HOLD_SUFFIX, ".partial"))
