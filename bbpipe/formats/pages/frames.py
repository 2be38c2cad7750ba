"""The frames of a `pages` stream: how one is put together, and how a stream of them is decompressed."""

import struct
import threading
from collections.abc import Iterator, Sequence

from zlib_ng import zlib_ng

from bbpipe.formats.zstd_frames import FramesDecompressor
from bbpipe.pgformats._native import ungroup
from bbpipe.pgformats.errors import FormatError
from bbpipe.pipeline.caching import cached

MAGIC = b"\x89BPG"
VERSION = 1
MAX_CONTENT_BYTES = 4 << 20
MAX_FORM_BYTES = 8 << 20
"""The limit on a frame's body, both as it is stored and in its regrouped form."""
SPARE_BYTES = 16
"""The loops that ungroup read so far past the end of the regrouped form."""

_START = struct.Struct("<4sI")
"""The magic, and the size of the rest of the frame. A skippable frame starts in the same way."""
_HEADER = struct.Struct("<BBI")
"""The version, whether the content is regrouped, and the content's size."""
_NUMBER = struct.Struct("<I")
_NUMBER_BYTES = _NUMBER.size
_SKIPPABLE_MAGICS = range(0x184D2A50, 0x184D2A60)


class _ThreadsDecompressor(threading.local):
    @cached
    def decompressor(self) -> FramesDecompressor:
        return FramesDecompressor(MAX_FORM_BYTES, SPARE_BYTES)


_of_thread = _ThreadsDecompressor()


def encode_frame(content_bytes: int, pieces: Sequence[bytes], *, is_regrouped: bool) -> bytes:
    """Each piece is a zstd frame. Together they hold the content, or its regrouped form."""
    parts = [_HEADER.pack(VERSION, is_regrouped, content_bytes)]
    for piece in pieces:
        parts += len(piece).to_bytes(_NUMBER_BYTES, "little"), piece
    checksum = 0
    for part in parts:
        checksum = zlib_ng.crc32(part, checksum)
    parts.append(checksum.to_bytes(_NUMBER_BYTES, "little"))
    return b"".join([_START.pack(MAGIC, sum(map(len, parts))), *parts])


class FrameDecoder:
    """Decompresses a stream of frames, which may be split anywhere. It holds at most one frame."""

    def __init__(self) -> None:
        self._held = bytearray()
        self._body_bytes: int | None = None
        """The size of the frame's rest, once its start has been read."""
        self._skipped_bytes = 0

    @property
    def is_in_frame(self) -> bool:
        return bool(self._held or self._skipped_bytes) or self._body_bytes is not None

    def feed(self, view: memoryview) -> Iterator[bytes]:
        while view:
            if skipped := min(self._skipped_bytes, len(view)):
                self._skipped_bytes, view = self._skipped_bytes - skipped, view[skipped:]
                continue
            wanted_bytes = self._body_bytes or _START.size
            taken, view = view[: wanted_bytes - len(self._held)], view[wanted_bytes - len(self._held) :]
            if len(taken) < wanted_bytes:
                self._held += taken
                if len(self._held) < wanted_bytes:
                    return
                taken, self._held = memoryview(self._held), bytearray()
            if self._body_bytes is None:
                self._begin(*_START.unpack(taken))
            else:
                self._body_bytes = None
                yield _content_of(taken)

    def _begin(self, magic: bytes, size: int) -> None:
        if int.from_bytes(magic, "little") in _SKIPPABLE_MAGICS:
            self._skipped_bytes = size
        elif magic == MAGIC and _HEADER.size + _NUMBER_BYTES <= size <= MAX_FORM_BYTES:
            self._body_bytes = size
        else:
            raise _damaged("no frame starts where one should")


def _content_of(body: memoryview) -> bytes:
    body, checksum = body[:-_NUMBER_BYTES], int.from_bytes(body[-_NUMBER_BYTES:], "little")
    if zlib_ng.crc32(body) != checksum:
        raise _damaged("a frame does not match its checksum")
    version, is_regrouped, content_bytes = _HEADER.unpack_from(body)
    if version != VERSION:
        raise FormatError(f"the pages data is of version {version}, which only a later release of bbpipe reads")
    if content_bytes > MAX_CONTENT_BYTES:
        raise _damaged("a frame is too large")
    decompressor = _of_thread.decompressor
    size = decompressor.decompress(_pieces(body[_HEADER.size :]))
    content = ungroup(decompressor.output, size, content_bytes) if is_regrouped else decompressor.output[:size]
    if content is None or len(content) != content_bytes:
        raise _damaged("a frame's parts do not fit together")
    return content


def _pieces(body: memoryview) -> list[memoryview]:
    pieces, start = [], _NUMBER_BYTES
    while start <= len(body):
        end = start + _NUMBER.unpack_from(body, start - _NUMBER_BYTES)[0]
        pieces.append(body[start:end])
        start = end + _NUMBER_BYTES
    if start - _NUMBER_BYTES != len(body):
        raise _damaged("a piece of a frame is cut short")
    return pieces


def _damaged(cause: str) -> FormatError:
    return FormatError(f"the pages data is damaged ({cause})")
