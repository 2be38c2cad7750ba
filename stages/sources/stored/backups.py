"""Reads a chain of backups from their stores. Several readers run side by side, and each takes the next free task."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from bbpipe.contracts.directives import TurnBegins, TurnEnds
from bbpipe.contracts.news import BackupPassed, TaskEnded, Upcoming
from bbpipe.contracts.sink import FileSink, Filter
from bbpipe.pgformats.archives import Entry
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.messages import Fact
from bbpipe.pipeline.quantities import MIB
from bbpipe.pipeline.reads import Piece, ReadSettings
from bbpipe.repository.listing import Listing
from bbpipe.stages.sinks.chain import stack
from bbpipe.stages.sources.stored.chain.combination import Combination
from bbpipe.stages.sources.stored.chain.combine import Combine
from bbpipe.stages.sources.stored.chain.fetcher import FetchSettings, PatchFetcher
from bbpipe.stages.sources.stored.chain.overlays import Overlays
from bbpipe.stages.sources.stored.chain.result import Result
from bbpipe.stages.sources.stored.intake import Intake
from bbpipe.stages.sources.stored.lead import Lead
from bbpipe.stages.sources.stored.read import Input
from bbpipe.stages.sources.stored.reading import ClaimedTask, NumberedTask, Round
from bbpipe.stages.sources.stored.selection import Selection
from bbpipe.stages.sources.stored.task_reader import TaskReader
from bbpipe.stages.sources.stored.tasks import Files

FREE_COST_BYTES = 32 << 20
"""A reader may always take another task while it has no more than this many bytes to unpack."""
MAX_CLAIMED_PICKS = 2048
"""A reader takes no further task while it keeps notes of more members than this."""
MAX_LAID_BYTES = 2 << 30
"""Nor does it while its overlays cover more than this."""
FORETOLD_FILES, FORETOLD_BYTES = 256, 16 * MIB


class _Ready(Fact, frozen=True):
    """One reader has done its share of so many rounds."""

    reader: str
    rounds: int

    @property
    def key(self) -> str:
        return self.reader


class _Done(Fact, frozen=True):
    """One reader has posted all its `Essentials`."""


@dataclass(frozen=True, kw_only=True)
class Combining:
    """What the readers need to make one cluster of a chain."""

    combination: Combination
    result: Result
    fetch: FetchSettings


@dataclass(kw_only=True)
class Backups(Input):
    """One reader's share of the chain."""

    rounds: list[Round]
    readers: int
    settings: ReadSettings
    combining: Combining | None
    """None if the files are passed on as they are."""
    in_turns: bool
    """Whether the readers' files go into one archive, in the order of their tasks."""
    is_delta: bool
    lead: Lead | None
    """Set for just one of the readers, which does the steps that are taken only once."""

    def give(self, sink: FileSink, intake: Intake) -> None:
        context, combining = intake.context, self.combining
        if self.lead:
            self.lead.announce(context)
        overlays = Overlays(combining.combination, PatchFetcher(combining.fetch, intake)) if combining else None
        for number, each in enumerate(self.rounds, 1):
            onward = sink
            if combining and overlays and (needs := each.reading.needs):
                onward = Combine(
                    sink, context, overlays=overlays, result=combining.result, backup=needs.backup, kept=needs.kept
                )
            self._read_round(each, overlays, stack(each.reading.filters, onward, context), intake)
            if each.is_awaited:
                self._await_others(sink, number, context)
        if overlays:
            overlays.fetcher.close()
        context.post(_Done())
        if self.lead:
            context.wait_until(lambda: len(context.all(_Done)) == self.readers)
            self.lead.conclude(sink, context)

    def _await_others(self, sink: FileSink, rounds: int, context: Context) -> None:
        sink.pause()
        context.post(_Ready(context.name, rounds))
        context.wait_until(lambda: sum(each.rounds >= rounds for each in context.all(_Ready)) == self.readers)

    def _read_round(self, round_: Round, overlays: Overlays | None, sink: FileSink, intake: Intake) -> None:
        reading, claims = round_.reading, round_.claim_tasks(overlays, intake.context)
        if self.is_delta and reading.listing and not (reading.mapped or reading.backup.is_plain):
            sink = _Foretell(sink, intake.context, listing=reading.listing)
        for number, first in claims:
            claimed = deque([(number, first)])
            pieces = self._pieces(round_, first, claimed, claims)
            chunks = reading.backup.store.stream(pieces, self.settings, intake.context)
            while claimed:
                self._read_task(*claimed[0], TaskReader(chunks, sink, intake, reading.found))
                claimed.popleft()
            # This lets the stream close its files.
            deque(chunks, maxlen=0)
        sink.tell(BackupPassed())

    def _pieces(
        self, round_: Round, first: ClaimedTask, claimed: deque[NumberedTask], claims: Iterator[NumberedTask]
    ) -> Iterator[Piece | None]:
        """Yield the pieces of the first task, and then claim further tasks, up to this reader's fair share.

        Each further task joins `claimed`. With no limit, one reader's read-ahead could take all of a backup that is
        well compressed. At the limit, the stream gets None until a task is done, and so never runs dry.
        """
        yield from first.pieces
        while claimed and not self.in_turns:
            if self._has_enough(round_, [task for _, task in claimed]):
                yield None
            elif claim := next(claims, None):
                claimed.append(claim)
                yield from claim[1].pieces
            else:
                return

    def _has_enough(self, round_: Round, claimed: list[ClaimedTask]) -> bool:
        fair_cost = max(FREE_COST_BYTES, round_.unclaimed_cost() // (2 * self.readers))
        if self.readers > 1 and sum(task.cost for task in claimed) > fair_cost:
            return True
        selections = [task for task in claimed if isinstance(task, Selection)]
        if sum(task.laid_bytes for task in selections) > MAX_LAID_BYTES:
            return True
        return sum(len(task.picks) for task in selections) > MAX_CLAIMED_PICKS

    def _read_task(self, number: int, task: ClaimedTask, reader: TaskReader) -> None:
        sink = reader.sink
        if self.in_turns:
            sink.turn(TurnBegins(number))
        if isinstance(task, Selection):
            if self.is_delta:
                sink.tell(Upcoming([piece for pick in task.picks for piece in pick.own_pieces]))
            reader.read_section(task)
            if task.section.is_head:
                # Another reader's writer may be waiting for the file.
                sink.pause()
        elif isinstance(task, Files):
            if self.is_delta:
                sink.tell(Upcoming(task.pieces))
            reader.read_files(task)
            sink.tell(TaskEnded(task.key))
        else:
            reader.read_members(task)
            sink.tell(TaskEnded(task.key))
        if self.in_turns:
            sink.turn(TurnEnds())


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
