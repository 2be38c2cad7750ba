"""What the finisher asks of each kind of local target."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from bbpipe.contracts.directives import Roots
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.messages import Facts, Notice
from bbpipe.stages.targets.finish.syncer import Syncer


class Layout(ABC):
    """The finisher calls these in the order in which they stand here."""

    @abstractmethod
    def check(self, context: Context) -> None:
        """Raise for all that is known to be wrong before the backup starts."""

    def foresee(self, context: Context) -> None:  # noqa: B027
        """Raise or warn now for what `make_roots` and `complete` would find, as far as the planner knows of it."""

    @abstractmethod
    def make_roots(self, context: Context) -> Roots:
        """Wait for the backup to start, and make the directories that it needs."""

    @abstractmethod
    def complete(self, roots: Roots, context: Context, syncer: Syncer) -> None:
        """All files are written. Add what the target needs besides, and sync that."""

    @abstractmethod
    def commit(self, context: Context, syncer: Syncer) -> None:
        """All is durable, and every other stage has succeeded. Finish the target."""

    @abstractmethod
    def leave_unfinished(self, context: Context) -> None:
        """In the place of `commit`, if the run is spoiled: leave the files to the user, and say how to use them."""

    @abstractmethod
    def undo(self, facts: Facts, tell: Callable[[Notice], None]) -> None:
        """Clean up after a failed run. This is an `Undo`, and so runs in the supervisor."""
