"""Keeps a backup's WAL on this host until a single archive has room for it, so that the server need not."""

import os
import struct
import tempfile
from collections.abc import Iterator
from typing import TYPE_CHECKING

import msgspec

from bbpipe.contracts.sink import Discard, FileSink
from bbpipe.pgformats.archives import WAL, Entry
from bbpipe.pgformats.tar import Kind
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import RunError
from bbpipe.pipeline.messages import Fact
from bbpipe.stages.deferred.spool import large_files_folder

if TYPE_CHECKING:
    from bbpipe.formats.age.payload import Payload

KEY_BYTES = 32
_LENGTH = struct.Struct("<I")


class WalSpooled(Fact, frozen=True):
    """All of the backup's WAL is in the spool, and has been checked."""


class WalSpool:
    """A temporary file without a name. Make it before the fork.

    It holds frames, each behind its length: one with a file's name, size and mode, and then those with its bytes. For
    a backup that is encrypted, so are the frames, with a key that exists only in memory.
    """

    def __init__(self, *, encrypts: bool) -> None:
        self.folder = large_files_folder()
        self._cipher = _new_cipher() if encrypts else None
        self._frames_written = 0
        try:
            self._file = tempfile.TemporaryFile(dir=self.folder)  # noqa: SIM115
        except OSError as error:
            raise self._failure(error) from None

    def append(self, frame: bytes | memoryview) -> None:
        if self._cipher:
            frame = self._cipher.encrypt(self._frames_written, frame, is_last=False)
        self._frames_written += 1
        try:
            self._file.writelines([_LENGTH.pack(len(frame)), frame])
            self._file.flush()
        except OSError as error:
            raise self._failure(error) from None

    def give(self, sink: FileSink, context: Context) -> None:
        """Wait until all the files are in the spool, and give them to the sink."""
        context.wait(WalSpooled)
        frames = self._frames()
        for header in frames:
            path, size, mode = msgspec.msgpack.decode(header, type=tuple[bytes, int, int])
            sink.open(Entry(WAL, Kind.FILE, path, size, mode))
            while size:
                frame = next(frames)
                sink.write([frame])
                size -= len(frame)
            sink.close()

    def _frames(self) -> Iterator[memoryview]:
        try:
            self._file.seek(0)
            number = 0
            while length := self._file.read(_LENGTH.size):
                frame = memoryview(self._file.read(*_LENGTH.unpack(length)))
                if self._cipher:
                    plain = memoryview(bytearray(len(frame)))
                    frame = plain[: self._cipher.decrypt_into(number, frame, plain, is_last=False)]
                number += 1
                yield frame
        except OSError as error:
            raise self._failure(error) from None

    def _failure(self, error: OSError) -> RunError:
        return RunError(
            f"cannot keep the backup's WAL in {self.folder} until the archive's end: {error.strerror}",
            "set TMPDIR to a folder with room for all the WAL that the server writes during the backup",
        )


class SpoolSink(Discard):
    """Puts files of WAL into the spool. It answers a milestone at once, since nothing of a failed run is kept."""

    def __init__(self, spool: WalSpool, context: Context) -> None:
        super().__init__(context)
        self._spool = spool

    def open(self, entry: Entry) -> None:
        self._spool.append(msgspec.msgpack.encode((entry.path, entry.size, entry.mode)))

    def write(self, pieces: list[memoryview]) -> None:
        for piece in filter(None, pieces):
            self._spool.append(piece)

    def finish(self) -> None:
        self._context.post(WalSpooled())


def _new_cipher() -> "Payload":
    # Only a job that encrypts loads `cryptography`.
    from bbpipe.formats.age.payload import Payload

    return Payload(os.urandom(KEY_BYTES))
