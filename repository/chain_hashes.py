"""The hash of each page that a chain of backups adds up to. A compared incremental stores the pages that differ."""

import os
import struct
import tempfile
from array import array
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from bbpipe.formats.map.hashes import hashes_of
from bbpipe.formats.map.reader import BackupMap
from bbpipe.formats.map.tables import HASH_BYTES
from bbpipe.pgformats.errors import FormatError, shown
from bbpipe.pgformats.incremental import PREFIX_BYTES, IncrementalHeader, decode_header, measure_header
from bbpipe.pgformats.relations import PAGE_BYTES, SEGMENT_BLOCKS, parse_relation_path, whole_path
from bbpipe.pgformats.tar import Kind
from bbpipe.pipeline.path_map import PathMap
from bbpipe.pipeline.quantities import MIB
from bbpipe.repository.files.base import BackupFiles

_ENTRY = struct.Struct("=QII")
_ORIGIN_BYTES = 4
_READ_BYTES = 4 * MIB


class HashedFile(NamedTuple):
    """What one backup stores of a relation's file."""

    path: bytes
    """The file's name on the server, even if the backup has only an incremental file."""
    header: IncrementalHeader | None
    hashes: bytes
    """Those of all its whole pages or, with a `header`, of the blocks that this lists."""


class KnownFile(NamedTuple):
    first: int
    """The number of its first page among all that `ChainHashes` has room for."""
    pages: int
    backup: int
    """The number of the last backup that has the file. Backups count from 1."""


class ChainHashes:
    """Takes the backups oldest first. It keeps the hashes in temporary files, so make it before the fork.

    Where a file has gained a page that no backup stores, the hash is all zeros, and so matches no page.
    """

    def __init__(self, seed: int, folder: str) -> None:
        self.seed = seed
        self._hashes, self._origins = (tempfile.TemporaryFile(dir=folder) for _ in range(2))  # noqa: SIM115
        self._files = PathMap()
        self._backups = self._pages = 0

    def add_backup(self, files: Iterable[HashedFile]) -> None:
        """Raises FormatError if the backup does not fit onto the one before."""
        older, self._backups = self._backups, self._backups + 1
        for file in files:
            known = self._entry(file.path, older)
            if not file.header:
                origins = array("I", [self._backups]) * (len(file.hashes) // HASH_BYTES)
                self._store(file.path, known, array("Q", file.hashes), origins)
            elif not known:
                raise FormatError(f"no earlier backup of the chain has {shown(file.path)}")
            elif file.header.blocks or file.header.truncation_blocks != known.pages:
                self._patch(file, file.header, known)
            else:
                self._files[file.path] = _ENTRY.pack(known.first, known.pages, self._backups)

    def find(self, path: bytes) -> KnownFile | None:
        """None unless the newest backup has that file."""
        return self._entry(path, self._backups)

    def hashes(self, file: KnownFile, pages: range) -> bytes:
        return os.pread(self._hashes.fileno(), len(pages) * HASH_BYTES, (file.first + pages.start) * HASH_BYTES)

    def origins(self, file: KnownFile, pages: range) -> "array[int]":
        """For each page, the number of the backup that gives it, or 0 if none does."""
        offset = (file.first + pages.start) * _ORIGIN_BYTES
        return array("I", os.pread(self._origins.fileno(), len(pages) * _ORIGIN_BYTES, offset))

    def _entry(self, path: bytes, backup: int) -> KnownFile | None:
        known = KnownFile(*_ENTRY.unpack(packed)) if (packed := self._files.get(path)) else None
        return known if known and known.backup == backup else None

    def _patch(self, file: HashedFile, header: IncrementalHeader, known: KnownFile) -> None:
        kept, pages = range(min(known.pages, header.truncation_blocks)), header.result_blocks
        hashes, origins = array("Q", self.hashes(known, kept)), self.origins(known, kept)
        hashes.frombytes(bytes((pages - len(kept)) * HASH_BYTES))
        origins.frombytes(bytes((pages - len(kept)) * _ORIGIN_BYTES))
        for block, value in zip(header.blocks, array("Q", file.hashes), strict=True):
            hashes[block], origins[block] = value, self._backups
        self._store(file.path, known, hashes, origins)

    def _store(self, path: bytes, known: KnownFile | None, hashes: "array[int]", origins: "array[int]") -> None:
        if known and len(hashes) <= known.pages:
            first = known.first
        else:
            first, self._pages = self._pages, self._pages + len(hashes)
        for file, values in ((self._hashes, hashes), (self._origins, origins)):
            file.seek(first * values.itemsize)
            file.write(values)
            file.flush()
        self._files[path] = _ENTRY.pack(first, len(hashes), self._backups)


def files_in_map(known: BackupMap) -> Iterator[HashedFile]:
    for archive in known.archives:
        for member in known.members(archive):
            path = member.entry().manifest_path
            if member.kind is Kind.FILE and (relation := parse_relation_path(path)):
                header = member.incremental_header()
                if relation.incremental and not header:
                    raise FormatError(f"{shown(path)} is no incremental file")
                if member.size <= _most_bytes(header):
                    first = header.header_bytes // PAGE_BYTES if header else 0
                    yield HashedFile(whole_path(path), header, known.hashes(member, first))


def files_by_reading(files: BackupFiles, seed: int) -> Iterator[HashedFile]:
    """For a backup that has no hashes. Nothing is checked: a page that is damaged here differs from the server's."""
    for path in files.paths():
        if (relation := parse_relation_path(path)) and (file := files.find(path)):
            header = None
            if relation.incremental:
                header_bytes = measure_header(files.read(file, 0, PREFIX_BYTES))
                header = decode_header(files.read(file, 0, header_bytes), file.size)
            if file.size <= _most_bytes(header):
                offsets = range(header.header_bytes if header else 0, file.size - PAGE_BYTES + 1, _READ_BYTES)
                hashes = b"".join(hashes_of(files.read(file, offset, _READ_BYTES), seed) for offset in offsets)
                yield HashedFile(whole_path(path), header, hashes)


def _most_bytes(header: IncrementalHeader | None) -> int:
    """A larger file is not the server's own, and no incremental file could describe it."""
    return header.file_bytes if header else SEGMENT_BLOCKS * PAGE_BYTES
