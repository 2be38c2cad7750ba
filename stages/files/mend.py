"""Mends the incremental files of relations that were truncated and grew again.

The server cuts such a file at its present size, not at the point of truncation, and leaves out the pages that
were added since and are still empty. The old pages would show through, and deleted rows would come back. So
every block from the true point on that the server did not send is listed here as a block of zeros.
"""

from collections.abc import Callable, Mapping
from functools import cached_property

import msgspec

from pgformats.checksums import Algorithm, new_checksum
from pgformats.incremental import Blocks, IncrementalDecoder, IncrementalHeader, encode_header
from pgformats.manifest import ManifestDecoder, ManifestEncoder
from pgformats.relations import PAGE_BYTES, SEGMENT_BLOCKS, RelationFork, is_incremental, parse_relation_path
from stages.files.pack import resized
from stages.files.sink import MANIFEST, Entry, FileSink, Filter

_ZERO_PAGE = memoryview(bytes(PAGE_BYTES))


class Mend(Filter):
    """`find_limits` is called once the backup has started, when the summaries are complete."""

    def __init__(
        self,
        onward: FileSink,
        find_limits: Callable[[], Mapping[RelationFork, int]],
        algorithm: Algorithm,
        encoder: ManifestEncoder,
    ) -> None:
        super().__init__(onward)
        self._find_limits = find_limits
        self._algorithm = algorithm
        self._encoder = encoder
        self._file: _Mending | None = None
        self._manifest: ManifestDecoder | None = None
        self._mended: dict[bytes, tuple[int, bytes]] = {}

    @cached_property
    def _limits(self) -> Mapping[RelationFork, int]:
        return self._find_limits()

    def open(self, entry: Entry) -> None:
        path = entry.manifest_path
        file = parse_relation_path(path) if is_incremental(path) else None
        if file and (limit := self._limits.get(file.relation)) is not None:
            first_block = max(0, limit - file.segment * SEGMENT_BLOCKS)
            self._file = _Mending(entry, first_block, self.onward, self._algorithm)
            return
        if entry.archive == MANIFEST and self._mended:
            self._manifest = ManifestDecoder()
        self.onward.open(entry)

    def write(self, pieces: list[memoryview]) -> None:
        if self._file:
            self._file.write(pieces)
        elif self._manifest:
            for file in self._manifest.feed(b"".join(pieces)):
                size, digest = self._mended.get(file.path, (file.size, file.digest))
                self.onward.write(
                    [memoryview(self._encoder.add(msgspec.structs.replace(file, size=size, digest=digest)))]
                )
        else:
            self.onward.write(pieces)

    def close(self) -> None:
        if self._file:
            self._mended[self._file.entry.manifest_path] = self._file.finish()
        elif self._manifest:
            self.onward.write([memoryview(self._encoder.finish(self._manifest.finish().wal_ranges))])
        self._file = self._manifest = None
        self.onward.close()


class _Mending:
    def __init__(self, entry: Entry, first_block: int, sink: FileSink, algorithm: Algorithm) -> None:
        self.entry = entry
        self._first_block = first_block
        self._sink = sink
        self._decoder = IncrementalDecoder(entry.size)
        self._checksum = new_checksum(algorithm)
        self._zero_blocks: list[int] = []
        """Those yet to be written, the next one last."""

    def write(self, pieces: list[memoryview]) -> None:
        for piece in pieces:
            for event in self._decoder.feed(piece):
                if isinstance(event, Blocks):
                    self._put_zeros(event.offset // PAGE_BYTES)
                    self._put(event.view)
                else:
                    self._begin(event)

    def finish(self) -> tuple[int, bytes]:
        """The new size and checksum."""
        self._put_zeros(SEGMENT_BLOCKS)
        return self.entry.size, self._checksum.digest()

    def _begin(self, sent: IncrementalHeader) -> None:
        lacking = set(range(self._first_block, sent.truncation_blocks)).difference(sent.blocks)
        self._zero_blocks = sorted(lacking, reverse=True)
        header = IncrementalHeader(sent.truncation_blocks, sorted([*sent.blocks, *lacking]))
        self.entry = resized(self.entry, header.file_bytes)
        self._sink.open(self.entry)
        self._put(memoryview(encode_header(header)))

    def _put_zeros(self, before_block: int) -> None:
        while self._zero_blocks and self._zero_blocks[-1] < before_block:
            self._zero_blocks.pop()
            self._put(_ZERO_PAGE)

    def _put(self, view: memoryview) -> None:
        self._checksum.update_all([view])
        self._sink.write([view])
