"""One backup of a chain, as its readers share it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from bbpipe.pgformats.lsn import WalRange
from bbpipe.pipeline.memory import SharedCounter
from bbpipe.repository.backup import Backup
from bbpipe.repository.listing import Listing
from bbpipe.stages.chain import Link
from bbpipe.stages.sources.stored.tasks import Task


@dataclass
class Reading:
    """One backup of the chain, and the work that it makes."""

    backup: Backup
    listing: Listing | None
    tasks: list[Task]
    findings: list[str]
    """The damage that planning came across."""
    wal_ranges: list[WalRange]
    """The WAL that must be in it."""
    filters: Sequence[Link] = ()
    """What this backup's files pass through, ahead of the reader's own chain."""
    done_tasks: Mapping[bytes, list[bytes]] = field(default_factory=dict)
    """The tasks that an earlier run has finished, by key, with the files that each held."""
    next_task: SharedCounter = field(default_factory=SharedCounter)

    def claim_tasks(self) -> Iterator[Task]:
        """This reader's tasks. Each is taken from the shared list only when it is asked for."""
        while (number := self.next_task.take()) < len(self.tasks):
            task = self.tasks[number]
            if not (self.done_tasks and task.key in self.done_tasks):
                yield task
            elif self.listing:
                for path in filter(self.listing.__contains__, self.done_tasks[task.key]):
                    self.listing.see(path)
