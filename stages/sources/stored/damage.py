"""Collects what a reader finds wrong with stored backups."""

from bbpipe.contracts.sink import FileSink, Filter
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import DamageError, Problem
from bbpipe.repository.backup import OTHER_COPY_HINT


class Damage:
    """A reader's findings. The first one raises, unless the reader `goes_on`, as a verify and a salvage do."""

    def __init__(self, *, goes_on: bool) -> None:
        self.goes_on = goes_on
        self.problems: dict[Problem, None] = {}
        """In order, and each once: every chunk of a changed object gives the same finding."""

    def found(self, location: str, finding: str, hint: str | None = None) -> None:
        message = f"{location}: {finding}"
        if not self.goes_on:
            raise DamageError(message, hint or OTHER_COPY_HINT) from None
        self.problems[Problem(message, hint)] = None


class ReportDamage(Filter):
    """Comes after all checks. If they found anything, it fails the run, but lets the target have all the files."""

    def __init__(self, onward: FileSink, context: Context, *, damage: Damage) -> None:
        super().__init__(onward, context)
        self._damage = damage

    def finish(self) -> None:
        if self._damage.problems:
            first, *more = self._damage.problems
            self.context.spoil(DamageError(first.message, first.hint, more=more))
        self.onward.finish()
