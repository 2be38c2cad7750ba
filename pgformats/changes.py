"""Decides which blocks a relation file needs, to bring an older copy of it up to date.

Incremental backups, resumed clones and refreshes all rest on this. There are three kinds of block:

- One that a WAL record changed, and that no later truncation removed, must be copied.
- One at or past the lowest point of truncation, and not changed since, is zeros. The server extends a file
  without logging it, so the older copy's block must not show through.
- Any other is as the older copy has it.
"""

from collections.abc import Iterable

from bbpipe.pgformats.incremental import IncrementalHeader
from bbpipe.pgformats.relations import MAIN_FORK, SEGMENT_BLOCKS, RelationFile, RelationFork

WHOLE_SHARE = 0.9
"""A file is better copied whole if more than this share of its blocks must be copied."""

_SET_BITS = [[bit for bit in range(8) if value >> bit & 1] for value in range(256)]


class Changes:
    """The blocks that changed, and the relations that were truncated, in a stretch of WAL.

    The contents of the WAL summaries must be added in the order of their LSNs. Each segment file that changed takes at
    most 16 KiB of memory.
    """

    def __init__(self) -> None:
        self._limits: dict[RelationFork, int] = {}
        self._bitmaps: dict[RelationFork, dict[int, bytearray]] = {}

    def truncate(self, relation: RelationFork, limit: int) -> None:
        """Record that the relation was cut to `limit` blocks. Creating or dropping it counts as a limit of 0."""
        self._limits[relation] = min(limit, self._limits.get(relation, limit))
        for segment, bitmap in self._bitmaps.get(relation, {}).items():
            index, bits = divmod(max(0, limit - segment * SEGMENT_BLOCKS), 8)
            if index < len(bitmap):
                bitmap[index] &= (1 << bits) - 1
                del bitmap[index + 1 :]

    def change(self, relation: RelationFork, segment: int, blocks: Iterable[int]) -> None:
        """Record that these blocks changed. They are counted from the start of the segment."""
        bitmap = self._bitmaps.setdefault(relation, {}).setdefault(segment, bytearray())
        for block in blocks:
            if block >> 3 >= len(bitmap):
                bitmap.extend(bytes((block >> 3) + 1 - len(bitmap)))
            bitmap[block >> 3] |= 1 << (block & 7)

    def surviving_blocks(self, file: RelationFile) -> int:
        """How many of the file's first blocks survived every truncation, or `SEGMENT_BLOCKS` if none reached it."""
        relation = file.relation
        # The filenode 0 stands for all the files of a database that was created or dropped.
        if RelationFork(relation.tablespace, relation.database, 0, MAIN_FORK) in self._limits:
            return 0
        if (limit := self._limits.get(relation)) is None:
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
        return None if len(blocks) > WHOLE_SHARE * count else IncrementalHeader(count, blocks)

    def is_complete(self, file: RelationFile, sent: IncrementalHeader) -> bool:
        """Whether a server has sent every block of the file that must be copied."""
        surviving = self.surviving_blocks(file)
        if not surviving:
            return False
        end = sent.truncation_blocks
        if end == surviving and file.relation in self._limits:
            # The server never gives a length below the limit. The file may have been cut further since the
            # backup began, which hides its last changed blocks, and recovery will cut the copy too.
            end = sent.blocks[-1] if sent.blocks else 0
        return set(sent.blocks).issuperset(block for block in self._changed(file) if block < end)

    def zero_blocks(self, file: RelationFile, sent: IncrementalHeader) -> list[int]:
        """The blocks that must become zeros, because they were truncated away and the server has not sent them.

        Applying the incremental file as it is would take them from the older copy. `sent` must pass `is_complete`.
        """
        return sorted(set(range(self.surviving_blocks(file), sent.truncation_blocks)).difference(sent.blocks))

    def _changed(self, file: RelationFile) -> list[int]:
        bitmap = self._bitmaps.get(file.relation, {}).get(file.segment, b"")
        return [8 * index + bit for index, value in enumerate(bitmap) if value for bit in _SET_BITS[value]]
