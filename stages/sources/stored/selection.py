"""Chooses, when a reader takes a section, which stretches of its members the run needs, and the frames that hold them.

A run does without the files that it does not restore, the files that an earlier attempt has finished, the pages that
a newer backup has given, and the pages that the directory holds already.
"""

from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from bbpipe.contracts.directives import Roots
from bbpipe.formats.map.reader import MappedFrame, MappedMember
from bbpipe.formats.map.tables import HASH_BYTES
from bbpipe.pgformats.control import CONTROL_PATH
from bbpipe.pgformats.incremental import runs_of
from bbpipe.pgformats.relations import PAGE_BYTES, is_incremental, whole_path
from bbpipe.pgformats.tar import Kind
from bbpipe.pipeline._native import array_hashes, differing_runs
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.reads import Piece
from bbpipe.stages.filters.combination import Combination
from bbpipe.stages.filters.open_pages import PageMask
from bbpipe.stages.sources.stored.mapped_backup import MappedBackup
from bbpipe.stages.sources.stored.sections import TarSection
from bbpipe.workdir.delta.own_pages import OwnPages

GAP_PAGES = 16
"""A shorter gap between two stretches is not worth a further read, and is unlikely to hold a frame."""


class PageStretch(msgspec.Struct, frozen=True, gc=False):
    """Pages that follow each other both in a member and in the finished file."""

    offset: int
    """Where they start in the member's content."""
    place: int
    """Where they start in the finished file. That differs for an incremental file."""
    length: int
    hashes: bytes = b""

    def between(self, first_page: int, end_page: int) -> "PageStretch":
        skipped, hashes = first_page * PAGE_BYTES, self.hashes[first_page * HASH_BYTES : end_page * HASH_BYTES]
        return PageStretch(self.offset + skipped, self.place + skipped, end_page * PAGE_BYTES - skipped, hashes)


class Pick(msgspec.Struct, gc=False):
    """A member that the sink is to get, or the part of one that lies in the section."""

    member: MappedMember
    part: range | None
    stretches: list[PageStretch] | None = None
    """If this is set, only these are read, and the map stands in for the tar's header."""
    hashes: bytes = b""
    """If it is read whole: the hashes that its pages must have, for a verify or where the manifest has no checksum."""

    @property
    def tar_ranges(self) -> Iterable[tuple[int, int]]:
        member, part, content = self.member, self.part, self.member.content_offset
        if self.stretches is not None:
            return ((content + each.offset, content + each.offset + each.length) for each in self.stretches)
        start = content + part.start if part and part.start else member.header_offset
        return [(start, content + part.stop if part and part.stop < member.size else member.end_offset)]

    @property
    def own_pieces(self) -> list[Piece]:
        """Where its pages lie in the directory. That is not known for an incremental file that is read whole."""
        member = self.member
        path = member.entry().manifest_path
        if self.stretches is not None:
            return [Piece(whole_path(path), each.place, each.length) for each in self.stretches]
        part = self.part or range(member.size)
        return [Piece(path, part.start, len(part))]


class Selection(msgspec.Struct, frozen=True):
    """What a reader fetches of a section, and what it makes of that."""

    source: MappedBackup
    section: TarSection
    picks: list[Pick]
    frames: list[MappedFrame]
    pieces: list[Piece]

    @property
    def cost(self) -> int:
        return self.section.cost


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What shows that a restore needs less than all of one backup."""

    combination: Combination
    backup: int
    """The backup's place in the chain."""
    kept: Container[bytes] = ()
    """The files that an earlier attempt has finished."""
    present: Container[bytes] = ()
    """In a delta, the files that the directory has."""
    own_pages: Callable[[Context], OwnPages] | None = None
    """It is set in a delta."""


class Selector:
    """One reader's, for one backup. Without `needs`, it selects everything."""

    def __init__(self, source: MappedBackup, needs: Needs | None, context: Context) -> None:
        self._source = source
        self._needs = needs
        self._context = context
        self._own = needs.own_pages(context) if needs and needs.own_pages else None
        if self._own:
            # Until it has cleared the directory, the target may still give up some of the files.
            context.wait(Roots)

    def select(self, section: TarSection) -> Selection:
        source, needs = self._source, self._needs
        picks = [Pick(each, section.part_of(each)) for each in source.members(section)]
        if needs:
            picks = [pick for pick in picks if self._narrow(pick, needs)]
            if self._own:
                self._drop_held_pages(picks, self._own)
        if source.is_audited or source.listing.lacks_checksums:
            for pick in picks:
                if pick.stretches is None:
                    pick.hashes = source.hashes(pick.member, pick.part, self._context)
        frames = self._frames(section.archive, picks)
        stored_ranges = ((each.stored_offset, each.stored_offset + each.stored_bytes) for each in frames)
        file = source.backup.archives[section.archive].file
        pieces = [piece for start, stop in _joined(stored_ranges, 0) for piece in file.pieces(start, stop - start)]
        return Selection(source, section, picks, frames, pieces)

    def close(self) -> None:
        if self._own:
            self._own.close()

    def _narrow(self, pick: Pick, needs: Needs) -> bool:
        """Set the pick's stretches, if that may spare a frame. Return False if the sink need not hear of it at all."""
        member, is_newest = pick.member, needs.backup == needs.combination.newest
        if member.kind is not Kind.FILE:
            if self._own:
                pick.stretches = []
            return is_newest
        if is_newest and not (needs.kept or needs.present):
            return True
        path = member.entry().manifest_path
        # An older backup's pg_control shows whether its pages fit the newest one's cluster.
        is_needed = is_newest or path == CONTROL_PATH or needs.combination.needs(needs.backup, path)
        if not is_needed or path in needs.kept:
            if path in self._source.listing:
                self._source.listing.see(path)
            return False

        header, finished_path = member.incremental_header(), whole_path(path)
        is_made_of_pages = bool(header and needs.backup) if is_incremental(path) else not member.size % PAGE_BYTES
        if not is_made_of_pages:
            return True
        if finished_path in needs.kept:
            # The restored manifest still needs the size that an incremental file's header gives.
            pick.stretches = []
            return True
        open_pages = needs.combination.open_mask(needs.backup, path)
        is_present = finished_path in needs.present
        if open_pages is None and not is_present:
            return True
        blocks = header.blocks if header else range(member.size // PAGE_BYTES)
        wanted = PageMask.all_open(len(blocks)) if open_pages is None else open_pages.of_blocks(blocks)
        # All parts of a divided file come to the same answer here. Those past a cut are not written, and so the file's
        # checksum could not be known by the time that it is journaled.
        is_cut = open_pages is not None and not header and len(open_pages) < len(blocks)
        if wanted.is_all_closed:
            pick.stretches = []
        elif member.hashed_pages and (is_present or is_cut or wanted.has_gap(GAP_PAGES)):
            pick.stretches = self._stretches(pick, wanted)
        return True

    def _stretches(self, pick: Pick, wanted: PageMask) -> list[PageStretch]:
        """The pick's stretches that are open in `wanted`, which has an item for each block that the member stores."""
        member, part = pick.member, pick.part or range(pick.member.size)
        header = member.incremental_header()
        header_pages = header.header_bytes // PAGE_BYTES if header else 0
        first_page, end_page = part.start // PAGE_BYTES, part.stop // PAGE_BYTES
        if not any(wanted.open_between(part.start, part.stop)):
            return []
        hashes = self._source.hashes(member, pick.part, self._context)
        # The pages of an incremental file lie apart in the finished one, so each run of its blocks gets its own place.
        pages = PageStretch(part.start, part.start, len(part), hashes)
        page, stretches = first_page + header_pages, []
        for first_block, end_block in runs_of(header.blocks) if header else [(first_page, end_page)]:
            count = end_block - first_block
            run = replace(pages.between(page - first_page, page - first_page + count), place=first_block * PAGE_BYTES)
            run_start = (page - header_pages) * PAGE_BYTES
            for start, stop in wanted.open_between(run_start, run_start + run.length):
                stretches.append(run.between((start - run_start) // PAGE_BYTES, (stop - run_start) // PAGE_BYTES))
            page += count
        return stretches

    def _drop_held_pages(self, picks: list[Pick], own: OwnPages) -> None:
        compared = [(pick, pick.own_pieces) for pick in picks if pick.stretches]
        own.expect(piece for _, pieces in compared for piece in pieces)
        for pick, pieces in compared:
            stretches = zip(pick.stretches or [], pieces, strict=True)
            pick.stretches = [
                stretch.between(start // HASH_BYTES, stop // HASH_BYTES)
                for stretch, piece in stretches
                for start, stop in differing_runs(stretch.hashes, self._own_hashes(piece, own), HASH_BYTES)
            ]

    def _own_hashes(self, piece: Piece, own: OwnPages) -> bytes:
        """The hashes of the directory's pages in the piece, up to the first that it lacks."""
        seed, hashes = self._source.map.seed, []
        assert seed is not None
        offset, end = piece.offset, piece.offset + piece.length
        while offset < end:
            view = own.at(piece.name, offset, end)[: end - offset]
            if not (pages := len(view) // PAGE_BYTES):
                break
            hashes.append(array_hashes(view[: pages * PAGE_BYTES], pages, seed))
            offset += pages * PAGE_BYTES
        return b"".join(hashes)

    def _frames(self, archive: int, picks: list[Pick]) -> list[MappedFrame]:
        frames: list[MappedFrame] = []
        for start, stop in _joined((each for pick in picks for each in pick.tar_ranges), GAP_PAGES * PAGE_BYTES):
            taken_to = frames[-1].tar_offset + frames[-1].tar_bytes if frames else 0
            frames += self._source.map.frames(archive, max(start, taken_to), stop)
        return frames


def _joined(ranges: Iterable[tuple[int, int]], gap_bytes: int) -> Iterator[tuple[int, int]]:
    """Merge the ranges, which ascend, wherever no more than `gap_bytes` lie between two."""
    start = stop = None
    for next_start, next_stop in ranges:
        if start is None or stop is None:
            start = next_start
        elif next_start - stop > gap_bytes:
            yield start, stop
            start = next_start
        stop = next_stop
    if start is not None and stop is not None:
        yield start, stop
