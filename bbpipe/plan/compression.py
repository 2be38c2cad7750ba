"""Reads the compression settings, which are written as in pg_basebackup."""

import re

from pgformats.frames import SUFFIXES, Compression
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
