"""A table with an entry for each file of a cluster, which may have millions."""

import mmap
import struct
from array import array
from collections.abc import Iterator, MutableMapping

from bbpipe.pipeline._native import find_row, rehash_rows

MAX_VALUE_BYTES = 0xFFFF

_HEAD = struct.Struct("=IIIBH")
"""A row's folder, its path's hash, its number, and the lengths of the name and the value that follow. See rows.c."""
_HEAD_BYTES = _HEAD.size
_FOLDER = struct.Struct("=I")
_REMOVED = 0
"""The folder of a row that no longer counts."""
_FIRST_ROW = 1
"""No row starts at offset 0, so a 0 can mark a free slot of the hash table."""
_HASH_MASK = _MAX_SHORT_OFFSET = 0xFFFFFFFF
_MAX_NAME_BYTES = 0xFF
_COMMON_PREFIX = b"INCREMENTAL."


class PathMap(MutableMapping[bytes, bytes]):
    """Maps paths to short values. An entry takes about 25 bytes, beside its value and the last part of its path.

    A dict takes about 150, and a forked process that only reads one still copies it, by changing reference counts. Here
    the entries are rows in one buffer, found through a table of their offsets. A hash only says where to look: a
    path is found by comparing all of it.

    Iteration is in the order of insertion, and entries may be removed during it. A value of a new length moves its
    entry to the end. The room of a moved or removed entry is not used again.
    """

    def __init__(self) -> None:
        # A mapping grows without being copied, and its pages take no memory until they are written.
        self._rows = mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
        self._end = _FIRST_ROW
        self._slots = array("I", [0] * 8)
        self._count = 0
        self.added = 0
        """How many entries there have been, with those that were removed."""
        self._folders = [b""]
        self._folder_numbers: dict[bytes, int] = {}

    def __len__(self) -> int:
        return self._count

    def __contains__(self, path: object) -> bool:
        return self._count > 0 and isinstance(path, bytes) and self._find(path)[1] >= 0

    def __getitem__(self, path: bytes) -> bytes:
        if (value := self.get(path)) is None:
            raise KeyError(path)
        return value

    def get(self, path: bytes) -> bytes | None:  # type: ignore[override]
        if not self._count:
            return None
        _, number, start, end = self._find(path)
        return self._rows[start:end] if number >= 0 else None

    def number(self, path: bytes) -> int:
        """How many entries had been added before this one. It never changes, so it can index an array."""
        if (number := self._find(path)[1]) < 0:
            raise KeyError(path)
        return number

    def __setitem__(self, path: bytes, value: bytes) -> None:
        self.put(path, value)

    def put(self, path: bytes, value: bytes) -> bytes | None:
        """Set the path's value, and return the one that it had."""
        if len(value) > MAX_VALUE_BYTES:
            raise ValueError(f"a value of {len(value)} bytes is too long")
        slot, number, start, end = self._find(path)
        if number < 0:
            self._append(slot, path, self.added, value)
            self.added += 1
            self._count += 1
            if 3 * self.added > 2 * len(self._slots):
                self._grow_slots()
            return None
        replaced = self._rows[start:end]
        if len(value) == len(replaced):
            self._rows[start:end] = value
        else:
            _FOLDER.pack_into(self._rows, self._slots[slot], _REMOVED)
            self._append(slot, path, number, value)
        return replaced

    def __delitem__(self, path: bytes) -> None:
        if self.remove(path) is None:
            raise KeyError(path)

    def remove(self, path: bytes) -> bytes | None:
        """Remove the path's entry if it has one, and return its value."""
        slot, number, start, end = self._find(path)
        if number < 0:
            return None
        # The slot stays taken, or a search for a path that lies beyond it would stop here.
        _FOLDER.pack_into(self._rows, self._slots[slot], _REMOVED)
        self._count -= 1
        return self._rows[start:end]

    def __iter__(self) -> Iterator[bytes]:
        return (path for path, _ in self.pairs())

    def pairs(self, first: bytes | None = None) -> Iterator[tuple[bytes, bytes]]:
        """The same as `items`, without a search for each path. It starts at `first`, and is empty if that is absent."""
        rows = self._rows
        offset = _FIRST_ROW if first is None else self._slots[self._find(first)[0]] or self._end
        while offset < self._end:
            folder, _, _, name_bytes, value_bytes = _HEAD.unpack_from(rows, offset)
            name_start = offset + _HEAD_BYTES
            value_start = name_start + name_bytes
            offset = value_start + value_bytes
            if folder != _REMOVED:
                yield self._folders[folder] + rows[name_start:value_start], rows[value_start:offset]

    def _find(self, path: bytes) -> tuple[int, int, int, int]:
        """The path's slot, its number, and the start and end of its value. An absent path gives a free slot and -1."""
        return find_row(self._rows, self._slots, self._folders, path, hash(path))

    def _append(self, slot: int, path: bytes, number: int, value: bytes) -> None:
        folder, name = self._split(path)
        row = _HEAD.pack(folder, hash(path) & _HASH_MASK, number, len(name), len(value)) + name + value
        start, end = self._end, self._end + len(row)
        if end > len(self._rows):
            self._rows.resize(2 * end)
            if 2 * end > _MAX_SHORT_OFFSET:
                self._slots = array("Q", self._slots)
        self._rows[start:end] = row
        self._slots[slot], self._end = start, end

    def _split(self, path: bytes) -> tuple[int, bytes]:
        """The number of the path's folder, which stands for all that it shares with its neighbours, and the rest."""
        cut = path.rfind(b"/") + 1
        if len(path) - cut > _MAX_NAME_BYTES:
            cut = len(path)
        elif path.startswith(_COMMON_PREFIX, cut):
            cut += len(_COMMON_PREFIX)
        folder = path[:cut]
        if (number := self._folder_numbers.get(folder)) is None:
            number = self._folder_numbers[folder] = len(self._folders)
            self._folders.append(folder)
        return number, path[cut:]

    def _grow_slots(self) -> None:
        slots = array(self._slots.typecode, [0]) * (2 * len(self._slots))
        rehash_rows(self._rows, self._slots, slots)
        self._slots = slots
