"""The files of a tar backup. They are found by its map or, without a sound one, by a search."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from bbpipe.formats.frames import Compression
from bbpipe.pgformats.archives import MAIN, WAL, Entry, archive_of, is_listed
from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.label import LABEL_PATH, TABLESPACE_MAP_PATH
from bbpipe.pgformats.layout import is_postgres_path
from bbpipe.pgformats.tar import BLOCK_BYTES, Kind, padding_bytes
from bbpipe.pipeline.errors import DamageError
from bbpipe.repository.files.base import BackupFiles, FoundFile, PageHashes
from bbpipe.repository.files.cache import Cache
from bbpipe.repository.files.search import ArchiveSearch

if TYPE_CHECKING:
    from bbpipe.formats.map.reader import BackupMap, MappedFrame
    from bbpipe.repository.backup import Backup

PLAIN_FRAME_BYTES = 64 << 10
"""An uncompressed archive is fetched and cached in parts of this size, which is that of an encrypted chunk."""

Answer = TypeVar("Answer")


class _NoMap(Exception):
    pass


class ArchivedFiles(BackupFiles):
    def __init__(self, backup: "Backup", cache: Cache[bytes]) -> None:
        """The backup must be decrypted. `cache` keeps the frames that the map leads to."""
        super().__init__(backup)
        self._cache = cache
        self._searches = {
            number: ArchiveSearch(number, archive.file, archive.compression)
            for number, archive in backup.archives.items()
        }
        self._least_offsets: dict[bytes, int] | None = None

    def find(self, path: bytes, *, may_scan: bool = True) -> FoundFile | None:
        archive = WAL if WAL in self._searches and not is_listed(path) else archive_of(path, self._searches)
        if archive not in self._searches:
            return None
        inner = path.removeprefix(_manifest_path(archive, b""))
        with suppress(_NoMap):
            member = self._ask(archive, lambda known: known.find(archive, inner))
            if not member or member.kind is not Kind.FILE:
                return None
            return FoundFile(path, member.size, member.mode, archive, member.content_offset, member)
        if place := self._searches[archive].find(inner, partial(self._least_offset, path), may_scan=may_scan):
            offset, size, mode = place
            return FoundFile(path, size, mode, archive, offset)
        return None

    def read(self, file: FoundFile, offset: int, length: int) -> bytes:
        start, stop = file.offset + offset, file.offset + min(offset + length, file.size)
        if start >= stop:
            return b""
        try:
            frames = self._ask(file.archive, partial(self._frames, file.archive, start, stop))
        except _NoMap:
            return self._searches[file.archive].read(start, stop - start)
        keys = [(self, file.archive, frame.tar_offset) for frame in frames]
        try:
            contents = self._cache.get_all(keys, lambda run: self._fetch(file.archive, frames[run.start : run.stop]))
        except FormatError:
            if file.path not in (LABEL_PATH, TABLESPACE_MAP_PATH) or frames[0].tar_offset:
                raise
            # A salvage needs these, and they may well come before the damage in the first frame.
            return self._searches[file.archive].read(start, stop - start)
        return b"".join(
            memoryview(content)[max(0, start - frame.tar_offset) : stop - frame.tar_offset]
            for frame, content in zip(frames, contents, strict=True)
        )

    def paths(self) -> Iterator[bytes]:
        for archive, search in self._searches.items():
            try:
                paths = iter(self._ask(archive, partial(_paths_in, archive)))
            except _NoMap:
                paths = search.paths()
            yield from map(partial(_manifest_path, archive), paths)

    def tablespace_links(self) -> dict[int, bytes]:
        wanted = {oid for oid in self._searches if oid > MAIN}
        try:
            links = self._ask(MAIN, lambda known: {oid: known.find(MAIN, b"pg_tblspc/%d" % oid) for oid in wanted})
        except _NoMap:
            return self._searches[MAIN].tablespace_links(wanted)
        return {oid: link.detail for oid, link in links.items() if link and link.kind is Kind.LINK}

    def has_map(self) -> bool:
        with suppress(_NoMap):
            return self._ask(MAIN, lambda known: True)
        return False

    def page_hashes(self, file: FoundFile, pages: range) -> PageHashes | None:
        if not (member := file.mapped) or pages.stop > member.hashed_pages:
            return None
        with suppress(_NoMap):
            return self._ask(
                file.archive, lambda known: PageHashes(known.seed or 0, known.hashes(member, pages.start, pages.stop))
            )
        return None

    def wal_system_id(self) -> int | None:
        if WAL in self._searches:
            return self._searches[WAL].wal_system_id()
        with suppress(FormatError):
            return self._searches[MAIN].wal_system_id()
        return None

    def release(self) -> None:
        super().release()
        self._cache.clear()
        for search in self._searches.values():
            search.release()

    def _ask(self, archive: int, question: "Callable[[BackupMap], Answer]") -> Answer:
        """Raises _NoMap if the map has no answer about that archive."""
        if archive != WAL and not self.map_damage:
            try:
                if known := self._backup.map:
                    return question(known)
            except (FormatError, DamageError) as error:
                self.map_damage = str(error)
        raise _NoMap

    def _frames(self, archive: int, start: int, stop: int, known: "BackupMap") -> "list[MappedFrame]":
        if self._backup.archives[archive].compression:
            return list(known.frames(archive, start, stop))
        starts = range(start - start % PLAIN_FRAME_BYTES, stop, PLAIN_FRAME_BYTES)
        return [frame for each in starts for frame in known.frames(archive, each, each + PLAIN_FRAME_BYTES)]

    def _fetch(self, archive: int, frames: "Sequence[MappedFrame]") -> Iterator[bytes]:
        """Frames that follow each other come in one request."""
        stored, start = self._backup.archives[archive], frames[0].stored_offset
        data = memoryview(stored.file.read(start, sum(frame.stored_bytes for frame in frames)))
        for frame in frames:
            try:
                yield unpack_frame(stored.compression, data[frame.stored_offset - start :][: frame.stored_bytes], frame)
            except FormatError as error:
                raise FormatError(f"{stored.file.name}: {error}") from None

    def _least_offset(self, path: bytes) -> int | None:
        """The manifest has the files' order and sizes. It is worth reading for configuration, which lies anywhere."""
        if is_postgres_path(path) or not (listing := self.listing()):
            return None
        if self._least_offsets is None:
            offsets, offset = {}, 0
            for each, size in listing.sizes():
                if not each.startswith((b"base/", b"pg_tblspc/")):
                    offsets[each] = offset
                if archive_of(each, self._searches) == MAIN:
                    offset += BLOCK_BYTES + size + padding_bytes(size)
            self._least_offsets = offsets
        return self._least_offsets.get(path)


def _manifest_path(archive: int, path: bytes) -> bytes:
    return Entry(archive, Kind.FILE, path, 0, 0).manifest_path


def _paths_in(archive: int, known: "BackupMap") -> list[bytes]:
    return [member.path for member in known.members(archive) if member.kind is Kind.FILE]


def unpack_frame(compression: Compression | None, stored: memoryview, frame: "MappedFrame") -> bytes:
    from bbpipe.formats.compression import Decompressor

    outputs, size = [], 0
    for output in Decompressor(compression, span=True).feed(stored) if compression else [bytes(stored)]:
        outputs.append(output)
        if (size := size + len(output)) > frame.tar_bytes:
            break
    if size != frame.tar_bytes:
        raise FormatError("a frame does not have the size that the map gives it")
    return b"".join(filter(None, outputs))
