"""One backup of a chain, as its readers share it."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from bbpipe.pgformats.lsn import WalRange
from bbpipe.pipeline.caching import cached
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.memory import SharedCounter
from bbpipe.repository.backup import Backup
from bbpipe.repository.listing import Listing
from bbpipe.stages.sinks.chain import Link
from bbpipe.stages.sources.stored.chain.overlays import Overlays
from bbpipe.stages.sources.stored.damage import Damage
from bbpipe.stages.sources.stored.mapped_backup import MappedBackup
from bbpipe.stages.sources.stored.sections import TarSection
from bbpipe.stages.sources.stored.selection import Needs, Selection, Selector
from bbpipe.stages.sources.stored.tasks import Files, Task, divided_paths
from bbpipe.stages.sources.stored.unmapped import Members

ClaimedTask = Selection | Members | Files
NumberedTask = tuple[int, ClaimedTask]
"""A task's turn in the archives, and the task."""


@dataclass
class Reading:
    """One backup of the chain, and the work that it makes."""

    backup: Backup
    listing: Listing | None
    """None without a sound manifest, and for a backup of which only patches are read, by its map."""
    mapped: MappedBackup | None
    """None unless the backup has a map that can be used."""
    tasks: list[Task]
    findings: list[str]
    """The damage that planning came across."""
    wal_ranges: list[WalRange]
    """The WAL that the backup must hold."""
    damage: Damage
    filters: Sequence[Link] = ()
    """What this backup's files pass through, ahead of the reader's own chain."""
    paths_if_done: Callable[[bytes], list[bytes] | None] | None = None
    """Given a task's key, returns its files if an earlier run has finished it. Unset if no task was finished."""
    needs: Needs | None = None
    """It is set if the backup is combined with the rest of its chain, as in a restore."""

    def found(self, finding: str, hint: str | None = None) -> None:
        self.damage.found(self.backup.store.location, finding, hint)

    @property
    def divided_paths(self) -> list[bytes]:
        """The files that come in parts."""
        return divided_paths(self.mapped, self.tasks) if self.mapped else []


@dataclass
class Round:
    """Tasks of one backup, which the readers share. Each goes on to the next round when none is left to take."""

    reading: Reading
    tasks: list[Task]
    first_turn: int = 0
    is_awaited: bool = False
    """Whether later rounds need the patches that this one puts into the spool."""
    next_task: SharedCounter = field(default_factory=SharedCounter)

    def unclaimed_cost(self) -> int:
        return self._cost_before[-1] - self._cost_before[min(self.next_task.taken, len(self.tasks))]

    @cached
    def _cost_before(self) -> Sequence[int]:
        return array("q", accumulate((task.cost for task in self.tasks), initial=0))

    def claim_tasks(self, overlays: Overlays | None, context: Context) -> Iterator[NumberedTask]:
        """This reader's tasks, with their turns. Each is taken from the shared list only when it is asked for."""
        reading = self.reading
        selector = Selector(reading.mapped, reading.needs, overlays, context) if reading.mapped else None
        while (number := self.next_task.take()) < len(self.tasks):
            task = self.tasks[number]
            if isinstance(task, TarSection):
                assert selector
                yield self.first_turn + number, selector.select(task)
                continue
            done_paths = reading.paths_if_done(task.key) if reading.paths_if_done else None
            if done_paths is None:
                yield self.first_turn + number, task
            elif reading.listing:
                for path in filter(reading.listing.__contains__, done_paths):
                    reading.listing.see(path)
        if selector:
            selector.close()
