"""Decompresses many small zstd frames with one context, which Python's module cannot do.

It makes a context for each frame. That asks the CPU for its features, which in a virtual machine takes longer than
decompressing a few KiB. So this calls the library that the module has loaded, where that can be reached.
"""

import ctypes
import mmap
import weakref
from collections.abc import Sequence

from bbpipe.formats.zstd import zstd
from bbpipe.pipeline import outlet


def _library() -> ctypes.CDLL | None:
    extension = getattr(zstd.get_frame_size, "__self__", None)
    pointer, size = ctypes.c_void_p, ctypes.c_size_t
    try:
        library = ctypes.CDLL(getattr(extension, "__file__", None))
        library.ZSTD_createDCtx.restype = pointer
        library.ZSTD_freeDCtx.argtypes = [pointer]
        library.ZSTD_decompressDCtx.argtypes = [pointer, pointer, size, ctypes.c_char_p, size]
        library.ZSTD_decompressDCtx.restype = size
        library.ZSTD_getErrorName.argtypes, library.ZSTD_getErrorName.restype = [size], ctypes.c_char_p
    except (OSError, AttributeError):
        return None
    return library


_LIBRARY = _library()


class FramesDecompressor:
    """One thread's. Its `output` has room for `most_bytes`, and for `spare_bytes` after those."""

    def __init__(self, most_bytes: int, spare_bytes: int) -> None:
        self._most_bytes = most_bytes
        # Only what is used of it takes memory.
        self.output = mmap.mmap(-1, most_bytes + spare_bytes, mmap.MAP_PRIVATE)
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self.output))
        self._context = _LIBRARY.ZSTD_createDCtx() if _LIBRARY else None
        if _LIBRARY:
            weakref.finalize(self, _LIBRARY.ZSTD_freeDCtx, self._context).atexit = False
        else:
            outlet.notice("this Python's zstd cannot be reached directly, so unpacking `pages` takes more CPU time")

    def decompress(self, frames: Sequence[memoryview]) -> int:
        """Put the frames' contents at the start of `output`, and return their size. Damage raises ZstdError."""
        if not (_LIBRARY and self._context):
            return self._one_by_one(frames)
        joined = b"".join(frames)
        size: int = _LIBRARY.ZSTD_decompressDCtx(self._context, self._address, self._most_bytes, joined, len(joined))
        if size > self._most_bytes:
            raise zstd.ZstdError(f"a frame is malformed, or too large: {_LIBRARY.ZSTD_getErrorName(size).decode()}")
        return size

    def _one_by_one(self, frames: Sequence[memoryview]) -> int:
        options = {zstd.DecompressionParameter.window_log_max.value: (self._most_bytes - 1).bit_length()}
        self.output.seek(0)
        for frame in frames:
            decompressor = zstd.ZstdDecompressor(options=options)
            self.output.write(decompressor.decompress(frame, self._most_bytes - self.output.tell()))
            if not decompressor.eof:
                raise zstd.ZstdError("a frame is cut short, or too large")
        return self.output.tell()
