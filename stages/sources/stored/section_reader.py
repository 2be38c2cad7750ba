"""Gives a sink what was selected of a section, and holds it against the map on the way."""

from collections.abc import Callable, Iterator

from bbpipe.contracts.news import CutShort
from bbpipe.contracts.sink import FileSink
from bbpipe.formats.map.hashes import PageHasher
from bbpipe.formats.map.reader import MappedMember
from bbpipe.formats.map.tables import HASH_BYTES
from bbpipe.pgformats.archives import Entry
from bbpipe.pgformats.errors import shown
from bbpipe.pgformats.relations import PAGE_BYTES
from bbpipe.pgformats.tar import BLOCK_BYTES, Kind, is_header_of
from bbpipe.pipeline._native import differing_runs
from bbpipe.stages.sources.stored.selection import PageStretch, Pick, Selection
from bbpipe.stages.sources.stored.tar_cursor import TarCursor


class SectionReader:
    """`take` gives the next so many stored bytes, and `count` hears of the content that is done with."""

    def __init__(
        self,
        selection: Selection,
        sink: FileSink,
        take: Callable[[int], Iterator[memoryview]],
        count: Callable[[int], None],
    ) -> None:
        self._selection = selection
        self._source = source = selection.source
        self._stored = source.backup.archives[selection.section.archive]
        self._sink = sink
        self._count = count
        self._tar = TarCursor(selection.frames, self._stored.compression, take)
        self._hasher = PageHasher(source.map.seed or 0)
        self._lost_bytes, self._cause = 0, ""
        """How much of the open file lies in damaged frames, and what is wrong with the first of them."""
        self._has_named_damage = False

    def read(self) -> None:
        for pick in self._selection.picks:
            entry = pick.member.entry()
            entry.part = pick.part
            if pick.stretches is None and not (pick.part and pick.part.start):
                self._read_header(pick.member, entry)
            if entry.kind is Kind.FILE:
                self._read_file(pick, entry)
            else:
                self._sink.add(entry)
        self._tar.finish()
        if self._source.is_audited and self._tar.causes and not self._has_named_damage:
            self._found(self._tar.causes[0])

    def _read_header(self, member: MappedMember, entry: Entry) -> None:
        header, cause = b"", None
        while len(header) < BLOCK_BYTES:
            header += self._tar.at(member.header_offset + len(header), BLOCK_BYTES - len(header))
            cause = cause or self._tar.cause
        if is_header_of(header, entry.kind, entry.path, entry.size, entry.mode, entry.link_target):
            entry.header = header
        elif not cause:
            self._found(f"the tar header of {shown(entry.manifest_path)} is damaged")
        elif not entry.size:
            self._found(f"{cause}, at {shown(entry.manifest_path)}")

    def _read_file(self, pick: Pick, entry: Entry) -> None:
        member, part = pick.member, pick.part or range(entry.size)
        entry.is_sparse = pick.stretches is not None
        self._sink.open(entry)
        if pick.stretches is None:
            self._give(member, part.start, len(part), pick.hashes)
        else:
            self._give_stretches(member, part, pick.stretches)
        if self._lost_bytes:
            self._found(f"{self._cause}, in {shown(entry.manifest_path)}, which lacks {self._lost_bytes} bytes")
            self._lost_bytes, self._cause = 0, ""
            self._sink.tell(CutShort())
        self._sink.close()

    def _give_stretches(self, member: MappedMember, part: range, stretches: list[PageStretch]) -> None:
        place = part.start
        for stretch in stretches:
            if stretch.offset != place:
                self._sink.seek(stretch.offset)
            self._give(member, stretch.offset, stretch.length, stretch.hashes)
            place = stretch.offset + stretch.length
        self._count(len(part) - sum(stretch.length for stretch in stretches))

    def _give(self, member: MappedMember, start: int, length: int, hashes: bytes) -> None:
        """Write this range of the member's content. Its whole pages must have the `hashes`, if there are any."""
        tar, offset, end = self._tar, start, start + length
        header = member.detail if self._source.is_audited else b""
        while offset < end:
            view = tar.at(member.content_offset + offset, end - offset)
            if tar.cause:
                self._lost_bytes, self._cause = self._lost_bytes + len(view), self._cause or tar.cause
            elif offset < len(header) and view[: len(header) - offset] != header[offset : offset + len(view)]:
                self._found(f"the header of {_shown(member)} does not match the map")
            if hashes:
                self._hasher.update([view])
            self._sink.write([view])
            self._count(len(view))
            offset += len(view)
        if hashes:
            self._hasher.drop_partial_page()
            if (actual := self._hasher.take()) != hashes and not self._lost_bytes:
                page = start // PAGE_BYTES + differing_runs(hashes, actual, HASH_BYTES)[0][0] // HASH_BYTES
                self._found(f"page {page} of {_shown(member)} does not match its hash in the map")

    def _found(self, finding: str) -> None:
        self._has_named_damage = True
        self._source.found(f"{self._stored.file.name}: {finding}")


def _shown(member: MappedMember) -> str:
    return shown(member.entry().manifest_path)
