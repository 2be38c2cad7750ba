"""A file in a store, which may be kept as several numbered objects."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping

import msgspec

from bbpipe.pipeline.reads import Piece
from bbpipe.repository.names import PART_NAME, UNFINISHED_SUFFIX, part_name
from bbpipe.repository.stores.base import Item, Store

FIRST_READ_BYTES = 64 << 10
CHUNK_BYTES = 256 << 10
"""What a caller decodes from a chunk takes several times its size, so a large read is handed out in such parts."""


class StoredFile(msgspec.Struct, frozen=True):
    """A file, or the numbered objects that make one up."""

    store: Store
    parts: tuple[Piece, ...]

    @property
    def name(self) -> str:
        return os.fsdecode(self.parts[0].name)

    @property
    def size(self) -> int:
        return sum(part.length for part in self.parts)

    def pieces(self, offset: int, length: int) -> list[Piece]:
        pieces = []
        for part in self.parts:
            if (count := min(length, part.length - offset)) > 0:
                pieces.append(Piece(part.name, offset, count))
                length -= count
            offset = max(0, offset - part.length)
        return pieces

    def read(self, offset: int, length: int) -> bytes:
        return b"".join(map(self.store.read, self.pieces(offset, length)))

    def reader_ending_at(self, stop: int) -> Callable[[int, int], bytes]:
        """Like `read`, for a structure that is read from its end, in small steps. One request serves the first few."""
        start = max(0, stop - FIRST_READ_BYTES - 4096)
        ending = self.read(start, stop - start) if self.store.parallel_requests > 1 else b""

        def read(offset: int, length: int) -> bytes:
            if start <= offset and offset + length <= start + len(ending):
                return ending[offset - start : offset - start + length]
            return self.read(offset, length)

        return read

    def whole_in_chunks(self) -> Iterator[bytes]:
        """As `chunks`, for a caller who reads to the end."""
        return self.chunks(first_bytes=self.store.good_read_bytes)

    def tail(self, length: int) -> bytes:
        return self.read(max(0, self.size - length), length)

    def chunks(self, offset: int = 0, stop: int | None = None, first_bytes: int = FIRST_READ_BYTES) -> Iterator[bytes]:
        """Yield the file or a range of it, in reads that start small for the sake of a caller who stops early."""
        stop, length = self.size if stop is None else stop, first_bytes
        while offset < stop:
            data = self.read(offset, min(length, stop - offset))
            for start in range(0, len(data), CHUNK_BYTES):
                yield data[start : start + CHUNK_BYTES]
            offset, length = offset + length, min(2 * length, self.store.good_read_bytes)


def archive_sizes(items: Mapping[str, Item]) -> dict[str, int]:
    """Return the total size of each archive, under the name that it has or will have once the backup is finished."""
    sizes: Counter[str] = Counter()
    for name, item in sorted(items.items()):
        if match := PART_NAME.fullmatch(name.removesuffix(UNFINISHED_SUFFIX)):
            sizes[match["archive"]] += item.size
    return dict(sizes)


def stored_file(store: Store, items: Mapping[str, Item], name: str) -> StoredFile:
    """Gather the file `name` and its numbered objects, up to the first that is missing."""
    parts: list[Piece] = []
    while (part := part_name(name, len(parts))) in items:
        parts.append(Piece(os.fsencode(part), 0, items[part].size))
    return StoredFile(store, tuple(parts))
