"""Reads the configuration in a stored backup, and as little else of it as can be."""

import os
from collections.abc import Iterator
from itertools import accumulate

from bbpipe.formats import frames
from bbpipe.formats.unpack import Unpacker
from bbpipe.pgconf.files import MAX_FILE_BYTES, DirectoryFiles, HeldFiles, may_be_configuration
from bbpipe.pgformats.archives import MAIN, Entry
from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.folders import MAY_BE_EMPTY
from bbpipe.pgformats.settings import Configuration, read_inherited
from bbpipe.pgformats.tar import BLOCK_BYTES, Kind, padding_bytes
from bbpipe.pipeline.errors import DamageError
from bbpipe.pipeline.quantities import MIB
from bbpipe.repository.backup import Backup, StoredArchive
from bbpipe.repository.listing import Listing

_READ_BYTES = MIB


def stored_configuration(stored: Backup) -> Configuration | None:
    """None if the backup is too damaged for that."""
    if stored.is_plain:
        home = os.fsencode(stored.store.location)
        configuration = read_inherited(DirectoryFiles(home), home)
        # Where a tool has dropped the empty folders, an included one that is absent was empty too.
        if not all(os.path.lexists(os.path.join(home, name)) for name in MAY_BE_EMPTY):
            configuration.unread = [each for each in configuration.unread if not each.is_folder]
        return configuration
    try:
        backup = stored.decrypted
        if MAIN not in backup.archives:
            return None
        if backup.manifest:
            return read_inherited(_ListedFiles(backup.archives[MAIN], Listing(backup.manifest)))
        return read_inherited(_all_held(backup.archives[MAIN]))
    except (FormatError, DamageError):
        return None


class _Holder:
    """A sink that gives an archive's members to `files`."""

    def __init__(self, files: HeldFiles, wanted: bytes | None = None) -> None:
        self._files = files
        self._wanted = wanted
        self._path = b""
        self._content: bytearray | None = None

    def add(self, entry: Entry) -> None:
        self._files.note(entry)

    def open(self, entry: Entry) -> None:
        self._path = entry.path
        self._content = bytearray() if entry.path == self._wanted or may_be_configuration(entry) else None

    def write(self, pieces: list[memoryview]) -> None:
        if self._content is not None and len(self._content) <= MAX_FILE_BYTES:
            self._content += b"".join(pieces)

    def close(self) -> None:
        if self._content is None:
            return
        if self._path == self._wanted:
            self._files.put(self._path, bytes(self._content))
        elif (held := self._files.note(Entry(MAIN, Kind.FILE, self._path, len(self._content), 0))) is not None:
            held += self._content


def _all_held(archive: StoredArchive) -> HeldFiles:
    files = HeldFiles()
    unpacker = Unpacker(MAIN, archive.compression, _Holder(files), lambda count: None)
    for chunk in archive.file.chunks():
        unpacker.feed([memoryview(chunk)])
    return files


class _ListedFiles:
    """The files of a main archive. Its manifest has their order and sizes, and so shows about where each one lies."""

    def __init__(self, archive: StoredArchive, listing: Listing) -> None:
        self._archive = archive
        self._held = HeldFiles()
        self._earliest: dict[bytes, int] = {}
        """For each file that is not PostgreSQL's own, the least offset in the tar that its header can have."""
        offset = 0
        for path, size in listing.sizes():
            if not path.startswith((b"base/", b"pg_tblspc/")):
                self._earliest[path] = offset
            if not path.startswith(b"pg_tblspc/"):
                offset += BLOCK_BYTES + size + padding_bytes(size)

    def read(self, path: bytes) -> bytes | None:
        if os.path.isabs(path):
            return DirectoryFiles(b"/").read(path)
        if path not in self._earliest:
            return None
        # An archive that was packed anew may have another order, and is then read from its start.
        for offset in dict.fromkeys((self._earliest[path], 0)):
            if self._held.read(path) is None:
                self._search(path, offset)
        return self._held.read(path)

    def names_in(self, folder: bytes) -> list[bytes] | None:
        """A manifest does not list folders, so any that lies inside counts as present."""
        if os.path.isabs(folder):
            return DirectoryFiles(b"/").names_in(folder)
        return [os.path.basename(path) for path in self._earliest if (os.path.dirname(path) or b".") == folder]

    def _search(self, path: bytes, tar_offset: int) -> None:
        file, compression = self._archive.file, self._archive.compression
        holder = _Holder(self._held, path)
        for offset, length, is_span in self._stretches(path, tar_offset):
            unpacker = Unpacker(MAIN, compression, holder, lambda count: None, span=is_span)
            for start in range(offset, offset + length, _READ_BYTES):
                unpacker.feed([memoryview(file.read(start, min(_READ_BYTES, offset + length - start)))])
                if self._held.read(path) is not None:
                    return

    def _stretches(self, path: bytes, tar_offset: int) -> Iterator[tuple[int, int, bool]]:
        """The offset and length of each stretch that may hold the file, and whether it is a span."""
        file, compression = self._archive.file, self._archive.compression
        if compression and (index_bytes := frames.measure_index(compression, file.tail(frames.TAIL_BYTES))):
            spans = frames.decode_index(compression, file.tail(index_bytes), file.size)
            for span, end in zip(spans, accumulate(each.tar_bytes for each in spans), strict=True):
                if end > tar_offset:
                    yield span.offset, span.stored_bytes, True
        elif compression or not tar_offset:
            yield 0, file.size, False
        else:
            window = file.read(tar_offset, _READ_BYTES)
            for start in range(0, len(window), BLOCK_BYTES):
                if window.startswith(path + b"\0", start):
                    yield tar_offset + start, file.size - tar_offset - start, False
