"""Reads files from a live data directory into a sink, and lists them in a manifest."""

import errno
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, tee

import msgspec

from bbpipe.pgformats.archives import MAIN, MANIFEST, MANIFEST_NAME, UNKNOWN_SIZE, Entry, is_listed
from bbpipe.pgformats.changes import Changes
from bbpipe.pgformats.checksums import Algorithm, new_checksum
from bbpipe.pgformats.incremental import IncrementalHeader, encode_header, runs_of
from bbpipe.pgformats.lsn import WalRange
from bbpipe.pgformats.manifest import ManifestEncoder, ManifestFile, format_modified
from bbpipe.pgformats.relations import PAGE_BYTES, RelationFile, incremental_path, parse_relation_path
from bbpipe.pgformats.tar import Kind
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import RunError
from bbpipe.pipeline.read_ahead import BATCH_READS
from bbpipe.pipeline.reads import SLICE_BYTES, Piece, Unreadable
from bbpipe.pipeline.throttle import Throttle
from bbpipe.stages.sink import FileSink
from bbpipe.stages.sources.live.files import ClusterFiles
from bbpipe.stages.sources.live.pages import PageCheck
from bbpipe.stages.sources.live.walk import Found
from bbpipe.stages.spool import give_spooled, new_spool


class _Task(msgspec.Struct):
    entry: Entry
    source_path: bytes
    relation: RelationFile | None
    header: IncrementalHeader | None
    pieces: list[Piece]


def _block_pieces(path: bytes, blocks: Sequence[int]) -> Iterator[Piece]:
    """Adjacent blocks become one read. Short reads are grouped, so that each costs little more than its system call."""
    runs: list[tuple[int, int]] = []
    total = 0
    for first, end in runs_of(blocks):
        offset, length = first * PAGE_BYTES, (end - first) * PAGE_BYTES
        if runs and (total + length > SLICE_BYTES or len(runs) == BATCH_READS):
            yield Piece(path, runs[0][0], total, runs)
            runs, total = [], 0
        if length > SLICE_BYTES:
            yield Piece(path, offset, length)
        else:
            runs.append((offset, length))
            total += length
    if runs:
        yield Piece(path, runs[0][0], total, runs)


@dataclass(kw_only=True)
class Copier:
    """A file is taken at the size that it had when it was listed. Recovery repairs whatever changes later."""

    files: ClusterFiles
    count_bytes: int
    """The step in which progress is counted and the rate is limited."""
    sink: FileSink
    algorithm: Algorithm
    encoder: ManifestEncoder
    pages: PageCheck | None
    changes: Changes | None
    parent_paths: Container[bytes]
    throttle: Throttle
    context: Context

    def __post_init__(self) -> None:
        self._manifest = new_spool()

    def copy(self, found: Iterator[Found], *, must_stay: bool = False) -> None:
        """A file that has gone is left out, and one that has shrunk is filled up, unless the files `must_stay`."""
        ahead, tasks = tee(map(self._task, found))
        chunks = self.files.stream(chain.from_iterable(task.pieces for task in ahead), self.context)
        for task in tasks:
            if task.entry.kind is Kind.FILE:
                self._copy_file(task, chunks, must_stay)
            else:
                self.sink.add(task.entry)

    def put(self, path: bytes, content: bytes, mode: int, modified_seconds: float) -> None:
        self._open(entry := Entry(MAIN, Kind.FILE, path, len(content), mode, modified_seconds=modified_seconds))
        self._write(memoryview(content))
        self._close(entry)

    def put_manifest(self, wal_ranges: Sequence[WalRange], mode: int) -> None:
        self._manifest.write(self.encoder.finish(wal_ranges))
        give_spooled(self.sink, Entry(MANIFEST, Kind.FILE, MANIFEST_NAME, UNKNOWN_SIZE, mode), self._manifest)

    def _task(self, found: Found) -> _Task:
        status, size = found.status, found.status.st_size if found.kind is Kind.FILE else 0
        entry = Entry(
            found.archive, found.kind, found.path, size, status.st_mode & 0o777, modified_seconds=status.st_mtime
        )
        path = entry.manifest_path
        relation = parse_relation_path(path) if size else None
        header = self._header_for(path, relation, size) if relation else None
        if header is None:
            return _Task(entry, path, relation, None, [Piece(path, 0, size)])
        entry.path, entry.size = incremental_path(entry.path), header.file_bytes
        return _Task(entry, path, relation, header, list(_block_pieces(path, header.blocks)))

    def _header_for(self, path: bytes, file: RelationFile, size: int) -> IncrementalHeader | None:
        """None if the file is to be stored whole."""
        if not self.changes or size % PAGE_BYTES:
            return None
        if path not in self.parent_paths and incremental_path(path) not in self.parent_paths:
            return None
        return self.changes.to_read(file, size // PAGE_BYTES)

    def _copy_file(self, task: _Task, chunks: Iterator[memoryview | Unreadable], must_stay: bool) -> None:
        is_open = is_gone = False
        read_bytes = 0
        for piece in task.pieces:
            offset, end = piece.offset, piece.offset + piece.length
            while offset < end:
                chunk = next(chunks)
                if isinstance(chunk, Unreadable):
                    if must_stay or chunk.number not in (0, errno.ENOENT):
                        raise RunError(chunk.cause, "check the file, its device and the kernel log, then run again")
                    is_gone |= chunk.number == errno.ENOENT
                    chunk = memoryview(bytes(chunk.length))
                elif self.pages and task.relation and not offset % PAGE_BYTES:
                    self.pages.check_runs(
                        task.source_path, task.relation.segment, piece.runs or [(offset, len(chunk))], chunk
                    )
                offset += len(chunk)
                if not is_gone:
                    is_open = is_open or self._begin(task)
                    self._write(chunk)
                    read_bytes += len(chunk)
                if read_bytes >= self.count_bytes:
                    self._count(read_bytes)
                    read_bytes = 0
        self._count(read_bytes)
        if not is_gone and (is_open or self._begin(task)):
            self._close(task.entry)

    def _count(self, read_bytes: int) -> None:
        meter = self.context.meter
        meter.add_bytes(read_bytes)
        meter.add_source_bytes(read_bytes)
        meter.add_payload_bytes(read_bytes)
        self.throttle.pace(read_bytes)

    def _begin(self, task: _Task) -> bool:
        self._open(task.entry)
        if task.header:
            self._write(memoryview(encode_header(task.header)))
        return True

    def _open(self, entry: Entry) -> None:
        self._checksum = new_checksum(self.algorithm if is_listed(entry.path) else "none")
        self.sink.open(entry)

    def _write(self, view: memoryview) -> None:
        self._checksum.update_all(pieces := [view])
        self.sink.write(pieces)

    def _close(self, entry: Entry) -> None:
        self.sink.close()
        if is_listed(path := entry.manifest_path):
            modified = format_modified(entry.modified_seconds or 0)
            self._manifest.write(
                self.encoder.add(ManifestFile(path, entry.size, self.algorithm, self._checksum.digest(), modified))
            )
