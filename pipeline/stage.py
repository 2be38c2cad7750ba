"""The contract of a stage, and the graph that a planner builds from stages and rings."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field

from bbpipe.pipeline.context import Context
from bbpipe.pipeline.messages import Facts, Notice
from bbpipe.pipeline.ring import Ring


class Stage(ABC):
    """One step of a job. It is built in the supervisor from settled values, and then forked."""

    name: str

    def prepare(self, context: Context) -> None:  # noqa: B027
        """Connect, and check what can be known, changing nothing that lasts.

        All stages prepare at once, and their errors are reported together. A dry run ends here.
        """

    @abstractmethod
    def run(self, context: Context) -> None:
        """Do the work. Close the outboxes only on success; on failure, raise."""

    def undo(self, facts: Facts, tell: Callable[[Notice], None], *, keep_files: bool) -> None:  # noqa: B027
        """Remove what a failed run made. A run that was only spoiled keeps its files.

        This runs in the supervisor when all stages are gone, perhaps killed. So it knows only what was settled
        before the fork, what was posted, and what is in shared memory.
        """


@dataclass
class Graph:
    stages: list[Stage] = field(default_factory=list)
    rings: list[Ring] = field(default_factory=list)
    cpus: dict[str, frozenset[int]] = field(default_factory=dict)
    """Where the stages that are pinned may run."""

    def ring(self, name: str, slots: int, slot_bytes: int, record_bytes: int = 0) -> Ring:
        self.rings.append(Ring(name, slots, slot_bytes, record_bytes))
        return self.rings[-1]
