"""Divides an archive that has a map into sections, which readers can take in any order."""

import sys
from bisect import bisect_right
from collections.abc import Callable
from itertools import pairwise

import msgspec

from bbpipe.formats.map.reader import BackupMap, MappedMember
from bbpipe.pgformats.relations import PAGE_BYTES
from bbpipe.pipeline.quantities import MIB

MIN_SECTION_BYTES, MAX_SECTION_BYTES, IN_ORDER_SECTION_BYTES = 8 * MIB, 256 * MIB, 32 * MIB
BACKUPS_PER_STEP = 6
"""The least size of a section grows by `MIN_SECTION_BYTES` with so many newer backups."""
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


class SectionSizes(msgspec.Struct, frozen=True):
    """A file that cannot be divided makes a section larger, and an archive's end makes one smaller."""

    least_bytes: int
    most_bytes: int

    @classmethod
    def fitting(cls, readers: int, newer_backups: int, *, in_order: bool) -> "SectionSizes":
        """Two sections share a frame of each newer backup, so a long chain calls for larger ones."""
        most_bytes = IN_ORDER_SECTION_BYTES if in_order and readers > 1 else MAX_SECTION_BYTES
        if readers == 1:
            # A reader plans all overlays of a section at once.
            return cls(most_bytes, most_bytes) if newer_backups else cls(sys.maxsize, sys.maxsize)
        return cls(min(most_bytes, MIN_SECTION_BYTES * max(1, newer_backups // BACKUPS_PER_STEP)), most_bytes)


def check_frames(backup_map: BackupMap) -> None:
    """Raise FormatError if a table of frames is damaged, which the readers could not do without."""
    for archive in backup_map.archives.values():
        for ref in archive.frames:
            next(backup_map.frames(archive.number, ref.tar_offset))


def sections(
    backup_map: BackupMap, archive: int, readers: int, sizes: SectionSizes, is_divisible: Callable[[MappedMember], bool]
) -> list[TarSection]:
    """The sections in the archive's order. This raises FormatError if a table of members is damaged."""
    mapped = backup_map.archives[archive]
    for ref in mapped.members:
        _member_at(backup_map, archive, ref.tar_offset)

    table_starts = [ref.tar_offset for ref in mapped.members] + [mapped.tar_bytes] * MAX_SECTION_TABLES
    cuts, heads = [0], set[int]()
    while (start := cuts[-1]) < mapped.tar_bytes:
        left_bytes = mapped.tar_bytes - start
        share_bytes = max(sizes.least_bytes, left_bytes // (SECTIONS_PER_READER * readers))
        stop = start + min(share_bytes, sizes.most_bytes)
        if stop >= (last := table_starts[bisect_right(table_starts, start) - 1 + MAX_SECTION_TABLES]):
            cuts.append(last)
            continue
        member = _member_at(backup_map, archive, stop)
        if start < member.header_offset:
            cuts.append(member.header_offset)
        elif start > member.header_offset:
            cuts.append(_cut_inside(backup_map, member, stop))
        elif member.size > min(share_bytes, sizes.most_bytes) and is_divisible(member):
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
