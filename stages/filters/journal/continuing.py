"""The sink that patches the files that an earlier attempt, or a standby, has left."""

import os
from contextlib import suppress
from functools import cached_property, partial

from msgspec.structs import replace

from bbpipe.pgformats.archives import MANIFEST, Entry
from bbpipe.pgformats.changes import Changes
from bbpipe.pgformats.checksums import Algorithm
from bbpipe.pgformats.errors import shown
from bbpipe.pgformats.incremental import IncrementalHeader
from bbpipe.pgformats.label import LABEL_PATH, without_incremental_lines
from bbpipe.pgformats.layout import is_postgres_path
from bbpipe.pgformats.lsn import WalPoint, format_lsn
from bbpipe.pgformats.relations import PAGE_BYTES, is_incremental, parse_relation_path, whole_path
from bbpipe.pgformats.tar import Kind
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import DamageError, NotYetError, RedoError, TransientError
from bbpipe.repository.names import JOURNAL_NAME
from bbpipe.stages.facts import BackupEnded, BackupStarted, ClusterInfo, Reused
from bbpipe.stages.filters.journal.cloning import Journaling
from bbpipe.stages.filters.journal.manifest import ManifestRewrite
from bbpipe.stages.filters.patch import Patch
from bbpipe.stages.records import Roots
from bbpipe.stages.server.beside import Beside
from bbpipe.stages.server.lineage.proof import require_same_run
from bbpipe.stages.server.summaries import changes_at_start
from bbpipe.stages.sink import FileSink, put_file
from bbpipe.stages.workdir.high_water import is_on
from bbpipe.stages.workdir.journal import Journal
from bbpipe.stages.workdir.read_back import read_back
from bbpipe.stages.workdir.records import Dropped, KeptFile, State
from bbpipe.stages.workdir.tree import locate, sweep


class Continuing(Journaling):
    """For a directory that has been cleared of all but the kept files. What comes is an incremental on those."""

    def __init__(
        self,
        journal: Journal,
        state: State,
        beside: Beside,
        algorithm: Algorithm,
        onward: FileSink,
        context: Context,
        rewrite: ManifestRewrite,
        *,
        reads_back: bool,
    ) -> None:
        super().__init__(journal, state, beside, algorithm, onward, context)
        self._reads_back = reads_back
        self._reused: dict[bytes, KeptFile] = {}
        self._wanted_whole: dict[bytes, str] = {}
        """The files that this pass cannot make right, and why."""
        self._rewrite = rewrite
        self._unseen = set(state.kept)
        self._unseen_directories = set(map(os.path.dirname, state.kept))
        self._label = bytearray()
        self._patch: Patch | None = None
        self._is_passing = False
        if state.kept and state.witness and self._connection:
            require_same_run(self._connection, state.witness.postmaster)

    def add(self, entry: Entry) -> None:
        self._unseen_directories.discard(entry.manifest_path)
        if entry.kind is Kind.LINK or self._takes(entry):
            super().add(entry)

    def open(self, entry: Entry) -> None:
        path, self._entry = entry.manifest_path, entry
        self._patch, self._is_passing, roots = None, False, self._roots
        if entry.archive == MANIFEST:
            self._read_back()
            self._rewrite.open(entry, roots, self._reused)
        elif self._state.kept and is_incremental(path):
            self._patch = Patch(entry, self.onward, partial(self._begin_patch, whole_path(path)))
        elif path != LABEL_PATH and self._takes(entry):
            if path in self._state.kept:
                self._journal.append([Dropped(path)])
            if path in self._state.kept or not (is_postgres_path(path) or path == JOURNAL_NAME):
                with suppress(FileNotFoundError):
                    os.unlink(locate(roots, path))
            self._unseen.discard(path)
            self._is_passing = True
            super().open(entry)

    def write(self, pieces: list[memoryview]) -> None:
        assert self._entry
        if self._is_passing:
            self.onward.write(pieces)
        elif self._patch:
            self._patch.write(pieces)
        elif self._entry.archive == MANIFEST:
            self._rewrite.write(pieces)
        elif self._entry.manifest_path == LABEL_PATH:
            self._label.extend(b"".join(pieces))

    def close(self) -> None:
        entry = self._entry
        assert entry
        if self._is_passing:
            super().close()
        elif self._patch:
            self._patch.close()
            if self._patch.size is not None:
                patched = KeptFile(whole_path(entry.manifest_path), self._patch.size)
                self._reused[patched.path] = patched
                self._keep(patched)
        elif entry.archive == MANIFEST:
            self._rewrite.close()
        elif entry.manifest_path == LABEL_PATH:
            self._rewrite.label = without_incremental_lines(bytes(self._label))
            put_file(self.onward, entry.archive, entry.path, self._rewrite.label, entry.mode)

    def finish(self) -> None:
        ended, high_water = self._context.wait(BackupEnded), self._oldest_high_water
        if high_water and ended.lsn < high_water.lsn:
            raise NotYetError(
                f"the backup ends at {format_lsn(ended.lsn)}, "
                f"but the kept files are as new as {format_lsn(high_water.lsn)}",
                "the source is a standby that is behind; run CHECKPOINT on its primary, and run again",
            )

        def is_gone(path: bytes, entry: os.DirEntry[bytes]) -> bool:
            if entry.is_dir(follow_symlinks=False):
                return path in self._unseen_directories
            return path in self._unseen

        if self._unseen:
            sweep(self._roots, is_gone)
        self._read_back()
        if self._wanted_whole:
            self._prepare_next_pass()
            path, cause = next(iter(self._wanted_whole.items()))
            raise RedoError(
                f"{len(self._wanted_whole):,} file(s) must come whole, such as {shown(path)}, {cause}", "run again"
            )
        self._context.post(Reused(len(self._reused), len(self._reused)))
        super().finish()

    @cached_property
    def _roots(self) -> dict[int, bytes]:
        return self._context.wait(Roots).paths

    @cached_property
    def _changes(self) -> Changes:
        """This comes before the first patch, so it also checks that the server is still the one planned for."""
        assert self._connection and self._state.baseline
        if not all(is_on(self._history, each) for each in set(self._state.high_waters.values()) if each):
            raise TransientError("the server has just left the timeline of the kept files", "run again")
        with self._asking:
            return changes_at_start(self._connection, self._state.baseline, self._context)

    def _takes(self, entry: Entry) -> bool:
        """A standby that is being refreshed keeps its own configuration, certificates and logs."""
        return not self._state.is_refresh or is_postgres_path(entry.manifest_path)

    def _read_back(self) -> None:
        """Once, when all files have come."""
        if not self._reads_back:
            return
        self._reads_back = False
        self._keeper.flush()
        has_page_checksums = self._context.wait(ClusterInfo).has_page_checksums
        for path, kept in list(self._reused.items()):
            location = locate(self._roots, path)
            if read := read_back(kept, location, self._algorithm, self._context, has_page_checksums=has_page_checksums):
                self._reused[path] = read
            else:
                self._give_up(path, "which has a damaged page here")

    def _give_up(self, path: bytes, cause: str) -> None:
        self._journal.append([Dropped(path)])
        self._wanted_whole[path] = cause

    def _prepare_next_pass(self) -> None:
        """All that is still kept is now as new as this backup's start, so its changes need not come again."""
        self._keeper.flush()
        state, started = self._journal.read(), self._context.wait(BackupStarted)
        for path in self._unseen:
            state.apply(Dropped(path))
        assert state.origin
        state.origin = replace(state.origin, has_source_sizes=True)
        state.baseline = WalPoint(started.timeline, started.lsn)
        self._journal.write(state)

    def _lacks_pages(self, kept: KeptFile, header: IncrementalHeader, keep_blocks: int) -> bool:
        """Whether the file would have to be filled up with pages that nothing vouches for.

        A server adds empty pages without logging them, so a file that came from it at this size lacks only zeros.
        But a standby's own file may have been cut.
        """
        origin = self._state.origin
        if not (origin and origin.is_refresh) or origin.has_source_sizes:
            return False
        return not set(header.blocks).issuperset(range(kept.size // PAGE_BYTES, keep_blocks))

    def _begin_patch(self, path: bytes, header: IncrementalHeader) -> int | None:
        kept, file = self._state.kept.get(path), parse_relation_path(path)
        if not (kept and file):
            raise DamageError(f"the server sent changes to {shown(path)}, which is not kept here", "run again")
        self._unseen.discard(path)
        if not self._changes.is_complete(file, header):
            self._give_up(path, "of which the server has left out changed blocks")
            return None
        keep_blocks = min(self._changes.surviving_blocks(file), header.truncation_blocks)
        if self._lacks_pages(kept, header, keep_blocks):
            self._give_up(path, "which is shorter here than on the source")
            return None
        keep_bytes = keep_blocks * PAGE_BYTES
        size = header.result_blocks * PAGE_BYTES
        if not header.blocks and keep_bytes == size == kept.size:
            self._reused[path] = kept
            return None
        self._journal.append([Dropped(path)])
        # Cutting it here, not in a writer, lets any writer take any of its blocks.
        if keep_bytes < kept.size:
            os.truncate(locate(self._roots, path), keep_bytes)
        return size
