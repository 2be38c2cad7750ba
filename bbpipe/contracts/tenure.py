"""A run's tenure: the file by which it holds its target, which is a directory's journal or a tar backup's claim.

It is written before anything else, and outlives a kill. So it is also the only trace of a replication slot that the run
has made. The target writes into it the replication slot that `SlotIntent` names, and posts `TenureTaken` once it is
durable. Only `NamedSlot` decides what becomes of that replication slot.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from enum import Enum, auto

import msgspec

from bbpipe.contracts.facts import TenureSlot, TenureTaken
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.messages import Facts


class Fate(Enum):
    """What the clean-up after a failed run does with the tenure."""

    UNTOUCHED = auto()
    """The run never took the target over, so any tenure there is someone else's."""
    STAYS = auto()
    """The copy is kept for the next run, or was finished after all. Either way it needs its replication slot."""
    GOES = auto()
    """The tenure is removed, and with it the only trace of the replication slot."""


class Tenure(ABC):
    @abstractmethod
    def left_slots(self) -> list[TenureSlot]:
        """The replication slots in the tenures of earlier runs that this one is about to take over."""

    @abstractmethod
    def fate(self, facts: Facts) -> Fate:
        """What the clean-up is going to do with the tenure. This is asked beforehand, and changes nothing."""

    def await_written(self, context: Context) -> None:
        """Return when the tenure is durable."""
        context.wait(TenureTaken)


class NoTenure(Tenure):
    """Stands in for the tenure of a target that keeps none, such as stdout."""

    def left_slots(self) -> list[TenureSlot]:
        return []

    def fate(self, facts: Facts) -> Fate:
        return Fate.GOES

    def await_written(self, context: Context) -> None:
        pass


class Leftover(msgspec.Struct, frozen=True):
    """An unfinished copy that no run holds any more, as its tenure describes it."""

    slot: TenureSlot | None
    remove: Callable[[], None]
