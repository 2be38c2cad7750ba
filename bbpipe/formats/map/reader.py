"""Answers questions from a stored map, and reads only the blocks that each answer needs."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate, chain
from operator import attrgetter

import msgspec

from bbpipe.formats.map.blocks import CACHED_BLOCKS, BlockReader, MapPointer, ReadRange, damaged
from bbpipe.formats.map.tables import (
    HASH_BYTES,
    MAX_ROOT_BYTES,
    MAX_TABLE_BYTES,
    ROOT_SIZE,
    Bucket,
    FrameTable,
    MappedArchive,
    MemberTable,
    Root,
    Table,
    TableRef,
    decode_table,
    hashed_pages,
    key_of,
    member_bytes,
    split_key,
)
from bbpipe.pgformats.archives import Entry
from bbpipe.pgformats.incremental import IncrementalHeader, decode_unpadded_header
from bbpipe.pgformats.relations import PAGE_BYTES
from bbpipe.pgformats.tar import BLOCK_BYTES, Kind, clean_path

CACHED_TABLES = 8
"""How many decoded tables of each type a reader keeps."""
MIN_CACHED_TABLES, MIN_CACHED_BLOCKS = 3, 8

_KINDS = {kind.value[0]: kind for kind in Kind}


class MappedFrame(msgspec.Struct, frozen=True, gc=False):
    """A stretch of an archive that can be decompressed by itself. It may start and end anywhere in the tar."""

    tar_offset: int
    tar_bytes: int
    stored_offset: int
    stored_bytes: int


class MappedMember(msgspec.Struct, frozen=True, gc=False):
    archive: int
    kind: Kind
    path: bytes
    """The path in the archive, in the normal form that `tar.clean_path` gives."""
    size: int
    mode: int
    detail: bytes
    header_offset: int
    """Where in the tar the member starts. Its header is always one block."""
    first_hash: int
    hashed_pages: int
    """How many pages of its content have a hash. That is all the whole ones, or none."""

    @property
    def content_offset(self) -> int:
        return self.header_offset + BLOCK_BYTES

    @property
    def end_offset(self) -> int:
        """Where in the tar the next member starts."""
        return self.header_offset + member_bytes(self.size)

    def entry(self) -> Entry:
        link_target = self.detail if self.kind is Kind.LINK else b""
        return Entry(self.archive, self.kind, self.path, self.size, self.mode, link_target)

    def incremental_header(self) -> IncrementalHeader | None:
        """The header, if this is an incremental file. Its nth block lies n pages after the header's `header_bytes`."""
        if self.kind is not Kind.FILE or not self.detail:
            return None
        return decode_unpadded_header(self.detail, self.size)


class _PlacedMembers:
    """A decoded table of members, with what follows from their sizes."""

    def __init__(self, archive: int, ref: TableRef, table: MemberTable, *, has_hashes: bool) -> None:
        if {len(column) for column in (table.paths, table.sizes, table.modes, table.details)} != {len(table.kinds)}:
            raise damaged("a table's columns differ in length")
        self.archive = archive
        self.paths = table.paths
        self.offsets = list(accumulate(map(member_bytes, table.sizes), initial=ref.tar_offset))
        self._table = table
        files = zip(table.paths, table.sizes, strict=True)
        pages = [hashed_pages(archive, path, size) if has_hashes else 0 for path, size in files]
        self._hashes = list(accumulate(pages, initial=ref.start))

    def rows(self) -> Iterator[tuple[int, bytes, int, bytes, int]]:
        table = self._table
        return zip(table.kinds, table.paths, table.sizes, table.details, self.offsets, strict=False)

    def member(self, index: int) -> MappedMember:
        table, first_hash = self._table, self._hashes[index]
        kind, path, size = _KINDS.get(table.kinds[index]), table.paths[index], table.sizes[index]
        if not kind or not path or clean_path(path) != path or (size and kind is not Kind.FILE):
            raise damaged("it has an impossible member")
        mode, detail, pages = table.modes[index] & 0o777, table.details[index], self._hashes[index + 1] - first_hash
        return MappedMember(self.archive, kind, path, size, mode, detail, self.offsets[index], first_hash, pages)


class BackupMap:
    """Making one reads the root. That and every method raise FormatError if what they read is damaged.

    An archive is named by its number: `MAIN`, or a tablespace's OID. Threads may share one map.
    """

    def __init__(self, read: ReadRange, pointer: MapPointer) -> None:
        self._blocks = BlockReader(read, pointer)
        root_end = pointer.body_bytes - ROOT_SIZE.size
        [length] = ROOT_SIZE.unpack(self._blocks.read(root_end, ROOT_SIZE.size))
        root = self._table(TableRef(root_end - length, length), Root, MAX_ROOT_BYTES)
        self.seed = root.seed
        """The seed of the pages' hashes, or None if the map has none."""
        self.archives = {archive.number: archive for archive in root.archives}
        self._buckets = root.buckets
        self._member_tables = [(each.number, index) for each in root.archives for index in range(len(each.members))]
        if not root.buckets or len(self.archives) != len(root.archives) or not all(map(_is_in_order, root.archives)):
            raise damaged("its root is impossible")
        self._frames = lru_cache(CACHED_TABLES)(self._decode_frames)
        self._members = lru_cache(CACHED_TABLES)(self._decode_members)
        self._bucket = lru_cache(CACHED_TABLES)(self._decode_bucket)
        self._last_found: _PlacedMembers | None = None

    def frames(self, archive: int, start: int = 0, stop: int | None = None) -> Iterator[MappedFrame]:
        """The frames that hold the tar from `start` to `stop`, in order. Each is stored right after the one before.

        An archive that is not compressed gives one frame, which is just that range.
        """
        mapped = self.archives[archive]
        stop = mapped.tar_bytes if stop is None else min(stop, mapped.tar_bytes)
        if start >= stop:
            return
        if not mapped.frames:
            yield MappedFrame(start, stop - start, start, stop - start)
        for number in _tables_between(mapped.frames, start, stop):
            tar, stored = self._frames(archive, number)
            for at in range(max(0, bisect_right(tar, start) - 1), min(len(tar) - 1, bisect_left(tar, stop))):
                yield MappedFrame(tar[at], tar[at + 1] - tar[at], stored[at], stored[at + 1] - stored[at])

    def members(self, archive: int, start: int = 0, stop: int | None = None) -> Iterator[MappedMember]:
        """The files, directories and links that have any byte in the tar from `start` to `stop`, in order."""
        mapped = self.archives[archive]
        stop = mapped.tar_bytes if stop is None else min(stop, mapped.tar_bytes)
        if start >= stop:
            return
        for number in _tables_between(mapped.members, start, stop):
            table = self._members(archive, number)
            first, end = bisect_right(table.offsets, start) - 1, bisect_left(table.offsets, stop)
            yield from map(table.member, range(max(0, first), min(len(table.paths), end)))

    def rows(self, archive: int) -> Iterator[tuple[int, bytes, int, bytes, int]]:
        """Each member's type flag, path, size, detail and header offset. It is much quicker than `members`."""
        tables = (self._members(archive, number) for number in range(len(self.archives[archive].members)))
        return chain.from_iterable(table.rows() for table in tables)

    def share_memory(self, maps: int) -> None:
        """Keep less from now on, as one of so many maps that are read side by side."""
        self._blocks.most_blocks = max(MIN_CACHED_BLOCKS, CACHED_BLOCKS // maps)
        self._frames = lru_cache(max(MIN_CACHED_TABLES, CACHED_TABLES // maps))(self._decode_frames)
        self._members = lru_cache(max(MIN_CACHED_TABLES, CACHED_TABLES // maps))(self._decode_members)

    def find(self, archive: int, path: bytes) -> MappedMember | None:
        """The member with that path in the archive. An incremental file has the name that it is stored under."""
        # Files are mostly asked for in their order.
        if (table := self._last_found) and table.archive == archive and path in table.paths:
            return table.member(table.paths.index(path))
        number, tag = split_key(key_of(archive, path), len(self._buckets))
        bucket, at = self._bucket(number), -1
        while (at := bucket.tags.find(tag, at + 1)) >= 0:
            if not at % len(tag):
                table = self._members(*self._member_tables[bucket.tables[at // len(tag)]])
                if table.archive == archive and path in table.paths:
                    self._last_found = table
                    return table.member(table.paths.index(path))
        return None

    def hashes(self, member: MappedMember, first: int = 0, stop: int | None = None) -> bytes:
        """The hashes of the member's pages from `first` to `stop`, as `array_hashes` gives them for `seed`.

        Pages count from the start of the member's content, even where that is the header of an incremental file.
        Those from `hashed_pages` on are left out.
        """
        stop = member.hashed_pages if stop is None else min(stop, member.hashed_pages)
        if first >= stop:
            return b""
        return self._blocks.read((member.first_hash + first) * HASH_BYTES, (stop - first) * HASH_BYTES)

    def block_hashes(self, member: MappedMember) -> bytes:
        """The hashes of the blocks that the member stores. For an incremental file, they go with its header's list."""
        header = member.incremental_header()
        return self.hashes(member, header.header_bytes // PAGE_BYTES if header else 0)

    def check(self) -> None:
        """Read all of the map, in bounded memory."""
        self._blocks.check()
        for archive in self.archives.values():
            for number in range(len(archive.frames)):
                self._frames(archive.number, number)
            for member in self.members(archive.number):
                member.incremental_header()
        for number in range(len(self._buckets)):
            self._bucket(number)

    def _table(self, ref: TableRef, table_type: type[Table], most_bytes: int = MAX_TABLE_BYTES) -> Table:
        if ref.length > most_bytes:
            raise damaged("a table is too large")
        return decode_table(self._blocks.read(ref.offset, ref.length), table_type, most_bytes)

    def _decode_frames(self, archive: int, number: int) -> tuple[list[int], list[int]]:
        """The offsets of a table's frames and of their end, in the tar and as stored."""
        refs = self.archives[archive].frames
        table = self._table(refs[number], FrameTable)
        tar = list(accumulate(table.tar_bytes, initial=refs[number].tar_offset))
        stored = list(accumulate(table.stored_bytes, initial=refs[number].start))
        self._check_end(archive, refs, number, tar[-1])
        if len(tar) != len(stored) or (number + 1 < len(refs) and refs[number + 1].start != stored[-1]):
            raise damaged("its frames do not follow each other")
        return tar, stored

    def _decode_members(self, archive: int, number: int) -> _PlacedMembers:
        refs = self.archives[archive].members
        members = _PlacedMembers(
            archive, refs[number], self._table(refs[number], MemberTable), has_hashes=self.seed is not None
        )
        self._check_end(archive, refs, number, members.offsets[-1])
        return members

    def _decode_bucket(self, number: int) -> Bucket:
        bucket = self._table(self._buckets[number], Bucket)
        if len(bucket.tags) != 2 * len(bucket.tables) or max(bucket.tables, default=-1) >= len(self._member_tables):
            raise damaged("its index of paths is impossible")
        return bucket

    def _check_end(self, archive: int, refs: list[TableRef], number: int, tar_offset: int) -> None:
        is_last = number + 1 == len(refs)
        if tar_offset != (self.archives[archive].tar_bytes if is_last else refs[number + 1].tar_offset):
            raise damaged("its tables do not follow each other")


def _is_in_order(archive: MappedArchive) -> bool:
    for refs in (archive.frames, archive.members):
        offsets = [ref.tar_offset for ref in refs]
        if offsets and (offsets[0] or offsets != sorted(offsets) or offsets[-1] >= archive.tar_bytes):
            return False
    return bool(archive.members) == bool(archive.tar_bytes)


def _tables_between(refs: list[TableRef], start: int, stop: int) -> range:
    key = attrgetter("tar_offset")
    return range(max(0, bisect_right(refs, start, key=key) - 1), bisect_left(refs, stop, key=key))
