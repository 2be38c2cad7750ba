"""Reads the one-value files of /sys and /proc. Any of them may be missing or hidden, as in a container."""

import os
import re
from pathlib import Path


def read_text(path: Path | str) -> str:
    """The file's content without surrounding white space, or "" if the file cannot be read."""
    try:
        with open(path, "rb", buffering=0) as file:
            return os.fsdecode(file.read() or b"").strip()
    except OSError:
        return ""


def read_number(path: Path | str) -> int:
    """The number that the file starts with, or else 0. That covers "max" and "-1", which mean that no limit is set."""
    words = read_text(path).split()
    return int(words[0]) if words and words[0].isdecimal() else 0


def kernel_version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
