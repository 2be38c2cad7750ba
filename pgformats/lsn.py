"""Positions in the write-ahead log."""

import re

import msgspec

from bbpipe.pgformats.errors import FormatError

_LSN = re.compile(r"([0-9A-Fa-f]{1,8})/([0-9A-Fa-f]{1,8})")


class WalPoint(msgspec.Struct, frozen=True):
    timeline: int
    lsn: int


class WalRange(msgspec.Struct, frozen=True):
    timeline: int
    start_lsn: int
    end_lsn: int


def parse_lsn(text: str) -> int:
    """Read an LSN written as HI/LO."""
    match = _LSN.fullmatch(text)
    if not match:
        raise FormatError(f"{text[:40]!r} is not an LSN")
    return int(match[1], 16) << 32 | int(match[2], 16)


def format_lsn(lsn: int, low_digits: int = 0) -> str:
    return f"{lsn >> 32:X}/{lsn & 0xFFFFFFFF:0{low_digits}X}"
