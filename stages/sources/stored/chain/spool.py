"""Keeps the patches of a backup that can be read only from its start, until the files that they change come by."""

import os
import tempfile
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from bbpipe.contracts.sink import FileSink, Filter
from bbpipe.formats.map.reader import MappedFrame, MappedMember
from bbpipe.pgformats.archives import MAIN, Entry
from bbpipe.pgformats.checksums import digest_of
from bbpipe.pgformats.errors import FormatError, shown
from bbpipe.pgformats.incremental import IncrementalDecoder, decode_header, measure_header
from bbpipe.pgformats.relations import is_incremental
from bbpipe.pgformats.tar import BLOCK_BYTES, Kind
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import RunError
from bbpipe.pipeline.memory import SharedLock, anonymous_shared_memory
from bbpipe.stages.deferred.frame_spool import new_cipher
from bbpipe.stages.filters.pack import PATCH_FRAME_BYTES
from bbpipe.stages.sources.stored.chain.contents import Contents
from bbpipe.stages.sources.stored.chain.layers import Layer, StoredPatch

if TYPE_CHECKING:
    from bbpipe.formats.age.payload import Payload

_CRC_BYTES, _TAG_BYTES = 4, 16


class PatchSpool:
    """A temporary file without a name, which all readers share. Make it before the fork.

    Each patch lies there in frames of `PATCH_FRAME_BYTES`. A frame has a checksum or, if a backup of the chain is
    encrypted, is encrypted with a key that exists only in memory.
    """

    def __init__(self, folder: str, *, encrypts: bool) -> None:
        self.folder = folder
        self._cipher: Payload | None = new_cipher() if encrypts else None
        self._seal_bytes = _TAG_BYTES if encrypts else _CRC_BYTES
        self._lock = SharedLock()
        self._end = anonymous_shared_memory(8).cast("q")
        try:
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        except OSError as error:
            raise self._failure(error) from None

    def reserve(self, size: int) -> int:
        """Make room for a patch of this size, and return where it starts."""
        stored_bytes = size + -(-size // PATCH_FRAME_BYTES) * self._seal_bytes
        with self._lock:
            self._end[0] += stored_bytes
            return self._end[0] - stored_bytes

    def frame(self, start: int, size: int, number: int) -> MappedFrame:
        """A frame of the patch at `start`. Its `tar_offset` is as if the patch lay there without seals."""
        offset = number * PATCH_FRAME_BYTES
        count = min(PATCH_FRAME_BYTES, size - offset)
        return MappedFrame(start + offset, count, start + offset + number * self._seal_bytes, count + self._seal_bytes)

    def write(self, frame: MappedFrame, content: memoryview) -> None:
        offset = frame.stored_offset
        if self._cipher:
            stored = memoryview(self._cipher.encrypt(offset, content, is_last=False))
        else:
            stored = memoryview(b"".join([content, digest_of("crc32c", content)]))
        try:
            while stored:
                count = os.pwrite(self._file.fileno(), stored, offset)
                stored, offset = stored[count:], offset + count
        except OSError as error:
            raise self._failure(error) from None

    def read(self, offset: int, length: int) -> memoryview:
        try:
            return memoryview(os.pread(self._file.fileno(), length, offset))
        except OSError as error:
            raise self._failure(error) from None

    def unpack(self, frame: MappedFrame, stored: memoryview) -> memoryview:
        try:
            if self._cipher:
                content = memoryview(bytearray(frame.tar_bytes))
                self._cipher.decrypt_into(frame.stored_offset, stored, content, is_last=False)
                return content
            if digest_of("crc32c", content := stored[: frame.tar_bytes]) == stored[frame.tar_bytes :]:
                return content
        except FormatError:
            pass
        raise RunError(f"a temporary file in {self.folder} has changed", "suspect that disk, and run again")

    def _failure(self, error: OSError) -> RunError:
        return RunError(
            f"cannot keep the changed pages of a backup without a map in {self.folder}: {error.strerror}",
            "set TMPDIR to a folder with room for the chain's incremental backups, uncompressed",
        )


class SpooledLayer(Layer):
    """Its patches can be read once the backup has passed through `TakePatches`. Make it before the fork."""

    is_source = False

    def __init__(self, contents: Contents, found: Callable[[str], None], spool: PatchSpool) -> None:
        super().__init__(contents, found)
        self.spool = spool
        self._starts = anonymous_shared_memory(8 * contents.patches + 8).cast("q")
        self._sizes = anonymous_shared_memory(8 * contents.patches + 8).cast("q")
        """0 until the patch has come."""

    def enter(self, number: int, start: int, size: int) -> None:
        self._starts[number], self._sizes[number] = start, size

    def patch(self, number: int, path: bytes) -> StoredPatch:
        start, size = self._starts[number], self._sizes[number]
        if not size:
            raise FormatError("it is missing")
        header = self._content(start, size, 0)
        for frame in range(1, -(-measure_header(header) // PATCH_FRAME_BYTES)):
            header += self._content(start, size, frame)
        member = MappedMember(MAIN, Kind.FILE, path, size, 0, b"", start - BLOCK_BYTES, 0, 0)
        return StoredPatch.of(self, member, decode_header(header, size))

    def frames(self, patch: StoredPatch, start: int, stop: int) -> Sequence[MappedFrame]:
        offset, size = patch.member.content_offset, patch.member.size
        numbers = range((start - offset) // PATCH_FRAME_BYTES, -(-(stop - offset) // PATCH_FRAME_BYTES))
        return [self.spool.frame(offset, size, number) for number in numbers]

    def read(self, archive: int, offset: int, length: int) -> memoryview:
        return self.spool.read(offset, length)

    def unpack(self, archive: int, frame: MappedFrame, stored: memoryview) -> memoryview:
        return self.spool.unpack(frame, stored)

    def _content(self, start: int, size: int, number: int) -> bytes:
        frame = self.spool.frame(start, size, number)
        return bytes(self.spool.unpack(frame, self.spool.read(frame.stored_offset, frame.stored_bytes)))


class CheckPatches(Filter):
    """Tells `found` of each incremental file whose header is damaged. It passes everything on."""

    def __init__(self, onward: FileSink, context: Context, *, found: Callable[[str], None]) -> None:
        super().__init__(onward, context)
        self._found = found
        self._decoder: IncrementalDecoder | None = None

    def open(self, entry: Entry) -> None:
        self._path, self._decoder = entry.manifest_path, None
        if is_incremental(self._path):
            try:
                self._decoder = IncrementalDecoder(entry.size)
            except FormatError as error:
                self._found(f"{shown(self._path)}: {error}")
        self.onward.open(entry)

    def write(self, pieces: list[memoryview]) -> None:
        try:
            if self._decoder and any(next(self._decoder.feed(piece), None) for piece in pieces):
                self._decoder = None
        except FormatError as error:
            self._decoder = None
            self._found(f"{shown(self._path)}: {error}")
        self.onward.write(pieces)


class TakePatches(Filter):
    """Comes after the checks, and puts the patches that `number_of` knows into the spool. It passes everything on."""

    def __init__(
        self, onward: FileSink, context: Context, *, layer: SpooledLayer, number_of: Callable[[bytes], int | None]
    ) -> None:
        super().__init__(onward, context)
        self._layer = layer
        self._number_of = number_of
        self._number: int | None = None
        self._held = memoryview(bytearray(PATCH_FRAME_BYTES))

    def open(self, entry: Entry) -> None:
        self._number = self._number_of(entry.manifest_path)
        if self._number is not None:
            self._start, self._size = self._layer.spool.reserve(entry.size), entry.size
            self._frames = self._held_bytes = 0
        self.onward.open(entry)

    def write(self, pieces: list[memoryview]) -> None:
        if self._number is not None:
            for piece in pieces:
                self._hold(piece)
        self.onward.write(pieces)

    def close(self) -> None:
        if self._number is not None:
            self._end_frame()
            self._layer.enter(self._number, self._start, self._size)
        self.onward.close()

    def _hold(self, view: memoryview) -> None:
        while view:
            count = min(len(view), PATCH_FRAME_BYTES - self._held_bytes)
            self._held[self._held_bytes : self._held_bytes + count] = view[:count]
            self._held_bytes, view = self._held_bytes + count, view[count:]
            if self._held_bytes == PATCH_FRAME_BYTES:
                self._end_frame()

    def _end_frame(self) -> None:
        if self._held_bytes:
            spool = self._layer.spool
            spool.write(spool.frame(self._start, self._size, self._frames), self._held[: self._held_bytes])
            self._frames, self._held_bytes = self._frames + 1, 0
