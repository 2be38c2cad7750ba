"""Divides an archive that has a map into sections, which readers can take in any order."""

from bisect import bisect_right
from collections.abc import Callable
from itertools import pairwise

import msgspec

from bbpipe.formats.map.reader import BackupMap, MappedMember
from bbpipe.pgformats.relations import PAGE_BYTES
from bbpipe.pipeline.quantities import MIB

MIN_SECTION_BYTES, MAX_SECTION_BYTES = 8 * MIB, 256 * MIB
MAX_SECTION_TABLES = 4
"""A section spans no more of the map's tables of members, since a reader keeps a note for each member of its tasks."""
SECTIONS_PER_READER = 4
"""Each section takes a share of what is left, so they shrink, and the readers end together."""
HEAD_BYTES = MIB


class TarSection(msgspec.Struct, frozen=True):
    """A task that is a range of an archive's tar. Each end lies between two members, or two pages of a large file."""

    archive: int
    start: int
    stop: int
    is_head: bool = False
    """Whether this is the first part of a divided file. That part makes the file, and the others wait for it."""

    @property
    def cost(self) -> int:
        return self.stop - self.start

    def part_of(self, member: MappedMember) -> range | None:
        """The offsets of the member's content that lie in this section, or None if all of it does."""
        if self.start <= member.header_offset and member.end_offset <= self.stop:
            return None
        return range(max(0, self.start - member.content_offset), min(member.size, self.stop - member.content_offset))


def sections(
    backup_map: BackupMap, archive: int, readers: int, most_bytes: int, is_divisible: Callable[[MappedMember], bool]
) -> list[TarSection]:
    """The sections in the archive's order. They have about `most_bytes` at most, unless a file has more.

    This raises FormatError if a table that the readers will need is damaged.
    """
    mapped = backup_map.archives[archive]
    for ref in mapped.members:
        _member_at(backup_map, archive, ref.tar_offset)
    for ref in mapped.frames:
        next(backup_map.frames(archive, ref.tar_offset))

    table_starts = [ref.tar_offset for ref in mapped.members] + [mapped.tar_bytes] * MAX_SECTION_TABLES
    cuts, heads = [0], set[int]()
    while (start := cuts[-1]) < mapped.tar_bytes:
        left_bytes = mapped.tar_bytes - start
        share_bytes = max(MIN_SECTION_BYTES, left_bytes // (SECTIONS_PER_READER * readers))
        stop = start + (min(share_bytes, most_bytes) if readers > 1 else left_bytes)
        if stop >= (last := table_starts[bisect_right(table_starts, start) - 1 + MAX_SECTION_TABLES]):
            cuts.append(last)
            continue
        member = _member_at(backup_map, archive, stop)
        if start < member.header_offset:
            cuts.append(member.header_offset)
        elif start > member.header_offset:
            cuts.append(_cut_inside(backup_map, member, stop))
        elif member.size > share_bytes and is_divisible(member):
            heads.add(start)
            cuts.append(_cut_inside(backup_map, member, member.content_offset + HEAD_BYTES))
        else:
            cuts.append(member.end_offset)
    return [TarSection(archive, start, stop, start in heads) for start, stop in pairwise(cuts)]


def _member_at(backup_map: BackupMap, archive: int, offset: int) -> MappedMember:
    return next(backup_map.members(archive, offset, offset + 1))


def _cut_inside(backup_map: BackupMap, member: MappedMember, offset: int) -> int:
    """The first page boundary from the end of the frame that has this offset, so that two parts rarely share a frame.

    It is the member's end if none of its content would be left.
    """
    [frame] = backup_map.frames(member.archive, offset, offset + 1)
    done_bytes = frame.tar_offset + frame.tar_bytes - member.content_offset
    done_bytes += -done_bytes % PAGE_BYTES
    return member.content_offset + done_bytes if done_bytes < member.size else member.end_offset
