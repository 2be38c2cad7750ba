"""How archives are compressed, and the index that ends those of earlier releases. docs/formats.md gives its layout.

The index divides an archive into spans. A span is a run of frames that starts at a tar header and holds whole
members, so each span can be decompressed and parsed without the others.
"""

import struct
from typing import Literal

import msgspec

from bbpipe.pgformats.checksums import digest_of
from bbpipe.pgformats.errors import FormatError

Compression = Literal["gzip", "lz4", "zstd", "pages"]
SUFFIXES: dict[Compression, str] = {"gzip": ".gz", "lz4": ".lz4", "zstd": ".zst", "pages": ".pages"}
STANDARD: tuple[Compression, ...] = ("gzip", "lz4", "zstd")
"""Those that PostgreSQL has too."""
LEVELS: dict[Compression, range] = {
    "gzip": range(1, 10),
    "lz4": range(1, 13),
    "zstd": range(-131072, 23),
    "pages": range(1, 20),
}
DEFAULT_LEVELS: dict[Compression, int] = {"gzip": 6, "lz4": 1, "zstd": 3, "pages": 1}

VERSION = 1
MAX_SPANS = 1 << 24
TAIL_BYTES = 256
"""`measure_index` needs no more than this many bytes from the end of an archive."""
GZIP_HEADER = b"\x1f\x8b\x08\0\0\0\0\0\0\x03"

_MAGIC = b"bbpipeix"
_SPAN = struct.Struct("<QQ")
_FOOTER = struct.Struct("<4sII8s")
_SKIPPABLE_FRAME = struct.Struct("<II")
_SKIPPABLE_MAGIC = 0x184D2A5B

# gzip has no skippable frame, so there the index is hidden in empty stored blocks. Deflate ignores the bits that pad
# a stored block's header, which lets each block carry one hex digit.
_EMPTY_BLOCK = b"\0\0\0\xff\xff"
_LAST_BLOCK = b"\x01\0\0\xff\xff"
_GZIP_TRAILER = struct.Struct("<II")
_GZIP_END_BYTES = len(_LAST_BLOCK) + _GZIP_TRAILER.size
_DIGITS, _CARRIERS = b"0123456789abcdef", bytes(range(0, 256, 16))


class Method(msgspec.Struct, frozen=True):
    compression: Compression
    level: int


class Span(msgspec.Struct, frozen=True):
    offset: int
    stored_bytes: int
    tar_bytes: int


def gzip_trailer(crc32: int, tar_bytes: int) -> bytes:
    """What ends a gzip member after its last frame."""
    return _LAST_BLOCK + _GZIP_TRAILER.pack(crc32, tar_bytes % (1 << 32))


def measure_index(compression: Compression, tail: bytes) -> int | None:
    """How many of the archive's last bytes `decode_index` needs.

    None means that there is no index that this release knows, and the archive must be read as a stream.
    """
    footer = _unwrapped(compression, tail, _FOOTER.size)
    if len(footer) < _FOOTER.size:
        return None
    _, count, version, magic = _FOOTER.unpack(footer)
    if (magic, version) != (_MAGIC, VERSION):
        return None
    if count > MAX_SPANS:
        raise FormatError(f"the archive's index declares {count} spans; the limit is {MAX_SPANS}")
    index_bytes: int = count * _SPAN.size + _FOOTER.size
    if compression == "gzip":
        return 2 * len(_EMPTY_BLOCK) * index_bytes + _GZIP_END_BYTES
    return _SKIPPABLE_FRAME.size + index_bytes


def decode_index(compression: Compression, ending: bytes, archive_bytes: int) -> list[Span]:
    """Decode the index from `ending`, which is as many of the archive's last bytes as `measure_index` asked for.

    The spans cover all of the archive before `ending`, except for gzip's header.
    """
    damaged = FormatError("the index at the end of the archive is damaged")
    if measure_index(compression, ending) != len(ending):
        raise damaged
    checksum, count, _, _ = _FOOTER.unpack(_unwrapped(compression, ending, _FOOTER.size))
    entries = _unwrapped(compression, ending, count * _SPAN.size + _FOOTER.size)[: -_FOOTER.size]
    if len(entries) != count * _SPAN.size or digest_of("crc32c", entries) != checksum:
        raise damaged
    spans = []
    offset = len(GZIP_HEADER) if compression == "gzip" else 0
    for stored_bytes, tar_bytes in _SPAN.iter_unpack(entries):
        spans.append(Span(offset, stored_bytes, tar_bytes))
        offset += stored_bytes
    if offset + len(ending) != archive_bytes:
        raise FormatError(f"the archive has {archive_bytes} bytes, but its index says {offset + len(ending)}")
    if compression == "gzip":
        blocks = bytearray(_EMPTY_BLOCK * (len(ending[:-_GZIP_END_BYTES]) // len(_EMPTY_BLOCK)))
        blocks[:: len(_EMPTY_BLOCK)] = ending[: -_GZIP_END_BYTES : len(_EMPTY_BLOCK)]
        crc32, _ = _GZIP_TRAILER.unpack(ending[-_GZIP_TRAILER.size :])
        wanted = bytes(blocks) + gzip_trailer(crc32, sum(span.tar_bytes for span in spans))
    else:
        wanted = _SKIPPABLE_FRAME.pack(_SKIPPABLE_MAGIC, len(ending) - _SKIPPABLE_FRAME.size)
    if not ending.startswith(wanted):
        raise damaged
    return spans


def _unwrapped(compression: Compression, tail: bytes, size: int) -> bytes:
    """The last `size` bytes of the index, or fewer if they are not there."""
    if compression != "gzip":
        return tail[-size:]
    carriers = tail[:-_GZIP_END_BYTES][-2 * len(_EMPTY_BLOCK) * size :: len(_EMPTY_BLOCK)]
    if len(carriers) % 2 or carriers.translate(None, _CARRIERS):
        return b""
    return bytes.fromhex(carriers.translate(bytes.maketrans(_CARRIERS, _DIGITS)).decode())
