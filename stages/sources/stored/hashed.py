"""The tasks of a backup that has a table of ranges, for a restore into a directory that may hold most of them."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain, groupby, islice

import msgspec

from bbpipe.formats.frames import GZIP_HEADER
from bbpipe.formats.ranges import Range, RangeHash, RangeTable
from bbpipe.pgformats.archives import MAIN, Entry
from bbpipe.pgformats.tar import Kind
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.memory import SharedCounter
from bbpipe.pipeline.read_ahead import ReadAhead
from bbpipe.pipeline.reads import Piece, ReadSettings, Unreadable
from bbpipe.repository.backup import Backup, StoredArchive
from bbpipe.repository.listing import Listing
from bbpipe.stages.sources.stored.tasks import Members
from bbpipe.workdir.delta.present import Present


class Hashed(msgspec.Struct, frozen=True):
    """A range that need not be fetched if the directory's files have its hash."""

    stored: StoredArchive
    stored_offset: int
    range: Range

    @property
    def members(self) -> Members:
        """The task that fetches the range. A run consists of whole members, but a slice does not."""
        return _members(self.stored, self.stored_offset, [self.range])

    def entries(self, listing: Listing, mode: int) -> list[Entry]:
        """The files of a run, or the one part of a file that a slice is."""
        each = self.range
        prefix = b"pg_tblspc/%d/" % each.archive if each.archive > MAIN else b""
        part = range(each.offset, each.offset + each.content_bytes) if each.is_slice else None
        return [
            Entry(each.archive, Kind.FILE, path.removeprefix(prefix), size, mode, part=part)
            for path, size in islice(listing.sizes(each.path), each.files or 1)
        ]


def piece_of(entry: Entry) -> Piece:
    part = entry.part or range(entry.size)
    return Piece(entry.manifest_path, part.start, len(part))


def divide_by_ranges(
    backup: Backup, table: RangeTable, listing: Listing, is_patchable: Callable[[bytes], bool]
) -> tuple[list[Hashed], list[Members], set[int]]:
    """Give the ranges to compare, the tasks that are fetched in any case, and the archives that these cover."""
    hashed, tasks, covered = list[Hashed](), list[Members](), set[int]()
    for number, ranges in groupby(table.ranges, key=lambda each: each.archive):
        stored = backup.archives.get(number)
        if not stored or table.archive_bytes.get(stored.file.name) != stored.file.size:
            continue
        covered.add(number)
        offset = len(GZIP_HEADER) if stored.compression == "gzip" else 0
        for group in _whole_members(ranges):
            # A file that the directory lacks comes in one piece, and is checked against the manifest.
            if not (group[0].digest and group[0].path in listing and is_patchable(group[0].path)):
                tasks.append(_members(stored, offset, group))
                offset += sum(each.stored_bytes for each in group)
                continue
            for each in group:
                hashed.append(Hashed(stored, offset, each))
                offset += each.stored_bytes
    return hashed, sorted(tasks, key=lambda task: -task.cost), covered


def _whole_members(ranges: Iterator[Range]) -> Iterator[list[Range]]:
    """Each run by itself, and all the slices of a file together."""
    group = [next(ranges)]
    for each in ranges:
        if not each.offset:
            yield group
            group = []
        group.append(each)
    yield group


def _members(stored: StoredArchive, offset: int, ranges: list[Range]) -> Members:
    pieces = stored.file.pieces(offset, sum(each.stored_bytes for each in ranges))
    return Members(ranges[0].archive, stored, pieces, True, sum(each.content_bytes for each in ranges))


@dataclass(kw_only=True)
class Sieve:
    """Sorts one backup's hashed ranges into those that the directory holds and those to fetch. The readers share it."""

    ranges: list[Hashed]
    listing: Listing
    file_mode: int
    present: Present
    reads: ReadSettings
    is_needed: Callable[[bytes], bool]
    """Whether this backup's version of a file goes into the result."""
    next_range: SharedCounter = field(default_factory=SharedCounter)

    def sift(self, context: Context) -> Iterator[tuple[Hashed, list[Entry], bool]]:
        """Take ranges until none is left, and yield each with its files, and whether it can be done without."""
        reading: deque[tuple[Hashed, list[Entry]]] = deque()
        decided: deque[tuple[Hashed, list[Entry], bool]] = deque()

        def pieces() -> Iterator[Piece]:
            while (number := self.next_range.take()) < len(self.ranges):
                hashed = self.ranges[number]
                entries = hashed.entries(self.listing, self.file_mode)
                if not any(self.is_needed(entry.manifest_path) for entry in entries):
                    decided.append((hashed, entries, True))
                elif not (hashed.range.content_bytes and self._may_hold(hashed.range, entries)):
                    decided.append((hashed, entries, False))
                else:
                    reading.append((hashed, entries))
                    for piece in map(piece_of, entries):
                        yield Piece(self.present.location(piece.name), piece.offset, piece.length)

        chunks = ReadAhead(b"/", self.reads, context).stream(pieces())
        for first in chunks:
            hashed, entries = reading.popleft()
            decided.append((hashed, entries, _digest_of(entries, chain([first], chunks)) == hashed.range.digest))
            while decided:
                yield decided.popleft()
        yield from decided

    def _may_hold(self, hashed: Range, entries: list[Entry]) -> bool:
        """Whether the files are there, and as long as they would have to be."""
        for piece in map(piece_of, entries):
            size = self.present.size(piece.name)
            if size is None or size < piece.offset + piece.length:
                return False
        return sum(piece_of(entry).length for entry in entries) == hashed.content_bytes


def _digest_of(entries: list[Entry], chunks: Iterator[memoryview | Unreadable]) -> bytes | None:
    """Take the entries' bytes from the chunks. Give None if some could not be read."""
    digest, is_whole = RangeHash(), True
    for entry in entries:
        piece = piece_of(entry)
        digest.begin_file(piece.name, entry.size, piece.offset)
        missing_bytes = piece.length
        while missing_bytes:
            chunk = next(chunks)
            missing_bytes -= len(chunk)
            if isinstance(chunk, Unreadable):
                is_whole = False
            else:
                digest.update([chunk])
    return digest.take() if is_whole else None
