"""The contract of a stage, and the graph that a planner builds from stages and rings."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from bbpipe.pipeline.context import Context
from bbpipe.pipeline.messages import Facts, Notice
from bbpipe.pipeline.ring import Ring

Undo = Callable[[Facts, Callable[[Notice], None]], None]
"""One step of the clean-up after a failed run. It gets the run's facts, and a way to tell the user.

It runs in the supervisor when all stages are gone, perhaps killed. So it knows only what was settled before the fork,
what was posted, and what is in shared memory. `RunEnded` is among the facts, and says how the run failed.
"""


@dataclass(kw_only=True)
class Stage(ABC):
    """One step of a job. It is built in the supervisor from settled values, and then forked."""

    role: StrEnum
    """The part that it plays. All the stages of a graph take theirs from one enumeration."""
    number: int | None = None
    """Counts from 1, where several stages have the same role."""

    @property
    def name(self) -> str:
        """The name that `ps` and the report show, and that io.cpus uses."""
        return stage_name(self.role, self.number)

    def prepare(self, context: Context) -> None:  # noqa: B027
        """Connect, and check what can be checked in advance, without changing anything that lasts.

        All stages prepare at once, and their errors are reported together. A dry run ends here.
        """

    @abstractmethod
    def run(self, context: Context) -> None:
        """Do the work. Close the outboxes only on success; on failure, raise."""


@dataclass
class Graph:
    stages: list[Stage] = field(default_factory=list)
    """The stages in the order of their roles. Only the display depends on that order."""
    rings: list[Ring] = field(default_factory=list)
    undo_steps: list[Undo] = field(default_factory=list)
    """The clean-up after a failure, in the order in which it runs. A step that fails does not stop the others."""
    cpus: dict[str, frozenset[int]] = field(default_factory=dict)
    """The CPUs that each pinned stage may run on, by the stage's name."""

    @property
    def roles(self) -> dict[str, StrEnum]:
        """The role of each stage, by name."""
        return {stage.name: stage.role for stage in self.stages}

    def add(self, *stages: Stage) -> None:
        self.stages = sorted([*self.stages, *stages], key=lambda stage: _position_of(stage.role))

    def ring(self, name: str, slots: int, slot_bytes: int, directive_bytes: int = 0, *, in_shm: bool = True) -> Ring:
        self.rings.append(Ring(name, slots, slot_bytes, directive_bytes, in_shm=in_shm))
        return self.rings[-1]


def stage_numbers(count: int) -> Sequence[int | None]:
    """The numbers for `count` stages of one role. A stage that is alone in its role has no number."""
    return range(1, count + 1) if count > 1 else [None]


def stage_name(role: StrEnum, number: int | None) -> str:
    return f"{role}-{number}" if number else role.value


def _position_of(role: StrEnum) -> int:
    return list(type(role)).index(role)
