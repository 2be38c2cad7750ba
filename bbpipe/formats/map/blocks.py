"""The map's outer layer, which stores a body of any size so that every part of it can be read and checked by itself.

The body is the first *level*. Each level is cut into blocks, whose checksums make up the next level, until one is a
single block. That block's checksum is in the pointer.
"""

import struct
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated

import msgspec
from xxhash import xxh3_64_digest

from bbpipe.pgformats.errors import FormatError

VERSION = 1
MEMBER_PATH = b"pg_wal/xlogtemp.bbpipe-map"
"""The map's name where it is a tar member. pg_verifybackup ignores pg_wal, and a starting server removes the file."""
BLOCK_BYTES = 32 << 10
CACHED_BLOCKS = 256
"""A reader keeps at most this many blocks."""

_CHECKSUM_BYTES = 8
_BLOCKS_PER_CHECK = 256
_SKIPPABLE_MAGIC = 0x184D2A5B

Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]
ReadRange = Callable[[int, int], bytes | bytearray | memoryview]
"""Gives the bytes of the base archive, as it is stored but decrypted, for an offset and a length."""
Prefix = Callable[[int], bytes]
"""Gives what goes before a block of that size, so that the archive's own format passes over the block."""


class MapPointer(msgspec.Struct, frozen=True):
    """Where the map lies in the base archive. It is part of the backup's record."""

    version: int
    offset: Count
    body_bytes: Count
    prefix_bytes: Count
    checksum: str

    @property
    def is_readable(self) -> bool:
        """False for the map of a later release, which is to be ignored."""
        return self.version == VERSION

    @property
    def stored_bytes(self) -> int:
        return stored_bytes(self.body_bytes, self.prefix_bytes)


def skippable_frame(size: int) -> bytes:
    """The prefix in lz4 and zstd."""
    return struct.pack("<II", _SKIPPABLE_MAGIC, size)


def stored_deflate_block(size: int) -> bytes:
    """The prefix in gzip."""
    return struct.pack("<BHH", 0, size, size ^ 0xFFFF)


def no_prefix(size: int) -> bytes:
    return b""


def damaged(what: str) -> FormatError:
    return FormatError(f"the backup's map is damaged: {what}")


def stored_bytes(body_bytes: int, prefix_bytes: int) -> int:
    return sum(size + _blocks_in(size) * prefix_bytes for size in _level_sizes(body_bytes))


class BlockEncoder:
    """Iterate over it for the blocks of all levels, in their order. After that, `checksum` is the pointer's."""

    def __init__(self, body: Iterable[bytes]) -> None:
        self._level = body
        self.checksum = ""

    def __iter__(self) -> Iterator[bytes]:
        while not self.checksum:
            checksums = bytearray()
            for block in _cut(self._level):
                checksums += xxh3_64_digest(block)
                yield block
            assert checksums
            self._level = [bytes(checksums)]
            if len(checksums) == _CHECKSUM_BYTES:
                self.checksum = checksums.hex()


class BlockReader:
    """Reads parts of the body, and gives only bytes that it has checked. Threads may share it."""

    def __init__(self, read: ReadRange, pointer: MapPointer) -> None:
        self._read = read
        self._pointer = pointer
        self._sizes = _level_sizes(pointer.body_bytes)
        self._cache: OrderedDict[tuple[int, int], bytes] = OrderedDict()
        self._lock = threading.Lock()
        self.most_blocks = CACHED_BLOCKS

    def read(self, offset: int, length: int, level: int = 0) -> bytes:
        if not 0 <= offset <= offset + length <= self._sizes[level]:
            raise damaged("it points outside itself")
        if not length:
            return b""
        numbers = range(offset // BLOCK_BYTES, _blocks_in(offset + length))
        blocks = [self._cached(level, number) for number in numbers]
        if missing := [index for index, block in enumerate(blocks) if not block]:
            gap = slice(missing[0], missing[-1] + 1)
            blocks[gap] = self._fetch(level, numbers[gap])
            # Only the blocks at the ends are likely to serve another read.
            self._keep(level, numbers[0], blocks[0])
            self._keep(level, numbers[-1], blocks[-1])
        start = offset % BLOCK_BYTES
        return b"".join(blocks)[start : start + length]

    def check(self) -> None:
        """Read every block, and so every level."""
        count = _blocks_in(self._sizes[0])
        for first in range(0, count, _BLOCKS_PER_CHECK):
            self._fetch(0, range(first, min(count, first + _BLOCKS_PER_CHECK)))

    def _fetch(self, level: int, numbers: range) -> list[bytes]:
        prefix_bytes = self._pointer.prefix_bytes
        if prefix_bytes > _CHECKSUM_BYTES:
            raise damaged("its pointer is impossible")
        if level + 1 < len(self._sizes):
            wanted = self.read(numbers.start * _CHECKSUM_BYTES, len(numbers) * _CHECKSUM_BYTES, level + 1).hex()
        else:
            wanted = self._pointer.checksum
        step = prefix_bytes + BLOCK_BYTES
        *before, level_bytes = (size + _blocks_in(size) * prefix_bytes for size in self._sizes[: level + 1])
        start, stop = numbers.start * step, min(level_bytes, numbers.stop * step)
        stored = memoryview(self._read(self._pointer.offset + sum(before) + start, stop - start))
        blocks = [bytes(stored[at + prefix_bytes : at + step]) for at in range(0, len(stored), step)]
        if len(stored) != stop - start or b"".join(map(xxh3_64_digest, blocks)).hex() != wanted:
            raise damaged("a block does not match its checksum")
        return blocks

    def _cached(self, level: int, number: int) -> bytes:
        with self._lock:
            if block := self._cache.get((level, number), b""):
                self._cache.move_to_end((level, number))
            return block

    def _keep(self, level: int, number: int, block: bytes) -> None:
        with self._lock:
            self._cache[level, number] = block
            if len(self._cache) > self.most_blocks:
                self._cache.popitem(last=False)


def _blocks_in(size: int) -> int:
    return -(-size // BLOCK_BYTES)


def _level_sizes(body_bytes: int) -> list[int]:
    sizes = [body_bytes]
    while sizes[-1] > BLOCK_BYTES:
        sizes.append(_blocks_in(sizes[-1]) * _CHECKSUM_BYTES)
    return sizes


def _cut(pieces: Iterable[bytes]) -> Iterator[bytes]:
    rest = b""
    for piece in pieces:
        rest += piece
        whole_bytes = len(rest) - len(rest) % BLOCK_BYTES
        for start in range(0, whole_bytes, BLOCK_BYTES):
            yield rest[start : start + BLOCK_BYTES]
        rest = rest[whole_bytes:]
    if rest:
        yield rest
