"""Checks the incremental files that a server sends against the WAL summaries, and mends what can be.

The server cuts a file that was truncated and grew again at its present size, and leaves out the pages that were
added since and are still empty. The old pages would show through, and deleted rows would come back. So those
are listed here as blocks of zeros. A changed block that the server has left out cannot be mended.
"""

from collections.abc import Callable
from functools import cached_property

from bbpipe.contracts.sink import FileSink
from bbpipe.pgformats.archives import Entry
from bbpipe.pgformats.checksums import Algorithm
from bbpipe.pgformats.errors import shown
from bbpipe.pgformats.incremental import Blocks, IncrementalDecoder, IncrementalHeader, encode_header
from bbpipe.pgformats.lsn import WalPoint
from bbpipe.pgformats.relations import PAGE_BYTES, SEGMENT_BLOCKS, is_incremental, parse_relation_path, whole_path
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import RedoError
from bbpipe.server.beside import Beside
from bbpipe.server.changed_blocks import Changes
from bbpipe.server.lineage.proof import require_same_postmaster
from bbpipe.server.summaries import changes_at_start
from bbpipe.stages.filters.changing import ChangeFiles, FileChange
from bbpipe.stages.filters.pack import resized

_ZERO_PAGE = memoryview(bytes(PAGE_BYTES))


class Mend(ChangeFiles):
    """Takes an incremental backup since `baseline`, and passes it on with its files and its manifest mended.

    It refuses any server but the `postmaster` that the planner judged. Without `may_change`, the files are stored as
    the server sent them, so one that needs mending fails the attempt.
    """

    def __init__(
        self,
        onward: FileSink,
        context: Context,
        *,
        beside: Beside,
        baseline: WalPoint,
        postmaster: str | None,
        algorithm: Algorithm,
        encodes_paths: bool,
        may_change: bool,
    ) -> None:
        super().__init__(onward, context, algorithm=algorithm, encodes_paths=encodes_paths)
        beside.open(context)
        require_same_postmaster(beside.connection, postmaster)
        self._beside = beside
        self._baseline = baseline
        self._may_change = may_change

    @cached_property
    def _changes(self) -> Changes:
        """The changes since the baseline. The summaries have them all only once the backup has started."""
        return changes_at_start(self._beside.connection, self._baseline, self.context)

    def change_of(self, entry: Entry) -> FileChange | None:
        if not is_incremental(entry.manifest_path):
            return None
        return _Mending(entry, self.onward, self.algorithm, self._zero_blocks, may_change=self._may_change)

    def _zero_blocks(self, path: bytes, sent: IncrementalHeader) -> list[int]:
        """The blocks of zeros to add to an incremental file. Raises RedoError if the file cannot be mended."""
        file = parse_relation_path(path)
        assert file
        if self._changes.is_complete(file, sent):
            zero_blocks = self._changes.zero_blocks(file, sent)
            if self._may_change or not zero_blocks:
                return zero_blocks
        raise RedoError(
            f"the server has left out blocks of {shown(whole_path(path))}, which was truncated just before the backup",
            "run again, and that file will be asked for whole",
        )


class _Mending(FileChange):
    """One incremental file on its way. Unless it is changed, it keeps the checksum that the server gave it."""

    def __init__(
        self,
        entry: Entry,
        sink: FileSink,
        algorithm: Algorithm,
        find_zero_blocks: Callable[[bytes, IncrementalHeader], list[int]],
        *,
        may_change: bool,
    ) -> None:
        super().__init__(entry, sink, algorithm)
        self._find_zero_blocks = find_zero_blocks
        self._may_change = may_change
        self._decoder = IncrementalDecoder(entry.size)
        self._is_passing = False
        self._zero_blocks: list[int] = []
        """The blocks of zeros that are yet to be written, with the next one last."""

    def write(self, pieces: list[memoryview]) -> None:
        for number, piece in enumerate(pieces):
            if self._is_passing:
                self.sink.write(pieces[number:])
                return
            for event in self._decoder.feed(piece):
                if isinstance(event, Blocks):
                    self._put_zeros(event.offset // PAGE_BYTES)
                    self.put(event.view)
                else:
                    self._begin(event)

    def finish(self) -> bool:
        self._put_zeros(SEGMENT_BLOCKS)
        return self._may_change and not self._is_passing

    def _begin(self, sent: IncrementalHeader) -> None:
        zero_blocks = self._find_zero_blocks(self.entry.manifest_path, sent)
        self._zero_blocks = zero_blocks[::-1]
        mended = IncrementalHeader(sent.truncation_blocks, sorted([*sent.blocks, *zero_blocks]))
        header = encode_header(mended)
        # A length past the segment's end is written anew too, since pg_combinebackup refuses it.
        self._is_passing = header == self._decoder.header_as_sent
        if not self._is_passing:
            self.entry = resized(self.entry, mended.file_bytes)
        self.sink.open(self.entry)
        self.put(memoryview(header))

    def _put_zeros(self, before_block: int) -> None:
        while self._zero_blocks and self._zero_blocks[-1] < before_block:
            self._zero_blocks.pop()
            self.put(_ZERO_PAGE)
