"""Writes the index of spans, as the releases did that stored no map."""

import struct
from collections.abc import Sequence

from bbpipe.formats.frames import Compression, Span, gzip_trailer
from bbpipe.pgformats.checksums import digest_of


def encode_ending(compression: Compression, spans: Sequence[Span], crc32: int) -> bytes:
    """The bytes that follow the last span. `crc32` is the checksum of the whole tar, which only gzip uses."""
    entries = b"".join(struct.pack("<QQ", span.stored_bytes, span.tar_bytes) for span in spans)
    index = entries + struct.pack("<4sII8s", digest_of("crc32c", entries), len(spans), 1, b"bbpipeix")
    if compression != "gzip":
        return struct.pack("<II", 0x184D2A5B, len(index)) + index
    blocks = b"".join(bytes([int(digit, 16) << 4]) + b"\0\0\xff\xff" for digit in index.hex())
    return blocks + gzip_trailer(crc32, sum(span.tar_bytes for span in spans))
