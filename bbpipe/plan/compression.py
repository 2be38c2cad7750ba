"""Reads the compression settings, which are written as in pg_basebackup."""

import re

from pgformats.frames import DEFAULT_LEVELS, LEVELS, SUFFIXES, Compression, Method
from pipeline.errors import UsageError


def split_compression(setting: str, text: str) -> tuple[Compression | None, str]:
    """The method, and the detail after its colon."""
    name, _, detail = text.strip().lower().partition(":")
    if name == "none" and not detail:
        return None, ""
    for compression in SUFFIXES:
        if name == compression and re.fullmatch(r"[a-z0-9=,-]*", detail):
            return compression, detail
    raise UsageError(
        f'{setting} is "{text[:40]}", which is no known compression',
        'give lz4, zstd or gzip, with a level if you like, as in "zstd:3"',
    )


def client_method(text: str | None) -> Method | None:
    compression, detail = split_compression("target.compression", text or "none")
    if compression is None:
        return None
    levels = LEVELS[compression]
    level = re.fullmatch(r"(?:level=)?(-?\d{1,6})", detail)
    if detail and not (level and int(level[1]) in levels):
        raise UsageError(
            f'compression algorithm "{compression}" expects a compression level between {levels[0]} and {levels[-1]}',
            f'write it as "{compression}:{DEFAULT_LEVELS[compression]}"',
        )
    return Method(compression, int(level[1]) if level else DEFAULT_LEVELS[compression])
