"""Reads the files in pg_wal/summaries, for when the server is stopped and cannot be asked what they hold."""

import re
import struct
from collections.abc import Iterator

from bbpipe.pgformats.checksums import digest_of
from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.lsn import WalRange
from bbpipe.pgformats.relations import RelationFork

_NAME = re.compile(rb"([0-9A-F]{8})([0-9A-F]{16})([0-9A-F]{16})\.summary")
_MAGIC = struct.pack("<I", 0x652B137B)
_ENTRY = struct.Struct("<IIIIII")
_NO_LIMIT = 0xFFFFFFFF
_CHUNK_BLOCKS = 1 << 16
_BITMAP_WORDS = _CHUNK_BLOCKS // 16
"""A chunk with this many 16-bit words is a bitmap. With fewer, each word is a block's offset in the chunk."""


def parse_summary_name(name: bytes) -> WalRange | None:
    match = _NAME.fullmatch(name)
    return WalRange(*(int(part, 16) for part in match.groups())) if match else None


def summary_rows(data: bytes) -> Iterator[tuple[RelationFork, int, bool]]:
    """Yield the rows that pg_wal_summary_contents() would give for this file.

    Each has a relation fork, a block number, and whether the fork was truncated there (otherwise the block changed).
    """
    if not data.startswith(_MAGIC) or digest_of("crc32c", data[:-4]) != data[-4:]:
        raise FormatError("the WAL summary does not match its own checksum")
    offset = len(_MAGIC)
    try:
        while any(entry := _ENTRY.unpack_from(data, offset)):
            relation, limit, chunk_count = RelationFork(*entry[:4]), entry[4], entry[5]
            word_counts = struct.unpack_from(f"<{chunk_count}H", data, offset + _ENTRY.size)
            offset += _ENTRY.size + 2 * chunk_count
            if limit != _NO_LIMIT:
                yield relation, limit, True
            for chunk, count in enumerate(word_counts):
                words = struct.unpack_from(f"<{count}H", data, offset)
                offset += 2 * count
                for block in _set_bits(words) if count == _BITMAP_WORDS else words:
                    yield relation, chunk * _CHUNK_BLOCKS + block, False
    except struct.error:
        raise FormatError("the WAL summary is cut short") from None


def _set_bits(words: tuple[int, ...]) -> Iterator[int]:
    return (16 * index + bit for index, word in enumerate(words) for bit in range(16) if word >> bit & 1)
