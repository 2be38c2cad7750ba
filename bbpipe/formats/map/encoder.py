"""Makes the part of a map's body that follows the hashes."""

from array import array
from collections.abc import Callable, Iterable
from itertools import islice

import msgspec

from bbpipe.formats.map.tables import (
    HASH_BYTES,
    ROOT_SIZE,
    Bucket,
    FrameTable,
    MappedArchive,
    MemberTable,
    Root,
    TableRef,
    encode_table,
    hashed_pages,
    key_of,
    member_bytes,
    split_key,
)

TABLE_FRAMES, TABLE_MEMBERS, BUCKET_MEMBERS = 4096, 512, 2048
TABLE_TEXT_BYTES = 64 << 10
"""A table of members also ends once its paths and details have this size."""


class Row(msgspec.Struct, array_like=True, gc=False):
    """One member of a `MemberTable`."""

    kind: bytes
    path: bytes
    size: int
    mode: int
    detail: bytes = b""


class TableEncoder:
    """Takes the archives in the order of their hashes, and gives each table to `write`. It keeps 12 bytes a member."""

    def __init__(self, seed: int | None, hashes: int, write: Callable[[bytes], object]) -> None:
        self._seed = seed
        self._hashes = hashes
        self._write = write
        self.body_bytes = hashes * HASH_BYTES
        self.archives: list[MappedArchive] = []
        self._hashes_taken = self._member_tables = 0
        self._keys, self._table_of_key = array("Q"), array("I")

    def add_archive(self, number: int, rows: Iterable[Row], frames: Iterable[tuple[int, int]], start: int) -> None:
        """`frames` gives the stored and the unpacked size of each, and `start` is where the first is stored."""
        members, tar_bytes = self._add_members(number, rows)
        refs, tar_offset, frames = list[TableRef](), 0, iter(frames)
        while some := list(islice(frames, TABLE_FRAMES)):
            table = FrameTable([stored for stored, _ in some], [unpacked for _, unpacked in some])
            refs.append(self._add_table(table, tar_offset, start))
            tar_offset, start = tar_offset + sum(table.tar_bytes), start + sum(table.stored_bytes)
        assert not refs or tar_offset == tar_bytes
        self.archives.append(MappedArchive(number, tar_bytes, refs, members))

    def finish(self) -> None:
        assert self._hashes_taken == self._hashes
        count = max(1, -(-len(self._keys) // BUCKET_MEMBERS))
        tags, tables = [bytearray() for _ in range(count)], [array("I") for _ in range(count)]
        for key, table in zip(self._keys, self._table_of_key, strict=True):
            number, tag = split_key(key, count)
            tags[number] += tag
            tables[number].append(table)
        buckets = [self._add_table(Bucket(bytes(tags[number]), tables[number].tolist())) for number in range(count)]
        root = self._add_table(Root(self._seed, self.archives, buckets))
        self._write(ROOT_SIZE.pack(root.length))
        self.body_bytes += ROOT_SIZE.size

    def _add_members(self, archive: int, rows: Iterable[Row]) -> tuple[list[TableRef], int]:
        refs, tar_offset = list[TableRef](), 0
        for some in _batches(rows):
            table = MemberTable(
                b"".join([row.kind for row in some]),
                [row.path for row in some],
                [row.size for row in some],
                [row.mode for row in some],
                [row.detail for row in some],
            )
            refs.append(self._add_table(table, tar_offset, self._hashes_taken))
            tar_offset += sum(map(member_bytes, table.sizes))
            if self._seed is not None:
                self._hashes_taken += sum([hashed_pages(archive, row.path, row.size) for row in some])
            self._keys.extend([key_of(archive, path) for path in table.paths])
            self._table_of_key.extend([self._member_tables] * len(some))
            self._member_tables += 1
        return refs, tar_offset

    def _add_table(self, table: msgspec.Struct, tar_offset: int = 0, start: int = 0) -> TableRef:
        stored = encode_table(table)
        self._write(stored)
        self.body_bytes += len(stored)
        return TableRef(self.body_bytes - len(stored), len(stored), tar_offset, start)


def _batches(rows: Iterable[Row]) -> Iterable[list[Row]]:
    batch, text_bytes = list[Row](), 0
    for row in rows:
        batch.append(row)
        text_bytes += len(row.path) + len(row.detail)
        if len(batch) == TABLE_MEMBERS or text_bytes >= TABLE_TEXT_BYTES:
            yield batch
            batch, text_bytes = [], 0
    if batch:
        yield batch
