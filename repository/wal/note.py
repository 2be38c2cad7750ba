"""An archived file: a note in a frame that the standard programs skip, and then the file in one compressed frame."""

import struct
from collections.abc import Iterator

import msgspec
from xxhash import xxh3_128_hexdigest

from bbpipe.formats.compression import Decompressor, compression_of
from bbpipe.pgformats.checksums import digest_of
from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.wal.walk import Outline

VERSION = 1
USUAL_NOTE_BYTES = 4096
"""Nearly every note fits in this much of an object's start."""

_HEADER = struct.Struct("<II10sH4s")
_SKIPPABLE_MAGIC, _SKIPPABLE_HEADER_BYTES = 0x184D2A5C, 8
_MAGIC = b"bbpipe-wal"


class Note(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    name: str
    """The object's own name, by which one that was put in another's place is noticed."""
    system_id: int
    size: int
    frame_bytes: int
    frame_digest: str
    outline: Outline | None = None
    """The outline of a segment. A history file has none."""
    digest: str | None = None
    """The digest of a history file's content. A segment has none."""
    ancestry: dict[int, int] | None = None
    """Only in the readable note of an encrypted history file: each earlier timeline, and the LSN at which it ends."""


def encode_object(note: Note, frame: bytes | memoryview) -> bytes:
    text = msgspec.json.encode(note)
    length = _HEADER.size - _SKIPPABLE_HEADER_BYTES + len(text)
    return b"".join([_HEADER.pack(_SKIPPABLE_MAGIC, length, _MAGIC, VERSION, digest_of("crc32c", text)), text, frame])


def measure_note(start: bytes) -> int:
    """How many of an object's first bytes its note takes."""
    if len(start) < _HEADER.size:
        raise FormatError(f"it has only {len(start)} bytes")
    skippable, length, magic, version, _ = _HEADER.unpack_from(start)
    if (skippable, magic) != (_SKIPPABLE_MAGIC, _MAGIC):
        raise FormatError("it does not start with bbpipe's note")
    if version != VERSION:
        raise FormatError(f"its note has version {version}, which this release does not know")
    return _SKIPPABLE_HEADER_BYTES + int(length)


def decode_note(start: bytes) -> Note:
    text = start[_HEADER.size : measure_note(start)]
    try:
        if digest_of("crc32c", text) == _HEADER.unpack_from(start)[4]:
            return msgspec.json.decode(text, type=Note)
    except (ValueError, msgspec.DecodeError):
        pass
    raise FormatError("its note is damaged")


def decode_object(data: bytes) -> tuple[Note, memoryview]:
    """The note, and the frame that has been checked against it."""
    note, frame = decode_note(data), memoryview(data)[measure_note(data) :]
    require_frame(note, frame, xxh3_128_hexdigest(frame))
    return note, frame


def require_frame(note: Note, frame: memoryview, digest: str) -> None:
    if len(frame) != note.frame_bytes:
        raise FormatError(f"its data has {len(frame)} bytes, but was written with {note.frame_bytes}")
    if digest != note.frame_digest:
        raise FormatError("its data does not match its checksum")


def unpacked(note: Note, frame: memoryview) -> Iterator[bytes]:
    if not (compression := compression_of(bytes(frame[:4]))):
        raise FormatError("its data is in no known compression")
    decompressor, size = Decompressor(compression), 0
    for piece in decompressor.feed(frame):
        size += len(piece)
        if size > note.size:
            break
        yield piece
    if size != note.size:
        raise FormatError(f"its data does not unpack to {note.size} bytes")
    decompressor.finish()
