"""The contracts between the planners of sources and of targets, which do not import each other.

Both run in the supervisor before the fork, so they start no thread. They raise UsageError for a bad job.
"""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import ClassVar

from bbpipe.config import Job
from bbpipe.pgformats.lsn import WalPoint
from bbpipe.pgformats.recovery import RecoverySettings
from bbpipe.pipeline.messages import Notice
from bbpipe.pipeline.stage import Graph, Undo
from bbpipe.sizing.tuning import Tuning
from bbpipe.stages.chain import Chain
from bbpipe.stages.run_note import NoNote, RunNote
from bbpipe.stages.workdir.workdir import Workdir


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
    workdir: Workdir | None = None
    """The target directory, if it has a journal. The source's filters and the target's finisher share it."""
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


@dataclass(frozen=True, kw_only=True)
class Flow:
    """What a source is going to send, as far as that shapes the target."""

    lanes: int = 1
    """How many stages give files side by side. Only a target that unpacks takes more than one."""
    patches: bool = False
    """Later files patch earlier ones of the same run, so each lane's writes must stay in order."""
    streams_wal: bool = False
    parent_start: WalPoint | None = None
    """Where the backup starts that this one builds on."""


@dataclass(frozen=True, kw_only=True)
class Inlets:
    """The target's side of a `Flow`. The source puts its own filters in front of each chain, and must finish each."""

    lanes: list[Chain]
    wal: Chain | None
    note: RunNote = field(default_factory=NoNote)
    """Where the target records a replication slot that the run makes."""
    is_durable: bool = False
    """The target will post `Durable` for each mark in the end, and not only `Delivered`."""


class TargetPlan(ABC):
    """A module in targets/ has `plan_target(plan)`, which checks the job and gives one of these."""

    unpacks: ClassVar[bool]
    """It takes files in any order through any number of lanes, and patches and removals too."""
    undo_steps: Sequence[Undo] = ()
    """The target's clean-up after a failed run, once it is connected."""

    @abstractmethod
    def connect(self, flow: Flow) -> Inlets:
        """Add the target's stages and rings to the graph. The source's planner calls this once."""


@dataclass(frozen=True, kw_only=True)
class SourceKind:
    """All that the planner knows of one `source.type`. A module in sources/ has one, named `KIND`."""

    plan: Callable[[Plan, TargetPlan], list[Undo]]
    """Connects the target and adds the source's stages. It gives the source's clean-up after a failed run."""
    settings: Collection[str]
    """Those of `settle.SOURCE_SETTINGS` that it takes."""
    shares_host: bool = False
    """It runs beside the server, which is to keep most of the host's memory and CPUs."""
    can_resume: Callable[[Job], bool] = lambda job: False
    """Whether its filters can keep a directory's journal, and build on an earlier run, in that job."""


def source_kind(name: str) -> SourceKind:
    """Each kind of job loads only the libraries that it needs."""
    kind: SourceKind = importlib.import_module(f"bbpipe.plan.sources.{name}").KIND
    return kind
