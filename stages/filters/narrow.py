"""The filter that turns the full backup which a server sends into an incremental one, by comparing its pages."""

from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from bbpipe.contracts.facts import ClusterInfo
from bbpipe.contracts.sink import FileSink
from bbpipe.pgformats._native import tar_modified_seconds
from bbpipe.pgformats.archives import MAIN, Entry
from bbpipe.pgformats.checksums import Algorithm
from bbpipe.pgformats.incremental import IncrementalHeader, encode_header
from bbpipe.pgformats.label import LABEL_PATH, with_incremental_lines
from bbpipe.pgformats.lsn import WalPoint
from bbpipe.pgformats.relations import PAGE_BYTES, incremental_path
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.memory import private_memory
from bbpipe.pipeline.quantities import MIB
from bbpipe.repository.chain_hashes import KnownFile
from bbpipe.stages.comparing.audit import Audited
from bbpipe.stages.comparing.comparison import PageComparison, differing_pages
from bbpipe.stages.deferred.frame_spool import FrameSpool
from bbpipe.stages.filters.changing import ChangeFiles, FileChange
from bbpipe.stages.filters.pack import resized

STEP_BYTES = MIB // 2
"""So much is gathered and compared at a time. It is still in the CPU's cache when it is hashed."""
HELD_BYTES = 2 * MIB
"""A file's further pages that differ wait in a temporary file."""


class Narrow(ChangeFiles):
    def __init__(
        self,
        onward: FileSink,
        context: Context,
        *,
        comparison: PageComparison,
        parent_start: WalPoint,
        algorithm: Algorithm,
        encodes_paths: bool,
        encrypts: bool,
    ) -> None:
        super().__init__(onward, context, algorithm=algorithm, encodes_paths=encodes_paths)
        self.comparison = comparison
        self.audited = Audited()
        self.area = private_memory(STEP_BYTES)
        self.new_spool = partial(FrameSpool, "a file's changed pages", "1 GiB", encrypts=encrypts)
        self._parent_start = parent_start

    def change_of(self, entry: Entry) -> FileChange | None:
        if entry.path == LABEL_PATH and entry.archive == MAIN:
            major = self.context.wait(ClusterInfo).major
            return _Edit(entry, self, partial(with_incremental_lines, parent_start=self._parent_start, major=major))
        known = self.comparison.known(entry.manifest_path, entry.size)
        return _Narrowing(entry, self, known) if known else None

    def finish(self) -> None:
        if self.comparison.audit:
            self.audited.announce(self.context)
        self.onward.finish()


class _Edit(FileChange):
    def __init__(self, entry: Entry, owner: Narrow, edit: Callable[[bytes], bytes]) -> None:
        super().__init__(entry, owner.onward, owner.algorithm)
        self._edit = edit
        self._content = b""

    def write(self, pieces: list[memoryview]) -> None:
        self._content += b"".join(pieces)

    def finish(self) -> bool:
        content = self._edit(self._content)
        self.entry = resized(self.entry, len(content))
        self.sink.open(self.entry)
        self.put(memoryview(content))
        return True


class _Narrowing(FileChange):
    """An incremental file starts with the list of its blocks. So those wait until the last known page has come."""

    def __init__(self, entry: Entry, owner: Narrow, known: KnownFile) -> None:
        super().__init__(entry, owner.onward, owner.algorithm)
        self._owner = owner
        self._known = known
        self._compared_pages = self._filled_bytes = 0
        self._blocks: list[int] = []
        self._held = bytearray()
        self._spool: FrameSpool | None = None

    def write(self, pieces: list[memoryview]) -> None:
        area = self._owner.area
        for piece in pieces:
            while piece and (left_pages := self._known.pages - self._compared_pages):
                end = min(STEP_BYTES, left_pages * PAGE_BYTES)
                part = piece[: end - self._filled_bytes]
                area[self._filled_bytes : self._filled_bytes + len(part)] = part
                piece, self._filled_bytes = piece[len(part) :], self._filled_bytes + len(part)
                if self._filled_bytes == end:
                    self._compare(area[:end])
            if piece:
                self.put(piece)

    def finish(self) -> bool:
        return True

    def _compare(self, view: memoryview) -> None:
        owner, comparison, first = self._owner, self._owner.comparison, self._compared_pages
        self._compared_pages, self._filled_bytes = first + len(view) // PAGE_BYTES, 0
        hashes = comparison.chain.hashes(self._known, range(first, self._compared_pages))
        differing = differing_pages(view, first, hashes, comparison.chain.seed)
        if comparison.audit:
            owner.audited = owner.audited.joined(comparison.examine(self.entry.manifest_path, self._known, differing))
        for page in differing:
            self._blocks.append(page.block)
            self._held += view[(page.block - first) * PAGE_BYTES :][:PAGE_BYTES]
        if self._compared_pages == self._known.pages:
            self._begin()
        elif len(self._held) >= HELD_BYTES:
            self._spool = self._spool or owner.new_spool()
            self._spool.append(memoryview(self._held))
            self._held = bytearray()

    def _begin(self) -> None:
        pages = self.entry.size // PAGE_BYTES
        if len(self._blocks) == self._known.pages:
            self.sink.open(self.entry)
        else:
            header = IncrementalHeader(pages, [*self._blocks, *range(self._known.pages, pages)])
            path, seconds = incremental_path(self.entry.path), tar_modified_seconds(self.entry.header)
            self.entry = replace(self.entry, path=path, size=header.file_bytes, header=b"", modified_seconds=seconds)
            self.sink.open(self.entry)
            self.put(memoryview(encode_header(header)))
        if self._spool:
            for frame in self._spool.frames():
                self.put(frame)
            self._spool.close()
        self.put(memoryview(self._held))
