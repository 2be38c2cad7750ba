"""The table of a tar backup's ranges, by which a restore can skip what a directory holds already.

docs/formats.md gives the layout. The hashes cover only the files' paths, sizes and content, and none of the tar.
"""

import base64
import zlib
from collections.abc import Iterable, Sequence
from typing import Annotated

import msgspec
from xxhash import xxh3_128

from bbpipe.pgformats.errors import FormatError

ATOM_BYTES = 128 << 10
"""A file is hashed in atoms of this size, so a range may start only at a multiple of it."""
PREFIX = b"pg_wal/bbpipe-ranges-1:"
"""The table is stored as the names of entries in the manifest, each of which has this prefix."""
SLICE_BYTES, GOOD_SLICES = 8 << 20, 1 << 17
"""A large file's slices have about `SLICE_BYTES`, or more if a backup would otherwise have over `GOOD_SLICES`."""
MAX_TABLE_BYTES = 1 << 30

_ENTRY_BYTES = 48 << 10
_DIGEST_BYTES = 16
_Count = Annotated[int, msgspec.Meta(ge=0)]


class Range(msgspec.Struct, array_like=True, gc=False):
    """A stretch of an archive that can be decompressed by itself. An archive's ranges follow each other with no gap.

    It is either a run of whole members, or a slice of one large file. A file's first slice also has its tar header.
    """

    archive: int
    path: bytes
    """The path of the first file, as the manifest gives it. A run's other files follow that one in the manifest."""
    files: _Count
    """How many files a run has. It is 0 for a slice."""
    offset: _Count
    """Where in its file a slice starts."""
    content_bytes: _Count
    digest: bytes = b""
    """The range's `RangeHash`. It is empty if the range has something that a restore needs in any case."""
    stored_bytes: _Count = 0

    @property
    def is_slice(self) -> bool:
        return not self.files and bool(self.digest)


class RangeTable(msgspec.Struct, array_like=True):
    archive_bytes: dict[str, int]
    """The size of each stored file. The table says nothing of one that has since been packed anew."""
    ranges: list[Range]


class RangeHash:
    """Hashes each atom with its path and offset, and XORs the hashes. So ranges can be joined without their content."""

    def __init__(self) -> None:
        self._value = 0
        self._atom = xxh3_128()
        self._suffix = b""
        self._atom_start, self._room = 0, ATOM_BYTES

    def begin_file(self, path: bytes, size: int, offset: int) -> None:
        assert not offset % ATOM_BYTES
        self._end_begun_atom()
        self._suffix, self._atom_start = b"\0%b\0%d\0" % (path, size), offset
        if not size:
            self._value ^= xxh3_128(self._suffix).intdigest()

    def update(self, pieces: Iterable[memoryview]) -> None:
        add, room = self._atom.update, self._room
        for view in pieces:
            while len(view) > room:
                add(view[:room])
                self._end_atom()
                view, room = view[room:], ATOM_BYTES
            add(view)
            room -= len(view)
        self._room = room

    def take(self) -> bytes:
        """The digest of all that came since the last call. Inside a file, call this only at the end of an atom."""
        self._end_begun_atom()
        value, self._value = self._value, 0
        return value.to_bytes(_DIGEST_BYTES)

    def _end_begun_atom(self) -> None:
        if self._room < ATOM_BYTES:
            self._end_atom()
            self._room = ATOM_BYTES

    def _end_atom(self) -> None:
        atom = self._atom
        atom.update(b"%b%d" % (self._suffix, self._atom_start))
        self._value ^= atom.intdigest()
        atom.reset()
        self._atom_start += ATOM_BYTES


def decode_table(paths: Sequence[bytes]) -> RangeTable:
    try:
        packed = b"".join(base64.urlsafe_b64decode(path.rpartition(b":")[2]) for path in paths)
        inflater = zlib.decompressobj()
        table = msgspec.msgpack.decode(inflater.decompress(packed, MAX_TABLE_BYTES), type=RangeTable)
        if inflater.eof and not inflater.unused_data:
            return table
    except (ValueError, zlib.error, msgspec.DecodeError):
        pass
    raise FormatError("the table of ranges in the manifest is damaged")
