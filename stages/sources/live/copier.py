"""Reads the files of tasks into a sink, and checks their pages and sums their bytes on the way."""

import errno
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

import msgspec

from bbpipe.contracts.directives import TurnBegins, TurnEnds
from bbpipe.contracts.news import Upcoming
from bbpipe.contracts.sink import FileSink, write_summed
from bbpipe.pgformats.archives import is_listed
from bbpipe.pgformats.checksums import Algorithm, new_checksum
from bbpipe.pgformats.relations import PAGE_BYTES
from bbpipe.pgformats.tar import Kind
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import RunError
from bbpipe.pipeline.reads import Piece, Unreadable
from bbpipe.pipeline.throttle import Throttle
from bbpipe.stages.sources.live.files import FileReader, WholeFile
from bbpipe.stages.sources.live.pages import PageCheck
from bbpipe.stages.sources.live.pieces import Wanted, wanted_of
from bbpipe.stages.sources.live.work import Task, WorkList

TASKS_AHEAD = 16
"""The reader may look this far ahead for work. Tasks with nothing to read would otherwise pile up without end."""


class Given(msgspec.Struct, array_like=True, gc=False):
    """The size and the checksum of what the sink has been given of one file, in one task."""

    size: int
    digest: bytes


@dataclass(frozen=True, kw_only=True)
class CopySettings:
    """What the session's copier and those of the lanes share."""

    work: WorkList
    algorithm: Algorithm
    throttle: Throttle
    count_bytes: int
    """The step in which progress is counted and the rate is limited."""


class Copier:
    """Gives the files of tasks to a sink. It leaves out one that has gone, and pads one that has shrunk with zeros."""

    def __init__(
        self, settings: CopySettings, reader: FileReader, sink: FileSink, pages: PageCheck | None, context: Context
    ) -> None:
        self._settings = settings
        self._reader = reader
        self._sink = sink
        self._pages = pages
        self._context = context
        self._uncounted_bytes = 0

    def copy(self, tasks: Iterator[Task], *, in_turns: bool = False) -> Iterator[tuple[Task, list[Given | None]]]:
        """Yield each task once it is done, with None for each directory and each file that has gone."""
        self._tasks = tasks
        self._to_give: deque[tuple[Task, list[Wanted]]] = deque()
        self._to_read: deque[Piece] = deque()
        self._chunks: Iterator[memoryview | Unreadable] = iter(())
        while self._to_give or self._take_task():
            task, files = self._to_give[0]
            if in_turns:
                self._sink.turn(TurnBegins(task.number))
            results = [self._give(task, file) for file in files]
            if in_turns:
                self._sink.turn(TurnEnds())
            self._to_give.popleft()
            self._count()
            yield task, results
        assert next(self._chunks, None) is None

    def _take_task(self) -> bool:
        if task := next(self._tasks, None):
            files = [wanted_of(file, task.part, joins_runs=self._reader.joins_runs) for file in task.batch.files]
            self._to_give.append((task, files))
            pieces = [piece for file in files for piece in file.pieces]
            self._to_read.extend(pieces)
            self._sink.tell(Upcoming(pieces))
        return task is not None

    def _pieces(self) -> Iterator[Piece]:
        """What the reader is to read next. This takes further tasks as it runs ahead of the sink."""
        while self._to_read or (len(self._to_give) < TASKS_AHEAD and self._take_task()):
            if self._to_read:
                yield self._to_read.popleft()

    def _chunks_of(self, file: Wanted) -> Iterator[memoryview | Unreadable]:
        for piece in file.pieces:
            offset, end = piece.offset, piece.offset + piece.length
            while offset < end:
                while (chunk := next(self._chunks, None)) is None:
                    self._chunks = self._reader.stream(self._pieces(), checks_pages=self._pages is not None)
                if isinstance(chunk, Unreadable):
                    if chunk.errno not in (0, errno.ENOENT):
                        raise RunError(chunk.cause, "check the file, its device and the kernel log, then run again")
                elif self._pages and file.relation and not offset % PAGE_BYTES:
                    runs = piece.runs or [(offset, len(chunk))]
                    self._pages.check_runs(file.source_path, file.relation.segment, runs, chunk)
                offset += len(chunk)
                yield chunk

    def _give(self, task: Task, file: Wanted) -> Given | None:
        entry = file.entry
        if entry.kind is not Kind.FILE:
            self._sink.add(entry)
            return None
        chunks = self._chunks_of(file)
        chunk = next(chunks, None)
        is_gone = isinstance(chunk, Unreadable) and chunk.errno == errno.ENOENT
        if task.part:
            is_gone = self._settings.work.agree_on_absence(task.batch, is_gone)
        if is_gone:
            deque(chunks, maxlen=0)
            return None
        if chunk is not None and isinstance(file.pieces[0], WholeFile):
            chunk = _joined(chunk, chunks)
            entry.size = len(chunk)

        checksum = new_checksum(self._settings.algorithm if is_listed(file.source_path) else "none")
        self._sink.open(entry)
        if file.header:
            write_summed(self._sink, [memoryview(file.header)], checksum)
        while chunk is not None:
            view = memoryview(bytes(len(chunk))) if isinstance(chunk, Unreadable) else chunk
            write_summed(self._sink, [view], checksum)
            self._uncounted_bytes += len(chunk)
            if self._uncounted_bytes >= self._settings.count_bytes:
                self._count()
            chunk = next(chunks, None)
        self._sink.close()
        return Given(len(entry.part) if entry.part else entry.size, checksum.digest())

    def _count(self) -> None:
        count, self._uncounted_bytes, meter = self._uncounted_bytes, 0, self._context.meter
        spared_bytes = min(count, self._reader.spared_bytes)
        self._reader.spared_bytes -= spared_bytes
        meter.add_bytes(count)
        meter.add_source_bytes(count - spared_bytes)
        meter.add_payload_bytes(count)
        self._settings.throttle.pace(count - spared_bytes, self._context)


def _joined(first: memoryview | Unreadable, rest: Iterator[memoryview | Unreadable]) -> memoryview:
    """The content of a `WholeFile`, without the part of its piece that lies past the file's end."""
    content = bytearray()
    for chunk in chain([first], rest):
        if isinstance(chunk, memoryview):
            content += chunk
    return memoryview(content)
