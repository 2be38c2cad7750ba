"""Decides which blocks a relation file needs, to bring an older copy of it up to date.

Incremental backups, resumed clones and refreshes all rest on this. There are three kinds of block:

- One that a WAL record changed, and that no later truncation removed, must be copied.
- One at or past the lowest point of truncation, and not changed since, is zeros. The server extends a file
  without logging it, so the older copy's block must not show through.
- Any other is as the older copy has it.
"""

from collections.abc import Callable, Iterable, Sequence

from bbpipe.pgformats.incremental import IncrementalHeader
from bbpipe.pgformats.relations import MAIN_FORK, SEGMENT_BLOCKS, RelationFile, RelationFork
from bbpipe.pipeline.path_map import PathMap

WHOLE_SHARE = 0.9
"""A file is better copied whole if more than this share of its blocks must be copied."""

_LIMIT_BYTES = 5
_SET_BITS = [[bit for bit in range(8) if value >> bit & 1] for value in range(256)]


class Changes:
    """The blocks that changed, and the relations that were truncated, in a stretch of WAL.

    The contents of the WAL summaries must be added in the order of their LSNs. Each segment file that changed takes
    about 40 bytes, and a bitmap that reaches to its last changed block: at most 32 KiB, with the room it has outgrown.
    """

    def __init__(self) -> None:
        self._limits = PathMap()
        self._bitmaps = PathMap()
        self._later_segments: dict[RelationFork, set[int]] = {}
        """The segments past the first that have a bitmap. Few relations are that large."""
        self._new_databases: set[tuple[int, int]] = set()
        """The tablespace and OID of each database that was created or dropped."""

    def truncate(self, relation: RelationFork, limit: int) -> None:
        """Record that the relation was cut to `limit` blocks. Creating or dropping it counts as a limit of 0."""
        # The filenode 0 stands for all the files of a database.
        if relation.filenode == 0 and relation.fork == MAIN_FORK:
            self._new_databases.add((relation.tablespace, relation.database))
        if (earlier := self._limit(relation)) is None or limit < earlier:
            self._limits[_key(relation)] = limit.to_bytes(_LIMIT_BYTES)
        for segment in (0, *self._later_segments.get(relation, ())):
            key = _key(relation, segment)
            index, bits = divmod(max(0, limit - segment * SEGMENT_BLOCKS), 8)
            bitmap = self._bitmaps.get(key) or b""
            if index < len(bitmap):
                surviving = bitmap[:index] + bytes([bitmap[index] & ((1 << bits) - 1)])
                self._bitmaps[key] = surviving.ljust(len(bitmap), b"\0")

    def change(self, relation: RelationFork, segment: int, blocks: Iterable[int]) -> None:
        """Record that these blocks changed. They are counted from the start of the segment."""
        if segment:
            self._later_segments.setdefault(relation, set()).add(segment)
        key = _key(relation, segment)
        bitmap = bytearray(self._bitmaps.get(key) or b"")
        for block in blocks:
            if block >> 3 >= len(bitmap):
                # Each new length takes new room in the map, so the lengths are powers of two.
                bitmap = bitmap.ljust(1 << (block >> 3).bit_length(), b"\0")
            bitmap[block >> 3] |= 1 << (block & 7)
        self._bitmaps[key] = bytes(bitmap)

    def surviving_blocks(self, file: RelationFile) -> int:
        """How many of the file's first blocks survived every truncation, or `SEGMENT_BLOCKS` if none reached it."""
        relation = file.relation
        if (relation.tablespace, relation.database) in self._new_databases:
            return 0
        if (limit := self._limit(relation)) is None:
            return SEGMENT_BLOCKS
        return max(0, min(SEGMENT_BLOCKS, limit - file.segment * SEGMENT_BLOCKS))

    def may_ask_server(self, file: RelationFile) -> bool:
        """Whether a server can be trusted to pick this file's blocks. Otherwise it must be made to send it whole.

        A server merges its summaries in the order of their directory, where an old truncation can erase newer
        changes. Some versions also miss changes to visibility maps.
        """
        return file.relation.fork == MAIN_FORK and self.surviving_blocks(file) == SEGMENT_BLOCKS

    def to_read(self, file: RelationFile, count: int) -> IncrementalHeader | None:
        """The blocks to copy when bbpipe itself reads the file, which has `count` blocks. None means the whole file."""
        if file.relation.fork != MAIN_FORK or not 0 < count <= SEGMENT_BLOCKS:
            return None
        surviving = min(count, self.surviving_blocks(file))
        blocks = [block for block in self._changed(file) if block < surviving] + [*range(surviving, count)]
        return header_unless_whole(count, blocks)

    def lists(self, file: RelationFile) -> Callable[[int], bool]:
        """Tells whether a block of the file has changed, or has been truncated away."""
        surviving, bitmap = self.surviving_blocks(file), self._bitmaps.get(_key(file.relation, file.segment)) or b""
        return lambda block: (
            block >= surviving or (block >> 3 < len(bitmap) and bitmap[block >> 3] >> block % 8 & 1 == 1)
        )

    def is_complete(self, file: RelationFile, sent: IncrementalHeader) -> bool:
        """Whether a server has sent every block of the file that must be copied."""
        surviving = self.surviving_blocks(file)
        if not surviving:
            return False
        end = sent.truncation_blocks
        if end == surviving and self._limit(file.relation) is not None:
            # The server never gives a length below the limit. The file may have been cut further since the
            # backup began, which hides its last changed blocks, and recovery will cut the copy too.
            end = sent.blocks[-1] if sent.blocks else 0
        return set(sent.blocks).issuperset(block for block in self._changed(file) if block < end)

    def zero_blocks(self, file: RelationFile, sent: IncrementalHeader) -> list[int]:
        """The blocks that must become zeros, because they were truncated away and the server has not sent them.

        Applying the incremental file as it is would take them from the older copy. `sent` must pass `is_complete`.
        """
        return sorted(set(range(self.surviving_blocks(file), sent.truncation_blocks)).difference(sent.blocks))

    def _limit(self, relation: RelationFork) -> int | None:
        """The fewest blocks that the relation was cut to, if it was truncated."""
        packed = self._limits.get(_key(relation))
        return None if packed is None else int.from_bytes(packed)

    def _changed(self, file: RelationFile) -> list[int]:
        bitmap = (self._bitmaps.get(_key(file.relation, file.segment)) or b"").rstrip(b"\0")
        return [8 * index + bit for index, value in enumerate(bitmap) if value for bit in _SET_BITS[value]]


def header_unless_whole(count: int, blocks: Sequence[int]) -> IncrementalHeader | None:
    """The header for these blocks of a file that has `count`, or None if the file is better copied whole."""
    return None if len(blocks) > WHOLE_SHARE * count else IncrementalHeader(count, blocks)


def _key(relation: RelationFork, segment: int = 0) -> bytes:
    """A name for the file in a `PathMap`, where only the part after the last slash takes room for each entry."""
    return b"%d/%d/%d/%d/%d" % (relation.tablespace, relation.database, relation.fork, segment, relation.filenode)
