"""A backup of a chain, as a source of single pages. Its incremental files are called *patches* here."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Sequence

import msgspec

from bbpipe.formats.map.reader import MappedFrame, MappedMember
from bbpipe.formats.map.tables import HASH_BYTES
from bbpipe.pgformats.errors import FormatError, shown
from bbpipe.pgformats.incremental import IncrementalHeader, decode_unpadded_header
from bbpipe.pgformats.relations import PAGE_BYTES
from bbpipe.pipeline._native import array_hashes, differing_runs
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import RunError
from bbpipe.repository.files.archived import unpack_frame
from bbpipe.repository.location import Location
from bbpipe.stages.filters.pack import PATCH_FRAME_BYTES
from bbpipe.stages.sources.stored.chain.contents import Contents
from bbpipe.stages.sources.stored.mapped_backup import MappedBackup


class StoredPatch(msgspec.Struct, frozen=True, eq=False):
    layer: "Layer"
    member: MappedMember
    header: IncrementalHeader

    @classmethod
    def of(cls, layer: "Layer", member: MappedMember, header: IncrementalHeader) -> "StoredPatch":
        """As an array, the block numbers take a ninth of the memory."""
        return cls(layer, member, IncrementalHeader(header.truncation_blocks, array("I", header.blocks)))

    @property
    def blocks_offset(self) -> int:
        """Where its first block lies in the layer's tar."""
        return self.member.content_offset + self.header.header_bytes

    @property
    def name(self) -> str:
        return shown(self.member.entry().manifest_path)


class Layer(ABC):
    """Damage raises FormatError. `read` and `hashes` may be called from any thread."""

    seed: int | None = None
    """The seed of the pages' hashes, if there are any."""
    is_source = True
    """False if `read` fetches nothing from the backup's store."""

    def __init__(self, contents: Contents, found: Callable[[str], None]) -> None:
        self.contents = contents
        self.found = found

    @abstractmethod
    def patch(self, number: int, path: bytes) -> StoredPatch:
        """The patch with that number in `contents`. `path` is its name in a manifest."""

    @abstractmethod
    def frames(self, patch: StoredPatch, start: int, stop: int) -> Sequence[MappedFrame]:
        """The frames that hold this stretch of the tar, which lies among the patch's blocks."""

    @abstractmethod
    def read(self, archive: int, offset: int, length: int) -> memoryview:
        """Stored bytes."""

    @abstractmethod
    def unpack(self, archive: int, frame: MappedFrame, stored: memoryview) -> memoryview: ...

    def hashes(self, patch: StoredPatch, indexes: range, context: Context) -> bytes:
        """Those of the patch's blocks with these places in its header's list. Empty if `unpack` checks the pages."""
        return b""

    def check(self, patch: StoredPatch, indexes: range, pages: memoryview, hashes: bytes) -> None:
        if self.seed is not None and (actual := array_hashes(pages, len(indexes), self.seed)) != hashes:
            index = indexes.start + differing_runs(hashes, actual, HASH_BYTES)[0][0] // HASH_BYTES
            page = patch.header.header_bytes // PAGE_BYTES + index
            raise FormatError(f"page {page} does not match its hash in the map")


class MappedLayer(Layer):
    """A backup whose map has hashes, and so can be read where it lies."""

    def __init__(self, contents: Contents, source: MappedBackup) -> None:
        super().__init__(contents, source.found)
        self._source = source
        self._archives = source.backup.archives
        self.seed = source.map.seed

    def patch(self, number: int, path: bytes) -> StoredPatch:
        offset = self.contents.offsets[number]
        [member] = self._source.map.members(self.contents.archives[number], offset, offset + 1)
        return StoredPatch.of(self, member, decode_unpadded_header(member.detail, member.size))

    def frames(self, patch: StoredPatch, start: int, stop: int) -> Sequence[MappedFrame]:
        archive, backup_map = patch.member.archive, self._source.map
        if self._archives[archive].compression:
            return list(backup_map.frames(archive, start, stop))
        starts = range(start, stop, PATCH_FRAME_BYTES)
        return [frame for at in starts for frame in backup_map.frames(archive, at, min(stop, at + PATCH_FRAME_BYTES))]

    def read(self, archive: int, offset: int, length: int) -> memoryview:
        file = self._archives[archive].file
        try:
            views = list(map(file.store.read_bulk, file.pieces(offset, length)))
        except RunError as error:
            # As for any other reader, what a disk cannot give is damage, but a store's failure is not.
            if Location(file.store.location).is_remote:
                raise
            raise FormatError(error.message) from None
        stored = views[0] if len(views) == 1 else memoryview(b"".join(views))
        if len(stored) < length:
            raise FormatError(f"{file.name} has become shorter")
        return stored

    def unpack(self, archive: int, frame: MappedFrame, stored: memoryview) -> memoryview:
        compression = self._archives[archive].compression
        return memoryview(unpack_frame(compression, stored, frame)) if compression else stored

    def hashes(self, patch: StoredPatch, indexes: range, context: Context) -> bytes:
        start = patch.header.header_bytes + indexes.start * PAGE_BYTES
        return self._source.hashes(patch.member, range(start, start + len(indexes) * PAGE_BYTES), context)
