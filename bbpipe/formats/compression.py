"""Decompresses streams in pieces of bounded size, and compresses frames independently."""

import sys
from collections.abc import Iterator
from typing import Any

import lz4.frame
import msgspec
from zlib_ng import zlib_ng

from bbpipe.formats.frames import Compression, Method
from bbpipe.formats.pages import frames as pages
from bbpipe.formats.pages.compressor import compress_pages
from bbpipe.formats.zstd import zstd
from bbpipe.pgformats.errors import FormatError

OUTPUT_BYTES = 256 << 10
"""The most that one step of decompression gives, so that it is still in cache for the checksum and the copy.

A `pages` frame is the exception, since it can only be decompressed whole.
"""
MAX_WINDOW_LOG = 27
"""zstd's `long` mode needs a window of 128 MiB. A frame that asks for more is refused."""

# zlib and zstd copy whatever input they have not used yet, so they are given only a little at a time. The
# others would have to copy a block that comes in pieces.
_INPUT_BYTES = 64 << 10
_GZIP, _RAW_DEFLATE = 31, -15
_MAGICS: dict[bytes, Compression] = {
    b"\x1f\x8b": "gzip",
    b"\x04\x22\x4d\x18": "lz4",
    b"\x28\xb5\x2f\xfd": "zstd",
    pages.MAGIC: "pages",
}
_ERRORS: tuple[Any, ...] = (RuntimeError, zlib_ng.error, zstd.ZstdError)

crc32, crc32_combine = zlib_ng.crc32, zlib_ng.crc32_combine


def compression_of(start: bytes) -> Compression | None:
    """The compression that a stream's first bytes show, if any. This serves a stream that has no file name."""
    return next((name for magic, name in _MAGICS.items() if start.startswith(magic)), None)


def compress_frame(method: Method, data: memoryview) -> bytes:
    """Compress `data` into a frame that depends on no other frame.

    For gzip, a frame is a run of deflate blocks, since the whole archive is a single gzip member.
    """
    if method.compression == "pages":
        return compress_pages(data, method.level)
    if method.compression == "zstd":
        return zstd.compress(data, method.level)
    if method.compression == "lz4":
        # Linked blocks are hardly smaller, and both ends would copy the last 64 KiB of each for the next to refer to.
        frame: bytes = lz4.frame.compress(
            data, method.level, lz4.frame.BLOCKSIZE_MAX256KB, block_linked=False, store_size=False
        )
        return frame
    deflater = zlib_ng.compressobj(method.level, wbits=_RAW_DEFLATE)
    return deflater.compress(data) + deflater.flush(zlib_ng.Z_SYNC_FLUSH)


class Frame(msgspec.Struct, frozen=True):
    stored: memoryview
    tar_bytes: int
    crc32: int
    """The checksum of the bytes before compression, which only gzip needs."""


def make_frame(method: Method | None, data: memoryview) -> Frame:
    if not (method and data):
        return Frame(data, len(data), 0)
    checksum = crc32(data) if method.compression == "gzip" else 0
    return Frame(memoryview(compress_frame(method, data)), len(data), checksum)


def compress_checked(method: Method, data: bytes | memoryview) -> bytes:
    """Compress `data` into one lz4 or zstd frame with a checksum, by which the standard programs notice damage."""
    if method.compression == "zstd":
        parameter = zstd.CompressionParameter
        options = {parameter.compression_level.value: method.level, parameter.checksum_flag.value: 1}
        return zstd.compress(data, options=options)
    frame: bytes = lz4.frame.compress(data, method.level, lz4.frame.BLOCKSIZE_MAX256KB, content_checksum=True)
    return frame


class Decompressor:
    """Decompresses a stream of any number of frames or gzip members, which may be split anywhere.

    With `span`, the input is one span of an indexed archive (see `frames`). For gzip that is bare deflate blocks, with
    no header and no end.
    """

    def __init__(self, compression: Compression, *, span: bool = False) -> None:
        self._compression = compression
        self._is_deflate_span = span and compression == "gzip"
        self._input_bytes = _INPUT_BYTES if compression in ("gzip", "zstd") else sys.maxsize
        self._state: Any = None
        self._in_frame = False

    def feed(self, view: memoryview) -> Iterator[bytes]:
        # Kept in an attribute, the method would make a cycle, and the codec's buffers would wait for the collector.
        step = {"gzip": self._gzip, "lz4": self._lz4, "zstd": self._zstd, "pages": self._pages}[self._compression]
        try:
            for start in range(0, len(view), self._input_bytes):
                yield from step(view[start : start + self._input_bytes])
        except _ERRORS as error:
            raise FormatError(f"the {self._compression} data is damaged ({error})") from None

    def finish(self) -> None:
        if self._in_frame and not self._is_deflate_span:
            raise FormatError(f"the {self._compression} data is cut short")

    def _pages(self, view: memoryview) -> Iterator[bytes]:
        self._state = self._state or pages.FrameDecoder()
        yield from self._state.feed(view)
        self._in_frame = self._state.is_in_frame

    def _lz4(self, view: memoryview) -> Iterator[bytes]:
        self._state = self._state or lz4.frame.create_decompression_context()
        output = b""
        while view or (len(output) == OUTPUT_BYTES and self._in_frame):
            output, used_bytes, ended = lz4.frame.decompress_chunk(self._state, view, OUTPUT_BYTES)
            view, self._in_frame = view[used_bytes:], not ended
            yield output

    def _zstd(self, view: memoryview) -> Iterator[bytes]:
        data: bytes | memoryview = view
        while data or (self._in_frame and not self._state.needs_input):
            if not self._in_frame:
                options = {zstd.DecompressionParameter.window_log_max.value: MAX_WINDOW_LOG}
                self._state = zstd.ZstdDecompressor(options=options)
            yield self._state.decompress(data, OUTPUT_BYTES)
            self._in_frame = not self._state.eof
            data = self._state.unused_data

    def _gzip(self, view: memoryview) -> Iterator[bytes]:
        data: bytes | memoryview = view
        output = b""
        while data or (len(output) == OUTPUT_BYTES and self._in_frame):
            if not self._in_frame:
                self._state = zlib_ng.decompressobj(_RAW_DEFLATE if self._is_deflate_span else _GZIP)
            yield (output := self._state.decompress(data, OUTPUT_BYTES))
            self._in_frame = not self._state.eof
            data = self._state.unconsumed_tail if self._in_frame else self._state.unused_data
