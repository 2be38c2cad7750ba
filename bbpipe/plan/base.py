"""What the planners of sources and of targets share.

A target's module has `plan_target(plan) -> Target`, and a source's has `plan_source(plan, target) -> None`.
Both run in the supervisor before the fork, so they start no thread. They raise UsageError for a bad job.
"""

from abc import ABC, abstractmethod
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

from bbpipe.config import Job
from bbpipe.pgformats.lsn import WalPoint
from bbpipe.pgformats.recovery import RecoverySettings
from bbpipe.pipeline.messages import Notice
from bbpipe.pipeline.stage import Graph
from bbpipe.sizing.tuning import Tuning
from bbpipe.stages.sink import SinkFactory

if TYPE_CHECKING:
    from bbpipe.repository.claim import Claimant
    from bbpipe.stages.targets.finish.journaled import JournaledLayout


@dataclass
class Plan:
    job: Job
    """With `wal.method`, `source.mptcp` and {time} settled."""
    tuning: Tuning
    graph: Graph = field(default_factory=Graph)
    choices: list[str] = field(default_factory=list)
    """What was chosen and why, for --dry-run."""
    notices: list[Notice] = field(default_factory=list)
    parent: str | None = None
    """The location of the backup that this one builds on."""
    parent_start: WalPoint | None = None
    series: str | None = None
    """The target's path as it was given, if it has {time} in it."""
    priority: str | None = None
    """How the run gives way to other work."""
    cleanup: ExitStack = field(default_factory=ExitStack)
    """For what planning has changed in the supervisor. It is closed when the run has ended."""

    @property
    def recovery(self) -> RecoverySettings:
        return RecoverySettings(self.job.target.standby, self.job.wal.slot, self.job.target.recovery)

    def notice(self, text: str) -> None:
        self.notices.append(Notice("notice", text))

    def warn(self, text: str, hint: str | None = None) -> None:
        self.notices.append(Notice("warning", text, hint))


class TargetPlan(ABC):
    """The source asks for its inlets once, and the planner then calls `complete`."""

    unpacks: ClassVar[bool]
    """It takes files in any order through any number of inlets, and patches too. Otherwise it has one inlet."""

    journaled: "JournaledLayout | None" = None
    """Set if the target keeps a journal, which the source's stages then write to."""
    claimant: "Claimant | None" = None
    """Set if the target holds its place with a claim."""

    @abstractmethod
    def inlets(self, count: int, *, patching: bool = False) -> list[SinkFactory]:
        """A sink for each of that many stages. Each of them must be finished."""

    @abstractmethod
    def wal_inlet(self) -> SinkFactory:
        """A sink for the WAL that is streamed beside the data."""

    def complete(self) -> None:  # noqa: B027
        """Add the stages that come after all inlets."""
