"""Turns the stored bytes of each kind of task into files."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from bbpipe.contracts.sink import FileSink
from bbpipe.pgformats.tar import Kind
from bbpipe.pipeline.reads import Unreadable
from bbpipe.stages.sources.stored.intake import Intake
from bbpipe.stages.sources.stored.section_reader import SectionReader
from bbpipe.stages.sources.stored.selection import Selection
from bbpipe.stages.sources.stored.tasks import Files
from bbpipe.stages.sources.stored.unmapped import Members

Chunks = Iterator[memoryview | Unreadable]


@dataclass
class TaskReader:
    """Gives the sink the files of one task after another. `chunks` has the stored bytes of all, in that order."""

    chunks: Chunks
    sink: FileSink
    intake: Intake
    found: Callable[[str], None]
    _rest: memoryview = field(default_factory=lambda: memoryview(b""), init=False)
    """What is left of the last chunk, which may reach over several frames."""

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
            chunks,
            self.sink,
            found,
            archive=task.archive,
            compression=compression,
            is_span=task.is_span,
            needs_map=task.needs_map,
        )
        # Whatever damage has left unread is not the next task's.
        for _ in chunks:
            pass

    def read_section(self, selection: Selection) -> None:
        SectionReader(selection, self.sink, self._take, self.intake.context.meter.add_payload_bytes).read()

    def _take(self, size: int) -> Iterator[memoryview]:
        """The next `size` bytes, with zeros in the place of those that cannot be read."""
        while size:
            if not self._rest:
                chunk = next(self.chunks)
                if isinstance(chunk, Unreadable):
                    self.found(chunk.cause)
                    chunk = memoryview(bytes(chunk.length))
                self._rest = self.intake.count(chunk)
            taken, self._rest = self._rest[:size], self._rest[size:]
            size -= len(taken)
            yield taken
