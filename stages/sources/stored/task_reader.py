"""Turns the stored bytes of each kind of task into files."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from bbpipe.contracts.sink import FileSink
from bbpipe.formats.compression import Decompressor
from bbpipe.formats.frames import Compression
from bbpipe.formats.ranges import RangeHash
from bbpipe.pgformats.archives import Entry
from bbpipe.pgformats.errors import FormatError, shown
from bbpipe.pgformats.tar import BLOCK_BYTES, Kind
from bbpipe.pipeline.reads import Unreadable
from bbpipe.stages.sources.stored.hashed import Hashed, piece_of
from bbpipe.stages.sources.stored.intake import Intake
from bbpipe.stages.sources.stored.tasks import Files, Members

Chunks = Iterator[memoryview | Unreadable]


@dataclass
class TaskReader:
    """Gives the sink the files of one task after another. `chunks` has the stored bytes of all, in that order."""

    chunks: Chunks
    sink: FileSink
    intake: Intake
    found: Callable[[str], None]

    def read_files(self, task: Files) -> None:
        for entry in task.entries:
            if entry.kind is not Kind.FILE:
                self.sink.add(entry)
                continue
            self.sink.open(entry)
            for chunk in self._take(entry.size):
                self.sink.write([chunk])
            self.intake.context.meter.add_payload_bytes(entry.size)
            self.sink.close()

    def read_members(self, task: Members) -> None:
        def found(finding: str) -> None:
            self.found(f"{task.stored.file.name}: {finding}")

        chunks, compression = self._take(sum(piece.length for piece in task.pieces)), task.stored.compression
        self.intake.unpack(
            chunks, self.sink, found, archive=task.archive, compression=compression, is_span=task.is_span
        )
        # Whatever damage has left unread is not the next task's.
        for _ in chunks:
            pass

    def read_slice(self, task: Hashed, entry: Entry) -> None:
        """Give the sink a part of a file, checked by its range's hash, since the manifest sums only whole files."""
        piece, digest, members = piece_of(entry), RangeHash(), task.members
        digest.begin_file(piece.name, entry.size, piece.offset)
        start = 0 if piece.offset else BLOCK_BYTES
        position, end = 0, start + piece.length
        self.sink.open(entry)
        try:
            for view in _decompressed(self._take(task.range.stored_bytes), members.stored.compression):
                content = view[max(0, start - position) : max(0, end - position)]
                position += len(view)
                digest.update([content])
                self.sink.write([content])
            if position != end or digest.take() != task.range.digest:
                raise FormatError("the data does not match its hash in the manifest")
        except FormatError as error:
            self.found(f"{members.stored.file.name}: {error}, in {shown(piece.name)}")
        self.intake.context.meter.add_payload_bytes(piece.length)
        self.sink.close()

    def _take(self, size: int) -> Iterator[memoryview]:
        """The next `size` bytes, with zeros in the place of those that cannot be read."""
        while size:
            chunk = next(self.chunks)
            if isinstance(chunk, Unreadable):
                self.found(chunk.cause)
                chunk = memoryview(bytes(chunk.length))
            size -= len(chunk)
            yield self.intake.count(chunk)


def _decompressed(chunks: Iterator[memoryview], compression: Compression | None) -> Iterator[memoryview]:
    if not compression:
        yield from chunks
        return
    decompressor = Decompressor(compression, span=True)
    for chunk in chunks:
        yield from (memoryview(output) for output in decompressor.feed(chunk))
    decompressor.finish()
