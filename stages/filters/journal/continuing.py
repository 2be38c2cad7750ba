"""The filter that patches the files that an earlier attempt, or a standby, has left."""

import os
from collections.abc import Container, Iterator, Mapping
from functools import cached_property, partial

from msgspec.structs import replace

from bbpipe.contracts.directives import Roots
from bbpipe.contracts.facts import BackupEnded, BackupStarted, ClusterInfo, Reused
from bbpipe.contracts.sink import FileSink, Filter, put_file
from bbpipe.pgformats.archives import MANIFEST, Entry
from bbpipe.pgformats.checksums import Algorithm
from bbpipe.pgformats.errors import shown
from bbpipe.pgformats.incremental import IncrementalHeader
from bbpipe.pgformats.label import LABEL_PATH, without_incremental_lines
from bbpipe.pgformats.layout import is_refreshed
from bbpipe.pgformats.lsn import WalPoint, format_lsn
from bbpipe.pgformats.manifest import ManifestEncoder, ManifestFile, ManifestRewriter, with_content
from bbpipe.pgformats.relations import PAGE_BYTES, is_incremental, parse_relation_path, whole_path
from bbpipe.pgformats.tar import Kind
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import DamageError, NotYetError, RedoError, TransientError, spell
from bbpipe.pipeline.path_map import PathMap
from bbpipe.repository.names import JOURNAL_NAME
from bbpipe.server.beside import Beside
from bbpipe.server.changed_blocks import Changes
from bbpipe.server.lineage.proof import require_same_postmaster
from bbpipe.server.summaries import announced_history, changes_at_start
from bbpipe.stages.filters.journal.others import is_other
from bbpipe.stages.filters.patch import Patch
from bbpipe.workdir.high_water import is_on
from bbpipe.workdir.journal_format import Dropped, State
from bbpipe.workdir.kept import KeptFile, KeptFiles
from bbpipe.workdir.read_back import read_back
from bbpipe.workdir.tree import RootPaths, entry_at, is_own, locate, walk
from bbpipe.workdir.workdir import Workdir


class Continuing(Filter):
    """Takes an incremental backup on the kept files, for a directory that has been cleared of all others.

    It passes on patches, whole files and removals that make the directory a full backup. `Journaling` comes after it.
    """

    def __init__(
        self,
        onward: FileSink,
        context: Context,
        *,
        workdir: Workdir,
        beside: Beside,
        algorithm: Algorithm,
        encodes_paths: bool,
        reads_back: bool,
    ) -> None:
        super().__init__(onward, context)
        self._journal = workdir.journal
        self._state = state = workdir.state
        self._beside = beside
        self._algorithm = algorithm
        self._encodes_paths = encodes_paths
        self._reads_back = reads_back
        self._reused = KeptFiles()
        self._wanted_whole: dict[bytes, str] = {}
        """The files that this pass cannot make right, and why."""
        self._seen = bytearray(state.kept.numbers)
        """By the number of each kept file: whether the backup has named it."""
        self._unseen_directories = set(map(os.path.dirname, state.kept))
        self._others: set[bytes] = set()
        """The files that have come, and are not PostgreSQL's own."""
        self._roots: RootPaths = {}
        self._label = bytearray()
        self._entry: Entry | None = None
        self._patch: Patch | None = None
        self._manifest: ManifestRewriter | None = None
        self._is_passing = False
        self._require_planned_server()

    def add(self, entry: Entry) -> None:
        self._unseen_directories.discard(entry.manifest_path)
        if entry.kind is Kind.LINK or self._takes(entry):
            self.onward.add(entry)

    def open(self, entry: Entry) -> None:
        path, self._entry = entry.manifest_path, entry
        self._patch, self._is_passing = None, False
        # Nothing may be added to the journal until the target has rewritten it, and has cleared the directory.
        self._roots = self._roots or self.context.wait(Roots).paths
        if entry.archive == MANIFEST:
            self._open_manifest(entry)
        elif self._state.kept and is_incremental(path):
            self._patch = Patch(entry, self.onward, partial(self._begin_patch, whole_path(path)))
        elif path != LABEL_PATH and self._takes(entry):
            if is_kept := path in self._state.kept:
                self._journal.append([Dropped(path)])
                self._see(path)
            if is_kept or (is_other(entry) and path != JOURNAL_NAME):
                self.onward.remove(entry)
            if is_other(entry):
                self._others.add(path)
            self._is_passing = True
            self.onward.open(entry)

    def write(self, pieces: list[memoryview]) -> None:
        assert self._entry
        if self._is_passing:
            self.onward.write(pieces)
        elif self._patch:
            self._patch.write(pieces)
        elif self._manifest:
            self.onward.write([memoryview(self._manifest.feed(b"".join(pieces)))])
        elif self._entry.manifest_path == LABEL_PATH:
            self._label.extend(b"".join(pieces))

    def close(self) -> None:
        entry = self._entry
        assert entry
        if self._is_passing:
            self.onward.close()
        elif self._patch:
            self._patch.close()
            if self._patch.size is not None:
                self._reused.add(KeptFile(whole_path(entry.manifest_path), self._patch.size))
        elif self._manifest:
            self.onward.write(
                [memoryview(self._manifest.finish(_standbys_own_files(self._state, self._roots, self._others)))]
            )
            self.onward.close()
            self._manifest = None
        elif entry.manifest_path == LABEL_PATH:
            put_file(self.onward, entry.archive, entry.path, self._full_label, entry.mode)

    def finish(self) -> None:
        ended, high_water = self.context.wait(BackupEnded), self._state.high_water
        if high_water and ended.lsn < high_water.lsn:
            raise NotYetError(
                f"the backup ends at {format_lsn(ended.lsn)}, "
                f"but the kept files are as new as {format_lsn(high_water.lsn)}",
                "the source is a standby that is behind; run CHECKPOINT on its primary, and run again",
            )
        self._remove_unseen()
        self._read_back()
        if self._wanted_whole:
            self._prepare_next_pass()
            path, cause = next(iter(self._wanted_whole.items()))
            raise RedoError(
                f"{len(self._wanted_whole):,} file(s) must come whole, such as {shown(path)}, {cause}", "run again"
            )
        self.context.post(Reused(len(self._reused), len(self._reused)))
        self.onward.finish()

    @property
    def _full_label(self) -> bytes:
        return without_incremental_lines(bytes(self._label))

    @cached_property
    def _changes(self) -> Changes:
        """What the server has changed since the baseline.

        This is read for the first patch, so it is also the last moment to check that the timeline is the one planned
        for.
        """
        assert self._state.baseline
        history = announced_history(self.context)
        if not all(is_on(history, each) for each in self._state.kept.high_waters if each):
            raise TransientError("the server has just left the timeline of the kept files", "run again")
        with self._beside.lock:
            return changes_at_start(self._beside.connection, self._state.baseline, self.context)

    def _require_planned_server(self) -> None:
        """Raise unless this is the server that the planner, on its own connection, checked the kept files against."""
        state = self._state
        if state.origin and self.context.wait(ClusterInfo).system_id != state.origin.system_id:
            hint = "name just one server"
            raise TransientError(f"{spell('source.dsn')} has just begun to lead to another cluster", hint)
        if state.kept and state.witness:
            self._beside.open(self.context)
            require_same_postmaster(self._beside.connection, state.witness.postmaster)

    def _open_manifest(self, entry: Entry) -> None:
        self._read_back()
        cluster = self.context.wait(ClusterInfo)
        encoder = ManifestEncoder(cluster.manifest_system_id, encode_paths=self._encodes_paths)
        self._manifest = ManifestRewriter(
            encoder, partial(_as_in_directory, self._state, self._full_label, self._reused)
        )
        self.onward.open(entry)

    def _see(self, path: bytes) -> None:
        self._seen[self._state.kept.number(path)] = 1

    def _is_unseen(self, path: bytes) -> bool:
        return path in self._state.kept and not self._seen[self._state.kept.number(path)]

    def _remove_unseen(self) -> None:
        """Remove the kept files, and their folders, that the backup has not named. They are gone from the source."""
        if self._seen.count(1) == len(self._state.kept):
            return
        gone = PathMap()
        for path, found in walk(self._roots):
            if found.is_dir(follow_symlinks=False):
                if path in self._unseen_directories:
                    gone[path] = Kind.DIRECTORY.value
            elif self._is_unseen(path):
                gone[path] = Kind.FILE.value
        for path, kind in gone.pairs():
            self.onward.remove(entry_at(self._roots, path, Kind(kind)))

    def _takes(self, entry: Entry) -> bool:
        """Whether to write the entry. In a refresh, the standby keeps its own configuration, certificates and logs."""
        return not self._state.has_own_configuration or is_refreshed(entry.manifest_path)

    def _read_back(self) -> None:
        """Check the pages of the reused files, if the job asks for it. That is done once, when all files have come."""
        if not self._reads_back:
            return
        self._reads_back = False
        self.onward.flush()
        has_page_checksums = self.context.wait(ClusterInfo).has_page_checksums
        unread, self._reused = self._reused, KeptFiles()
        for path, kept in unread.items():
            location = locate(self._roots, path)
            if read := read_back(kept, location, self._algorithm, self.context, has_page_checksums=has_page_checksums):
                self._reused.add(read)
            else:
                self._reused.add(kept)
                self._give_up(path, "which has a damaged page here")

    def _give_up(self, path: bytes, cause: str) -> None:
        """Stop keeping the file, so that the next pass gets it whole. `cause` follows its name in the message."""
        self._journal.append([Dropped(path)])
        self._wanted_whole[path] = cause

    def _prepare_next_pass(self) -> None:
        """Move the journal's baseline to this backup's start, so that these changes need not come again."""
        self.onward.flush()
        state, started = self._journal.read(), self.context.wait(BackupStarted)
        for path in filter(self._is_unseen, self._state.kept):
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
        if not (origin and origin.has_own_configuration) or origin.has_source_sizes:
            return False
        return not set(header.blocks).issuperset(range(kept.size // PAGE_BYTES, keep_blocks))

    def _begin_patch(self, path: bytes, header: IncrementalHeader) -> int | None:
        """Answers `Patch`: how many bytes the file keeps, or None if it is unchanged or must come whole."""
        kept, file = self._state.kept.get(path), parse_relation_path(path)
        if not (kept and file):
            raise DamageError(f"the server sent changes to {shown(path)}, which is not kept here", "run again")
        self._see(path)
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
            self._reused.add(kept)
            return None
        self._journal.append([Dropped(path)])
        # Cutting it first, and not as a part of the patch, lets any writer take any of its blocks.
        if keep_bytes < kept.size:
            self.onward.cut(entry_at(self._roots, path, Kind.FILE, keep_bytes))
        return size


def _as_in_directory(
    state: State, label: bytes, reused: Mapping[bytes, KeptFile], file: ManifestFile
) -> ManifestFile | None:
    """The manifest's entry for the file as it now lies in the directory, or None if the directory did not take it.

    An unchanged file gets the checksum that it had on arrival, and a patched or unknown one only its size.
    """
    path = whole_path(file.path)
    if state.has_own_configuration and not is_refreshed(path):
        return None
    if file.path == LABEL_PATH:
        return with_content(file, label)
    if kept := reused.get(path):
        return ManifestFile(kept.path, kept.size, kept.algorithm, kept.digest, file.modified)
    return file


def _standbys_own_files(state: State, roots: RootPaths, brought: Container[bytes]) -> Iterator[ManifestFile]:
    """Manifest entries for the configuration, certificates and logs that a refreshed standby has kept as its own."""
    if not state.has_own_configuration:
        return
    for path, entry in walk(roots):
        if not (is_own(state, path) or path in brought or path.startswith(JOURNAL_NAME)) and entry.is_file():
            yield ManifestFile(path, entry.stat().st_size, "none", b"")
