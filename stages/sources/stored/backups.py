"""Reads a chain of backups from their stores. Several readers run side by side, and each takes the next free task."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from msgspec.structs import replace

from bbpipe.contracts.directives import Roots, TurnBegins, TurnEnds
from bbpipe.contracts.news import BackupPassed, TaskEnded, Upcoming
from bbpipe.contracts.sink import FileSink, Filter
from bbpipe.pgformats.archives import Entry
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.messages import Fact
from bbpipe.pipeline.quantities import MIB
from bbpipe.pipeline.reads import Piece, ReadSettings
from bbpipe.repository.listing import Listing
from bbpipe.stages.sinks.chain import stack
from bbpipe.stages.sources.stored.hashed import Hashed, Sieve, piece_of
from bbpipe.stages.sources.stored.intake import Intake
from bbpipe.stages.sources.stored.lead import Lead
from bbpipe.stages.sources.stored.read import Input
from bbpipe.stages.sources.stored.reading import NumberedTask, Reading
from bbpipe.stages.sources.stored.task_reader import TaskReader
from bbpipe.stages.sources.stored.tasks import Files, Task

FREE_COST_BYTES = 32 << 20
"""A reader may always take another task while it has no more than this many bytes to unpack."""
FORETOLD_FILES, FORETOLD_BYTES = 256, 16 * MIB


class _Ready(Fact, frozen=True):
    """The target has written all that one reader gave it from the first `backups` backups that were read."""

    reader: str
    backups: int

    @property
    def key(self) -> str:
        return self.reader


class _Done(Fact, frozen=True):
    """One reader has posted all its `Essentials`."""


@dataclass(kw_only=True)
class Backups(Input):
    """One reader's share of the chain, newest backup first."""

    chain: list[Reading]
    readers: int
    settings: ReadSettings
    in_turns: bool
    """Whether the readers' files go into one archive, in the order of their tasks."""
    is_delta: bool
    lead: Lead | None
    """Set for just one of the readers, which does the steps that are taken only once."""

    def give(self, sink: FileSink, intake: Intake) -> None:
        context = intake.context
        if self.lead:
            self.lead.announce(context)
        for step, reading in enumerate(reversed(self.chain)):
            if step:
                self._await_writes(sink, step, context)
            self._read_backup(reading, stack(reading.filters, sink, context), intake)
        context.post(_Done())
        if self.lead:
            context.wait_until(lambda: len(context.all(_Done)) == self.readers)
            self.lead.conclude(sink, context)

    def _await_writes(self, sink: FileSink, backups: int, context: Context) -> None:
        """Wait until all that every reader has given is written, since older backups fill in the same files."""
        sink.flush()
        context.post(_Ready(context.name, backups))
        context.wait_until(lambda: sum(each.backups >= backups for each in context.all(_Ready)) == self.readers)

    def _read_backup(self, reading: Reading, sink: FileSink, intake: Intake) -> None:
        claims = reading.claim_tasks()
        if reading.sieve:
            self._read_hashed(reading, reading.sieve, sink, intake)
        if self.is_delta and reading.listing and not reading.backup.is_plain:
            sink = _Foretell(sink, intake.context, listing=reading.listing)
        for number, first in claims:
            claimed = deque([(number, first)])
            pieces = self._pieces(reading, first, claimed, claims)
            chunks = reading.backup.store.stream(pieces, self.settings, intake.context)
            while claimed:
                self._read_task(*claimed[0], TaskReader(chunks, sink, intake, reading.found))
                claimed.popleft()
            # This lets the stream close its files.
            deque(chunks, maxlen=0)
        sink.tell(BackupPassed())

    def _read_hashed(self, reading: Reading, sieve: Sieve, sink: FileSink, intake: Intake) -> None:
        """Hash the directory's files first, and then fetch the ranges in which they differ."""
        context, differing = intake.context, list[Hashed]()
        context.wait(Roots)
        for hashed, entries, is_spared in sieve.sift(context):
            if not is_spared:
                differing.append(hashed)
                continue
            for entry in entries:
                sink.open(replace(entry, is_held=True))
                sink.close()
            context.meter.add_payload_bytes(hashed.range.content_bytes)

        def pieces() -> Iterator[Piece]:
            for hashed in differing:
                sink.tell(Upcoming(list(map(piece_of, hashed.entries(sieve.listing, sieve.file_mode)))))
                yield from hashed.members.pieces

        reader = TaskReader(reading.backup.store.stream(pieces(), self.settings, context), sink, intake, reading.found)
        for hashed in differing:
            if hashed.range.is_slice:
                reader.read_slice(hashed, *hashed.entries(sieve.listing, sieve.file_mode))
            else:
                reader.read_members(hashed.members)
        deque(reader.chunks, maxlen=0)
        # Another reader's writer may be waiting for a file that this one has begun.
        sink.pause()

    def _pieces(
        self, reading: Reading, first: Task, claimed: deque[NumberedTask], claims: Iterator[NumberedTask]
    ) -> Iterator[Piece]:
        """Yield the pieces of the first task, and then claim further tasks, up to this reader's fair share.

        Each further task joins `claimed`. With no limit, one reader's read-ahead could take all of a backup that is
        well compressed.
        """
        yield from first.pieces
        while claimed and not self.in_turns:
            fair_cost = max(FREE_COST_BYTES, reading.unclaimed_cost() // (2 * self.readers))
            if self.readers > 1 and sum(task.cost for _, task in claimed) > fair_cost:
                return
            if not (claim := next(claims, None)):
                return
            claimed.append(claim)
            yield from claim[1].pieces

    def _read_task(self, number: int, task: Task, reader: TaskReader) -> None:
        if self.in_turns:
            reader.sink.turn(TurnBegins(number, continues_file=False))
        if isinstance(task, Files):
            if self.is_delta:
                reader.sink.tell(Upcoming(task.pieces))
            reader.read_files(task)
        else:
            reader.read_members(task)
        reader.sink.tell(TaskEnded(task.key))
        if self.in_turns:
            reader.sink.turn(TurnEnds())


class _Foretell(Filter):
    """Lets a delta read ahead the files that follow in the manifest, whose order an archive nearly always has."""

    def __init__(self, onward: FileSink, context: Context, *, listing: Listing) -> None:
        super().__init__(onward, context)
        self._listing = listing
        self._told: set[bytes] = set()

    def open(self, entry: Entry) -> None:
        if (path := entry.manifest_path) not in self._told and path in self._listing:
            pieces, total_bytes = [], 0
            for name, size in islice(self._listing.sizes(path), FORETOLD_FILES):
                pieces.append(Piece(name, 0, size))
                total_bytes += size
                if total_bytes >= FORETOLD_BYTES:
                    break
            self._told = {piece.name for piece in pieces}
            self.onward.tell(Upcoming(pieces))
        self.onward.open(entry)
