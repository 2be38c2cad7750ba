"""Keeps a backup's data on this host for a while, and never in plain text if the backup is encrypted."""

import os
import struct
import tempfile
from collections.abc import Iterator
from typing import TYPE_CHECKING

from bbpipe.pipeline.errors import RunError
from bbpipe.stages.deferred.spool import large_files_folder

if TYPE_CHECKING:
    from bbpipe.formats.age.payload import Payload

_KEY_BYTES = 32
_LENGTH = struct.Struct("<I")


class FrameSpool:
    """A temporary file without a name, which holds frames, each behind its length. Its key exists only in memory.

    If it is made before the fork, one process may fill it, and another then read it.
    """

    def __init__(self, content: str, needed_room: str, *, encrypts: bool) -> None:
        """`content` and `needed_room` are words for an error."""
        self.folder = large_files_folder()
        self._content = content
        self._needed_room = needed_room
        self._cipher = new_cipher() if encrypts else None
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

    def frames(self) -> Iterator[memoryview]:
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

    def close(self) -> None:
        self._file.close()

    def _failure(self, error: OSError) -> RunError:
        return RunError(
            f"cannot keep {self._content} in {self.folder}: {error.strerror}",
            f"set TMPDIR to a folder with room for {self._needed_room}",
        )


def new_cipher() -> "Payload":
    # Only a job that encrypts loads `cryptography`.
    from bbpipe.formats.age.payload import Payload

    return Payload(os.urandom(_KEY_BYTES))
