"""Tar as PostgreSQL writes it, and as GNU tar repacks it. The decoder accepts input split anywhere."""

import re
import struct
from collections.abc import Callable, Iterator
from enum import Enum
from functools import lru_cache
from zlib import adler32

import msgspec

from bbpipe.pgformats._native import tar_fields
from bbpipe.pgformats.errors import FormatError, shown

BLOCK_BYTES = 512
TERMINATOR = bytes(2 * BLOCK_BYTES)
MAX_NAME_BYTES = 4095
MAX_EXTENSION_BYTES = 1 << 16
"""The limit on the size of a pax header or a GNU long name."""
MAX_MEMBER_BYTES = 1 << 44

_EMPTY_BLOCK = bytes(BLOCK_BYTES)
_PLAIN_PATH = re.compile(rb"\w+(?:/\w+)*")
_CHECKSUM = slice(148, 156)
_HEADER = struct.Struct("100s 48s 8x 101s 40s 32s 183s")
"""The name; five numbers; the checksum; the type and link target; the magic and user; the group; the device numbers."""
_SAME_IN_ALL = (b"ustar\x0000postgres", b"postgres", b"0000000 0000000 ")


class Kind(Enum):
    FILE = b"0"
    LINK = b"2"
    DIRECTORY = b"5"


_KINDS = {b"\0": Kind.FILE, **{kind.value: kind for kind in Kind}}
_EXTENSIONS = (b"L", b"K", b"x", b"g")


class TarMember(msgspec.Struct, gc=False):
    """A file's `TarMember` is followed by `Body` events with all its bytes, and then by `FileEnds`."""

    kind: Kind
    path: bytes
    """A relative path with no empty, "." or ".." part."""
    size: int
    mode: int
    link_target: bytes
    header: bytes
    """The member's header block. It is empty if extended headers gave the member its name, link target or size."""


class Body(msgspec.Struct, gc=False):
    pieces: list[memoryview]
    size: int


class FileEnds:
    pass


Event = TarMember | Body | FileEnds
_FILE_ENDS = FileEnds()


class TarDecoder:
    def __init__(self, on_damage: Callable[[FormatError], None] | None = None) -> None:
        """Without `on_damage`, a bad header raises FormatError.

        With it, the error goes to `on_damage`, and the input is skipped up to the next good header.
        """
        self._on_damage = on_damage
        self._skipping = False
        self._path = b""
        self._body_left = self._padding_left = 0
        self._gathered = bytearray()
        self._wanted_bytes = BLOCK_BYTES
        self._extension = b""
        self._overrides: dict[bytes, bytes] = {}
        self._terminated = False

    def feed(self, pieces: list[memoryview]) -> Iterator[Event]:
        if (total := sum(map(len, pieces))) < self._body_left:
            self._body_left -= total
            yield Body(pieces, total)
            return
        body: list[memoryview] = []
        body_bytes = 0
        for piece in pieces:
            rest_bytes = len(piece)
            while rest_bytes:
                # The server sends a header, a body and its padding as separate pieces, so few need cutting.
                wanted_bytes = self._body_left or self._padding_left or self._wanted_bytes - len(self._gathered)
                if rest_bytes > wanted_bytes:
                    part, piece, count = piece[:wanted_bytes], piece[wanted_bytes:], wanted_bytes
                else:
                    part, count = piece, rest_bytes
                rest_bytes -= count
                if self._body_left:
                    body.append(part)
                    body_bytes += count
                    self._body_left -= count
                    if not self._body_left:
                        yield Body(body, body_bytes)
                        yield _FILE_ENDS
                        body, body_bytes = [], 0
                elif self._padding_left:
                    self._padding_left -= count
                elif member := self._gather(part):
                    yield member
                    if not member.size and member.kind is Kind.FILE:
                        yield _FILE_ENDS
        if body:
            yield Body(body, body_bytes)

    def finish(self) -> None:
        """Check that the input ended between members. A terminator is optional, as PostgreSQL 13 and 14 send none."""
        if self._body_left or self._padding_left:
            raise FormatError(f"the archive ends inside {shown(self._path)}")
        if any(self._gathered) or self._extension or self._overrides:
            raise FormatError("the archive ends inside a header")

    def _gather(self, part: memoryview) -> TarMember | None:
        """Collect a header or the body of an extended header. Return the member once its own header is complete."""
        if len(part) == self._wanted_bytes:
            block = part.tobytes()
        else:
            self._gathered += part
            if len(self._gathered) < self._wanted_bytes:
                return None
            block = bytes(self._gathered)
            self._gathered.clear()
        if self._extension:
            self._read_extension(block)
            return None
        try:
            member = self._read_header(block)
        except FormatError as error:
            if not self._on_damage:
                raise
            if not self._skipping:
                self._on_damage(error)
            self._skipping, self._terminated = True, False
            return None
        if member is not None:
            self._skipping = False
        return member

    def _read_header(self, header: bytes) -> TarMember | None:
        if header == _EMPTY_BLOCK:
            self._terminated = not self._skipping
            return None
        if self._terminated:
            raise FormatError(f"there is data past the end of the archive, {self._place()}")
        if not (fields := tar_fields(header)):
            raise FormatError(f"the tar header {self._place()} is damaged")
        flag, name, link, size, mode = fields
        if flag in _EXTENSIONS:
            if not 0 < size <= MAX_EXTENSION_BYTES:
                raise FormatError(
                    f"the extended header {self._place()} has {size} bytes; the limit is {MAX_EXTENSION_BYTES}"
                )
            self._extension, self._wanted_bytes = flag, size
            return None
        if overrides := self._overrides:
            name, link = overrides.get(b"path", name), overrides.get(b"linkpath", link)
            size = _decimal(overrides.get(b"size", b"%d" % size))
            self._overrides, header = {}, b""
        self._path = clean_path(name)
        kind = _KINDS.get(flag)
        if kind is None or (not self._path and kind is not Kind.DIRECTORY):
            raise FormatError(f"{shown(name)} is not a plain file, a directory or a symbolic link")
        if not 0 <= size <= (MAX_MEMBER_BYTES if kind is Kind.FILE else 0):
            raise FormatError(f"{shown(name)} declares the impossible size {size}")
        self._body_left, self._padding_left = size, padding_bytes(size)
        return TarMember(kind, self._path, size, mode & 0o777, link, header) if self._path else None

    def _place(self) -> str:
        return f"after {shown(self._path)}" if self._path else "at the start"

    def _read_extension(self, body: bytes) -> None:
        if self._extension == b"x":
            self._overrides.update(_pax_records(body))
        elif self._extension != b"g":
            self._overrides[b"path" if self._extension == b"L" else b"linkpath"] = body.rstrip(b"\0")
        self._extension, self._wanted_bytes = b"", BLOCK_BYTES
        self._padding_left = padding_bytes(len(body))


def clean_path(name: bytes) -> bytes:
    """A member's name in normal form. A name that could lead out of the archive's directory is refused."""
    if len(name) <= MAX_NAME_BYTES and _PLAIN_PATH.fullmatch(name):
        return name
    parts = name.split(b"/")
    if not parts[0] or b".." in parts or b"\0" in name:
        raise FormatError(f"the name {shown(name)} leads outside the archive")
    if len(name) > MAX_NAME_BYTES:
        raise FormatError(f"the name {shown(name)} is longer than {MAX_NAME_BYTES} bytes")
    return b"/".join(part for part in parts if part not in (b"", b"."))


def is_header_of(header: bytes, kind: Kind, path: bytes, size: int, mode: int, link_target: bytes) -> bool:
    """Whether the block is an intact header, from which a `TarDecoder` would make just this member."""
    if not (fields := tar_fields(header)):
        return False
    flag, name, link, its_size, its_mode = fields
    if _KINDS.get(flag) is not kind or its_size != size or its_mode & 0o777 != mode:
        return False
    try:
        is_same_link = kind is not Kind.LINK or link.rstrip(b"/") == link_target.rstrip(b"/")
        return is_same_link and (name == path or clean_path(name) == path)
    except FormatError:
        return False


def padding_bytes(size: int) -> int:
    return -size % BLOCK_BYTES


def make_header(
    kind: Kind, path: bytes, size: int, mode: int, *, mtime: int, uid: int, gid: int, link_target: bytes = b""
) -> bytes:
    """A header in PostgreSQL's dialect, which has no long names."""
    if max(len(path), len(link_target)) > 99:
        raise FormatError(f"the name or link target of {shown(path)} is longer than tar's 99 bytes")
    name = path if kind is Kind.FILE else path + b"/"
    numbers = _mode_and_owner(mode, uid, gid) + _encoded(size, 12) + _encoded(mtime, 12)
    return sealed(bytearray(_HEADER.pack(name, numbers, kind.value + link_target, *_SAME_IN_ALL)))


@lru_cache(maxsize=16)
def _mode_and_owner(mode: int, uid: int, gid: int) -> bytes:
    return _encoded(mode, 8) + _encoded(uid, 8) + _encoded(gid, 8)


def resized_header(header: bytes, size: int) -> bytes:
    """The same header for a file of another size."""
    return sealed(bytearray(header[:124] + _encoded(size, 12) + header[136:]))


def sealed(header: bytearray) -> bytes:
    """Fill in the header's checksum, and return the finished header."""
    header[_CHECKSUM] = b" " * 8
    header[_CHECKSUM] = _encoded(_byte_sum(bytes(header)), 8)
    return bytes(header)


def _byte_sum(header: bytes) -> int:
    # For up to 256 bytes, the low half of their Adler-32 is their sum plus one. That is quicker than `sum`.
    return (adler32(header[:256]) & 0xFFFF) + (adler32(header[256:]) & 0xFFFF) - 2


def _encoded(value: int, width: int) -> bytes:
    """A numeric field in octal, or in GNU's base-256 form if the value is too large for that."""
    return b"%0*o " % (width - 1, value) if value < 8 ** (width - 1) else b"\x80" + value.to_bytes(width - 1)


def _decimal(text: bytes) -> int:
    return int(text) if text.isdigit() and len(text) < 20 else -1


def _pax_records(body: bytes) -> Iterator[tuple[bytes, bytes]]:
    while body:
        length = _decimal(body[:20].partition(b" ")[0])
        key, equals, value = body[:length].partition(b" ")[2].partition(b"=")
        if not (0 < length <= len(body) and equals and value.endswith(b"\n")):
            raise FormatError("a pax header is malformed")
        if key.startswith(b"GNU.sparse."):
            raise FormatError("the archive has sparse members; repack it without --sparse")
        if key in (b"path", b"linkpath", b"size"):
            yield key, value[:-1]
        body = body[length:]
