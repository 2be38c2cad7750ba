"""Gathers the ranges of a tar backup from the stages that know their stored sizes, for the target's commit."""

import os
import tempfile
from collections.abc import Iterator, Mapping

import msgspec

from bbpipe.formats.ranges import Range, encode_table, joined
from bbpipe.stages.deferred.spool import naming_temporary_folder

_LENGTH_BYTES = 4
_decode = msgspec.msgpack.Decoder(Range).decode


class RangeLog:
    """Make it before the fork. Processes add to it one at a time, in the order of the archives."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115

    def add(self, ended: Range, stored_bytes: int) -> None:
        encoded = msgspec.msgpack.encode(msgspec.structs.replace(ended, stored_bytes=stored_bytes))
        with naming_temporary_folder():
            self._file.seek(0, os.SEEK_END)
            self._file.write(len(encoded).to_bytes(_LENGTH_BYTES) + encoded)
            self._file.flush()

    def manifest_paths(self, archive_bytes: Mapping[str, int]) -> list[bytes]:
        """The table, as entries for the manifest. There are none if no range has a hash."""
        if not any(each.digest for each in self._ranges()):
            return []
        total_bytes = sum(each.content_bytes for each in self._ranges())
        return encode_table(archive_bytes, joined(self._ranges(), total_bytes))

    def _ranges(self) -> Iterator[Range]:
        self._file.seek(0)
        while length := int.from_bytes(self._file.read(_LENGTH_BYTES)):
            yield _decode(self._file.read(length))
