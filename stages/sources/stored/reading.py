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
from bbpipe.stages.sources.stored.damage import Damage
from bbpipe.stages.sources.stored.mapped_backup import MappedBackup
from bbpipe.stages.sources.stored.sections import TarSection
from bbpipe.stages.sources.stored.selection import Needs, Selection, Selector
from bbpipe.stages.sources.stored.tasks import Files, Task, divided_paths
from bbpipe.stages.sources.stored.unmapped import Members

ClaimedTask = Selection | Members | Files
NumberedTask = tuple[int, ClaimedTask]
"""A task's place in the list, which is also its turn in an archive, and the task."""


@dataclass
class Reading:
    """One backup of the chain, and the work that it makes."""

    backup: Backup
    listing: Listing | None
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
    """In a restore, what shows that parts of a section need not be read."""
    next_task: SharedCounter = field(default_factory=SharedCounter)

    def found(self, finding: str, hint: str | None = None) -> None:
        self.damage.found(self.backup.store.location, finding, hint)

    @property
    def divided_paths(self) -> list[bytes]:
        """The files that come in parts."""
        return divided_paths(self.mapped, self.tasks) if self.mapped else []

    def unclaimed_cost(self) -> int:
        return self._cost_before[-1] - self._cost_before[min(self.next_task.taken, len(self.tasks))]

    @cached
    def _cost_before(self) -> Sequence[int]:
        return array("q", accumulate((task.cost for task in self.tasks), initial=0))

    def claim_tasks(self, context: Context) -> Iterator[NumberedTask]:
        """This reader's tasks, with their numbers. Each is taken from the shared list only when it is asked for."""
        selector = Selector(self.mapped, self.needs, context) if self.mapped else None
        while (number := self.next_task.take()) < len(self.tasks):
            task = self.tasks[number]
            if isinstance(task, TarSection):
                assert selector
                yield number, selector.select(task)
                continue
            done_paths = self.paths_if_done(task.key) if self.paths_if_done else None
            if done_paths is None:
                yield number, task
            elif self.listing:
                for path in filter(self.listing.__contains__, done_paths):
                    self.listing.see(path)
        if selector:
            selector.close()
