"""The contract of the note by which a run holds its target: a directory's journal, or a tar backup's claim.

The note is written before anything else, and outlives a kill. So it is also the only record of a replication slot that
the run has made. The target writes into the note the replication slot that `SlotIntent` names, and posts `Recorded`
once the note is durable. Only `NamedSlot` decides what becomes of that replication slot.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from bbpipe.contracts.facts import NotedSlot, Recorded
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.messages import Facts


class Fate(Enum):
    """What the clean-up after a failed run does with the note."""

    UNTOUCHED = auto()
    """The run never took the target over, so any note there is someone else's."""
    STAYS = auto()
    """The copy is kept for the next run, or was finished after all. Either way it needs its replication slot."""
    GOES = auto()
    """The note is removed, and with it the only record of the replication slot."""


class RunNote(ABC):
    @abstractmethod
    def left_slots(self) -> list[NotedSlot]:
        """The replication slots in the notes of earlier runs that this one is about to take over."""

    @abstractmethod
    def fate(self, facts: Facts) -> Fate:
        """What the clean-up is going to do with the note. This is asked beforehand, and changes nothing."""

    def await_written(self, context: Context) -> None:
        """Return when the note is durable."""
        context.wait(Recorded)


class NoNote(RunNote):
    """Stands in for the note of a target that keeps none, such as stdout."""

    def left_slots(self) -> list[NotedSlot]:
        return []

    def fate(self, facts: Facts) -> Fate:
        return Fate.GOES

    def await_written(self, context: Context) -> None:
        pass


@dataclass(frozen=True)
class Leftover:
    """An unfinished copy that no run holds any more, as its note describes it."""

    slot: NotedSlot | None
    remove: Callable[[], None]
