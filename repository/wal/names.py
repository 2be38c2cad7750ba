"""The names of the files that a server archives, and of the objects that hold them."""

import re

SEGMENT = re.compile(r"[0-9A-F]{24}")
HISTORY = re.compile(r"[0-9A-F]{8}\.history")
BACKUP_HISTORY = re.compile(r"[0-9A-F]{24}\.[0-9A-F]{8}\.backup")
PARTIAL_SUFFIX = ".partial"
WAL_FILE = re.compile(rf"{SEGMENT.pattern}(\.partial)?|{HISTORY.pattern}|{BACKUP_HISTORY.pattern}")
"""Matches the name of any file that a server archives."""

STORED_SEGMENT = re.compile(rf"(?P<segment>{SEGMENT.pattern})(\.(?P<length>[0-9A-F]{{8}})\.partial)?")
SPARE = re.compile(r"[0-9A-F]{8}[\w.]+\.[0-9a-f]{16}\.spare", re.ASCII)
"""Matches what `spare_name` gives."""
SEGMENT_FOLDER = re.compile(r"[0-9A-F]{16}")
MARKS_FOLDER = "marked"
"""Holds a tiny file for each segment that has a restore point or sets wal_level to minimal, to spare a search."""
ALONE_FOLDER = "alone"
"""Holds an empty file for each backup after which `expire` has given up the WAL."""


def folder_of(name: str) -> str:
    """A folder holds 4 GiB of one timeline's WAL, or one history file."""
    return name[:16]


def timeline_of(name: str) -> int:
    return int(name[:8], 16)


def unfinished_name(segment: str, length: int) -> str:
    """Each state of an unfinished segment has a name of its own, so that no object is ever replaced."""
    return f"{segment}.{length:08X}{PARTIAL_SUFFIX}"


def spare_name(name: str, digest: str) -> str:
    """The name of a file whose own is taken by an object that can be neither compared nor replaced."""
    return f"{name}.{digest[:16]}.spare"
