"""Reads a chain of backups from their stores. Several readers run side by side, and each takes the next free task."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from bbpipe.pgformats.tar import Kind
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.messages import Fact
from bbpipe.pipeline.reads import Piece, ReadSettings, Unreadable
from bbpipe.stages.chain import stack
from bbpipe.stages.news import BackupBegins, BackupPassed, TaskEnded
from bbpipe.stages.records import TurnBegins, TurnEnds
from bbpipe.stages.sink import FileSink
from bbpipe.stages.sources.stored.damage import Damage
from bbpipe.stages.sources.stored.intake import Intake
from bbpipe.stages.sources.stored.lead import Lead
from bbpipe.stages.sources.stored.read import Input
from bbpipe.stages.sources.stored.reading import Reading
from bbpipe.stages.sources.stored.tasks import Files, Members, Task

Chunks = Iterator[memoryview | Unreadable]
NumberedTask = tuple[int, Task]
FREE_COST = 32 << 20
"""A reader may always take another task while it has no more than this many bytes to unpack."""


class _Ready(Fact, frozen=True):
    """The target has written all that one reader gave it from the backups before that one."""

    reader: str
    backup: int

    @property
    def key(self) -> str:
        return self.reader


class _Done(Fact, frozen=True):
    """One reader has posted all its `Essentials`."""


@dataclass(kw_only=True)
class Backups(Input):
    """One reader's share of the chain, oldest backup first."""

    chain: list[Reading]
    readers: int
    settings: ReadSettings
    damage: Damage
    in_turns: bool
    """Whether the readers' files go into one archive, in the order of their tasks."""
    lead: Lead | None
    """Set for just one of the readers, which does the steps that are taken only once."""

    def give(self, sink: FileSink, intake: Intake) -> None:
        context = intake.context
        if self.lead:
            self.lead.announce(context)
        for number, reading in enumerate(self.chain):
            if number:
                self._await_writes(sink, number, context)
            sink.tell(BackupBegins(number))
            self._read_backup(reading, stack(reading.filters, sink, context), intake)
        context.post(_Done())
        if self.lead:
            context.wait_until(lambda: len(context.all(_Done)) == self.readers)
            self.lead.conclude(sink, context)

    def _await_writes(self, sink: FileSink, number: int, context: Context) -> None:
        """A patch must not overtake the file under it, which any reader may have written."""
        sink.flush()
        context.post(_Ready(context.name, number))
        context.wait_until(lambda: sum(each.backup >= number for each in context.all(_Ready)) == self.readers)

    def _read_backup(self, reading: Reading, sink: FileSink, intake: Intake) -> None:
        found, claims = partial(self.damage.found, reading.backup.store.location), reading.claim_tasks()
        for first in claims:
            claimed = deque([first])
            chunks = reading.backup.store.stream(
                self._pieces(reading, first[1], claimed, claims), self.settings, intake.context
            )
            while claimed:
                self._read_task(*claimed[0], _TaskReader(chunks, sink, intake, found))
                claimed.popleft()
            # This lets the stream close its files.
            deque(chunks, maxlen=0)
        sink.tell(BackupPassed())

    def _pieces(
        self, reading: Reading, first: Task, claimed: deque[NumberedTask], claims: Iterator[NumberedTask]
    ) -> Iterator[Piece]:
        """Those of the first task, and of further ones, which join `claimed`, for as long as that holds up nobody.

        Left to itself, the read-ahead of one reader could take all of a backup that is well compressed.
        """
        yield from first.pieces
        while claimed and not self.in_turns:
            fair_cost = max(FREE_COST, reading.unclaimed_cost() // (2 * self.readers))
            if self.readers > 1 and sum(task.cost for _, task in claimed) > fair_cost:
                return
            if not (claim := next(claims, None)):
                return
            claimed.append(claim)
            yield from claim[1].pieces

    def _read_task(self, number: int, task: Task, reader: "_TaskReader") -> None:
        if self.in_turns:
            reader.sink.turn(TurnBegins(number, continues_file=False))
        if isinstance(task, Files):
            reader.read_files(task)
        else:
            reader.read_members(task)
        reader.sink.tell(TaskEnded(task.key))
        if self.in_turns:
            reader.sink.turn(TurnEnds())


@dataclass
class _TaskReader:
    """`chunks` has the bytes of all the tasks, one after another."""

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
            self.found(f"{task.stored.file.name.decode()}: {finding}")

        chunks, compression = self._take(sum(piece.length for piece in task.pieces)), task.stored.compression
        self.intake.unpack(
            chunks, self.sink, found, archive=task.archive, compression=compression, is_span=task.is_span
        )
        # Whatever damage has left unread is not the next task's.
        for _ in chunks:
            pass

    def _take(self, size: int) -> Iterator[memoryview]:
        """The next so many bytes, with zeros in the place of those that cannot be read."""
        while size:
            chunk = next(self.chunks)
            if isinstance(chunk, Unreadable):
                self.found(chunk.cause)
                chunk = memoryview(bytes(chunk.length))
            size -= len(chunk)
            yield self.intake.count(chunk)
