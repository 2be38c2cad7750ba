"""Chooses, when a reader takes a section, which stretches of its members the run needs, and the frames that hold them.

A run does without the files that it does not restore, the files that an earlier attempt has finished, the pages that
a newer backup replaces, and the pages that the directory holds already.
"""

from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass
from operator import sub

import msgspec

from bbpipe.contracts.directives import Roots
from bbpipe.formats.map.reader import MappedFrame, MappedMember
from bbpipe.formats.map.tables import HASH_BYTES
from bbpipe.pgformats.control import CONTROL_PATH
from bbpipe.pgformats.relations import PAGE_BYTES, is_incremental
from bbpipe.pgformats.tar import Kind
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.reads import Piece
from bbpipe.stages.sources.stored.chain.combination import FileLayout
from bbpipe.stages.sources.stored.chain.overlay import Overlay
from bbpipe.stages.sources.stored.chain.overlays import Overlays
from bbpipe.stages.sources.stored.held_pages import HeldPages
from bbpipe.stages.sources.stored.mapped_backup import MappedBackup
from bbpipe.stages.sources.stored.sections import TarSection
from bbpipe.workdir.delta.own_pages import OwnPages

GAP_PAGES = 16
"""A shorter gap between two stretches is not worth a further read, and is unlikely to hold a frame."""


class PageStretch(msgspec.Struct, frozen=True, gc=False):
    """Pages of a member that follow each other."""

    offset: int
    length: int
    hashes: bytes

    def between(self, start: int, stop: int) -> "PageStretch":
        """Its pages between these offsets of the member."""
        first, end = ((at - self.offset) // PAGE_BYTES * HASH_BYTES for at in (start, stop))
        return PageStretch(start, stop - start, self.hashes[first:end])


class Pick(msgspec.Struct, gc=False):
    """A member that the sink is to get, or the part of one that lies in the section."""

    member: MappedMember
    part: range | None
    stretches: list[PageStretch] | None = None
    """If this is set, only these are read, and the map stands in for the tar's header."""
    hashes: bytes = b""
    """If it is read whole: the hashes that its pages must have, for a verify or where the manifest has no checksum."""
    overlay: Overlay | None = None
    """It is set for a base that newer backups change."""

    @property
    def offsets(self) -> range:
        return self.part or range(self.member.size)

    @property
    def path(self) -> bytes:
        return self.member.entry().manifest_path

    @property
    def tar_ranges(self) -> Iterable[tuple[int, int]]:
        member, part, content = self.member, self.part, self.member.content_offset
        if self.stretches is not None:
            return ((content + each.offset, content + each.offset + each.length) for each in self.stretches)
        start = content + part.start if part and part.start else member.header_offset
        return [(start, content + part.stop if part and part.stop < member.size else member.end_offset)]

    @property
    def own_pieces(self) -> list[Piece]:
        """Where the pages that the sink is to get lie in the directory."""
        runs: Iterable[tuple[int, int]] = [(self.offsets.start, self.offsets.stop)]
        if overlay := self.overlay:
            runs = overlay.given_runs(overlay.part.start, overlay.part.stop)
        elif self.stretches is not None:
            runs = ((each.offset, each.offset + each.length) for each in self.stretches)
        path = self.path
        return [Piece(path, start, stop - start) for start, stop in runs]


class Selection(msgspec.Struct, frozen=True):
    """What a reader fetches of a section, and what it makes of that."""

    source: MappedBackup
    section: TarSection
    picks: list[Pick]
    frames: list[MappedFrame]
    pieces: list[Piece]
    laid_bytes: int
    """How much of the finished files its overlays cover."""

    @property
    def cost(self) -> int:
        return self.section.cost


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What shows that a restore or a merge needs less than all of one backup."""

    backup: int
    """The backup's place in the chain."""
    reads_control: bool = True
    """Whether only its pg_control can show that an older backup's pages fit the newest one's cluster."""
    kept: Container[bytes] = ()
    """The files that an earlier attempt has finished."""
    present: Container[bytes] = ()
    """In a delta, the files that the directory has."""
    own_pages: Callable[[Context], OwnPages] | None = None
    """It is set in a delta."""


class Selector:
    """One reader's, for one backup. Without `needs` and `overlays`, it selects everything."""

    def __init__(self, source: MappedBackup, needs: Needs | None, overlays: Overlays | None, context: Context) -> None:
        self._source = source
        self._needs = needs
        self._overlays = overlays
        self._context = context
        self._held = HeldPages(needs.own_pages(context), context) if needs and needs.own_pages else None
        if self._held:
            # Until it has cleared the directory, the target may still give up some of the files.
            context.wait(Roots)

    def select(self, section: TarSection) -> Selection:
        source, needs, overlays = self._source, self._needs, self._overlays
        picks = [Pick(each, section.part_of(each)) for each in source.members(section)]
        if needs and overlays:
            picks = [pick for pick in picks if self._narrow(pick, needs, overlays)]
            if self._held:
                self._drop_held_pages(picks, needs.present, self._held)
            overlays.expect((pick.path, pick.overlay) for pick in picks if pick.overlay)
        if source.is_audited or source.listing.lacks_checksums:
            for pick in picks:
                if pick.stretches is None:
                    pick.hashes = source.hashes(pick.member, pick.part, self._context)
        frames = self._frames(section.archive, picks)
        stored_ranges = ((each.stored_offset, each.stored_offset + each.stored_bytes) for each in frames)
        file = source.backup.archives[section.archive].file
        pieces = [piece for start, stop in _joined(stored_ranges, 0) for piece in file.pieces(start, stop - start)]
        laid_bytes = sum(len(pick.overlay.part) for pick in picks if pick.overlay)
        return Selection(source, section, picks, frames, pieces, laid_bytes)

    def close(self) -> None:
        if self._held:
            self._held.own.close()

    def _narrow(self, pick: Pick, needs: Needs, overlays: Overlays) -> bool:
        """Set the pick's stretches, if that may spare a frame. Return False if the sink need not hear of it at all."""
        member, combination = pick.member, overlays.combination
        if member.kind is not Kind.FILE:
            if self._held:
                pick.stretches = []
            return needs.backup == combination.newest
        if not (combination.newest or needs.kept):
            return True
        path = pick.path
        is_needed = combination.needs(needs.backup, path) or (needs.reads_control and path == CONTROL_PATH)
        if not is_needed or path in needs.kept:
            if path in self._source.listing:
                self._source.listing.see(path)
            return False
        if needs.backup < combination.newest and (layout := overlays.layout(needs.backup, path, member.size)):
            pick.overlay = overlay = Overlay(layout, member.size, pick.offsets)
            # All parts of a divided file come to the same answer here. Those past a cut are not written, and so the
            # file's checksum could not be known by the time that it is journaled.
            if _has_hashes(member) and (overlay.base_end < member.size or _has_long_run(layout)):
                self._keep_runs(pick, _joined(overlay.base_runs(), GAP_PAGES * PAGE_BYTES))
        return True

    def _pages_of(self, pick: Pick) -> PageStretch:
        hashes = self._source.hashes(pick.member, pick.part, self._context)
        return PageStretch(pick.offsets.start, len(pick.offsets), hashes)

    def _keep_runs(self, pick: Pick, runs: Iterable[tuple[int, int]]) -> None:
        runs = list(runs)
        pages = self._pages_of(pick) if runs else None
        pick.stretches = [pages.between(start, stop) for start, stop in runs] if pages else []

    def _drop_held_pages(self, picks: list[Pick], present: Container[bytes], held: HeldPages) -> None:
        seed = self._source.map.seed or 0
        with_hashes = (pick for pick in picks if _has_hashes(pick.member) and not is_incremental(pick.path))
        compared = [(pick, _finished_piece(pick)) for pick in with_hashes if pick.path in present]
        held.own.expect(piece for _, piece in compared)
        for pick, piece in compared:
            pages = self._pages_of(pick)
            if pick.overlay:
                held.mark(piece, pick.overlay, seed, pages.hashes)
            runs = pick.overlay.base_runs() if pick.overlay else held.differing(piece, seed, pages.hashes)
            pick.stretches = [pages.between(start, stop) for start, stop in runs]

    def _frames(self, archive: int, picks: list[Pick]) -> list[MappedFrame]:
        frames: list[MappedFrame] = []
        for start, stop in _joined((each for pick in picks for each in pick.tar_ranges), GAP_PAGES * PAGE_BYTES):
            taken_to = frames[-1].tar_offset + frames[-1].tar_bytes if frames else 0
            frames += self._source.map.frames(archive, max(start, taken_to), stop)
        return frames


def _has_hashes(member: MappedMember) -> bool:
    """Whether the map vouches for every byte of the file."""
    return member.size == member.hashed_pages * PAGE_BYTES


def _has_long_run(layout: FileLayout) -> bool:
    """Whether a patch is seen to replace a run of pages. It looks at few enough blocks to be asked for each part."""
    for patch, _ in layout.patches:
        marks = patch.header.blocks[::GAP_PAGES]
        if GAP_PAGES in map(sub, marks[1:], marks):
            return True
    return False


def _finished_piece(pick: Pick) -> Piece:
    part = pick.overlay.part if pick.overlay else pick.offsets
    return Piece(pick.path, part.start, len(part))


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
