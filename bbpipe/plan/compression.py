"""Reads the compression settings, which are written as in pg_basebackup."""

import re

from bbpipe.formats.frames import DEFAULT_LEVELS, LEVELS, STANDARD, SUFFIXES, Compression, Method
from bbpipe.pipeline.errors import UsageError, spell


def split_compression(setting: str, text: str) -> tuple[Compression | None, str | None]:
    """Split a compression setting into its method, and the detail after the colon if there is any.

    A source.compression in pg_basebackup's form, "server-...", is taken exactly as typed. Any other value is stripped
    and put in lower case.
    """
    is_verbatim = setting == "source.compression" and text.startswith("server-")
    name, colon, detail = (text.removeprefix("server-") if is_verbatim else text.strip().lower()).partition(":")
    methods: dict[str, Compression | None] = {"none": None, **{each: each for each in SUFFIXES}}
    if name not in methods:
        raise UsageError(
            f'{spell(setting)} is "{text[:40]}", which is no known compression',
            f"give {'pages, ' if setting == 'target.compression' else ''}lz4, zstd or gzip, "
            'with a level if you like, as in "zstd:3"',
        )
    if setting == "source.compression" and name not in ("none", *STANDARD):
        raise UsageError(f'the server has no compression "{name}"', f"use {spell('target.compression', name)} instead")
    return methods[name], detail if detail or (colon and is_verbatim) else None


def archive_method(text: str) -> Method:
    """gzip has no frame that its program skips, which an archived file needs for its note. `pages` is not for WAL."""
    method = client_method(text, "archive.compression")
    if not method or method.compression not in ("lz4", "zstd"):
        raise UsageError(f'archive.compression cannot be "{text[:40]}"', 'give zstd or lz4, as in "zstd:3"')
    return method


def client_method(text: str | None, setting: str = "target.compression") -> Method | None:
    compression, detail = split_compression(setting, text or "none")
    if compression is None:
        if detail:
            raise UsageError(f'{spell(setting)} "none" takes no level', 'write just "none"')
        return None
    levels = LEVELS[compression]
    level = re.fullmatch(r"(?:level=)?(-?\d{1,6})", detail or "")
    if detail and not (level and int(level[1]) in levels):
        raise UsageError(
            f'compression algorithm "{compression}" expects a compression level between {levels[0]} and {levels[-1]}',
            f'write it as "{compression}:{DEFAULT_LEVELS[compression]}"',
        )
    return Method(compression, int(level[1]) if level else DEFAULT_LEVELS[compression])
