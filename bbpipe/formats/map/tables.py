"""What the map's body consists of: the pages' hashes, then tables, then the root that lists those, and its size.

Tables and the root are MessagePack, compressed with zlib. A reader ignores the fields that it does not know.
"""

import struct
from typing import Annotated, Any, TypeVar

import msgspec
from xxhash import xxh3_64_intdigest
from zlib_ng import zlib_ng

from bbpipe.formats.map.blocks import Count, damaged
from bbpipe.pgformats.archives import MAIN, is_listed
from bbpipe.pgformats.relations import PAGE_BYTES
from bbpipe.pgformats.tar import BLOCK_BYTES, MAX_MEMBER_BYTES, padding_bytes

HASH_BYTES = 8
ROOT_SIZE = struct.Struct("<I")
MAX_TABLE_BYTES, MAX_ROOT_BYTES = 1 << 20, 16 << 20
"""These limit the size both before and after compression."""
MAX_FRAME_BYTES = 1 << 30

_ERRORS: tuple[Any, ...] = (ValueError, RecursionError, zlib_ng.error, msgspec.DecodeError)

Table = TypeVar("Table")
_FrameBytes = Annotated[int, msgspec.Meta(gt=0, le=MAX_FRAME_BYTES)]


class FrameTable(msgspec.Struct):
    """The sizes of frames that follow each other."""

    stored_bytes: list[_FrameBytes]
    tar_bytes: list[_FrameBytes]


class MemberTable(msgspec.Struct):
    """Members that follow each other in one archive. Each has one header block, so their sizes give their places."""

    kinds: bytes
    """The type flag of each."""
    paths: list[bytes]
    sizes: list[Annotated[int, msgspec.Meta(ge=0, le=MAX_MEMBER_BYTES)]]
    modes: list[Annotated[int, msgspec.Meta(ge=0, le=0o7777)]]
    details: list[bytes]
    """A link's target, or an incremental file's header without its padding."""


class Bucket(msgspec.Struct):
    """Leads from a path to the tables that may have it."""

    tags: bytes
    """Two bytes for each member."""
    tables: list[Count]
    """For each member, the number of its table, counted through all archives."""


class TableRef(msgspec.Struct, frozen=True, array_like=True, gc=False):
    offset: Count
    length: Count
    tar_offset: Count = 0
    """Where the table's first frame or member starts in the tar."""
    start: Count = 0
    """Where the first frame is stored, or how many hashes come before the first member's."""


class MappedArchive(msgspec.Struct, frozen=True):
    number: Count
    tar_bytes: Count
    """Where the last member ends, with its padding. The terminator, and the map as a member, come after that."""
    frames: list[TableRef]
    """Empty if the archive is not compressed."""
    members: list[TableRef]


class Root(msgspec.Struct, frozen=True):
    seed: Annotated[int, msgspec.Meta(ge=0)] | None
    """The seed of the pages' hashes, or None if the map has none."""
    archives: list[MappedArchive]
    buckets: list[TableRef]


def hashed_pages(archive: int, path: bytes, size: int) -> int:
    """How many hashes a member has, in a map that has any. Each whole page of a file has one, unless it is WAL."""
    return size // PAGE_BYTES if archive != MAIN or is_listed(path) else 0


def member_bytes(size: int) -> int:
    return BLOCK_BYTES + size + padding_bytes(size)


def key_of(archive: int, path: bytes) -> int:
    return xxh3_64_intdigest(path, archive)


def split_key(key: int, buckets: int) -> tuple[int, bytes]:
    """The number of a key's bucket, and its tag."""
    return (key >> 16) % buckets, (key & 0xFFFF).to_bytes(2, "little")


def encode_table(table: msgspec.Struct) -> bytes:
    return zlib_ng.compress(msgspec.msgpack.encode(table), 4)


def decode_table(stored: bytes, table_type: type[Table], most_bytes: int) -> Table:
    try:
        inflater = zlib_ng.decompressobj()
        encoded = inflater.decompress(stored, most_bytes)
        if inflater.eof and not inflater.unused_data:
            return msgspec.msgpack.decode(encoded, type=table_type)
    except _ERRORS:
        pass
    raise damaged("a table cannot be decoded")
