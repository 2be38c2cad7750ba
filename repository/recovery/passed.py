"""What lies in the WAL between a backup and a goal that a recovery cannot simply replay."""

import os
from collections.abc import Iterator

from bbpipe.pgformats.control import ControlFile
from bbpipe.pgformats.lsn import format_lsn
from bbpipe.pgformats.wal import NO_END
from bbpipe.pgformats.wal.events import LIMITS, Checkpoint, DatabaseDrop, NewTablespace, ParameterChange
from bbpipe.pgformats.wal.walk import Outline
from bbpipe.pipeline.errors import Choice
from bbpipe.repository.findings import Blocked, Code, Finding
from bbpipe.repository.recovery.goal import Point


class Passed:
    """It is given the outlines in order, and may have seen a few past the goal."""

    def __init__(self, start_lsn: int) -> None:
        self._start_lsn = start_lsn
        self._changes: list[ParameterChange] = []
        self._drops: list[DatabaseDrop] = []
        self._tablespaces: list[NewTablespace] = []
        self.first_checkpoint: Checkpoint | None = None
        self.first_locked: Outline | None = None
        """The first segment that no identity opens."""
        self.plain: list[tuple[Outline, int]] = []
        """The segments that are refused as plain text, each with the start of the last record that ends before it."""
        self._last_lsn = 0

    def add(self, outline: Outline) -> None:
        self._changes += [each for each in outline.parameter_changes if each.lsn >= self._start_lsn]
        self._drops += [each for each in outline.database_drops if each.lsn >= self._start_lsn]
        self._tablespaces += [each for each in outline.new_tablespaces if each.lsn >= self._start_lsn]
        checkpoints = (each for each in outline.checkpoints if each.lsn >= self._start_lsn)
        self.first_checkpoint = self.first_checkpoint or next(checkpoints, None)
        if outline.is_locked:
            self.first_locked = self.first_locked or outline
        if outline.is_refused:
            self.plain.append((outline, self._last_lsn))
        self._last_lsn = outline.last_lsn or self._last_lsn

    @property
    def minimal_lsn(self) -> int:
        """Where wal_level was first minimal, or NO_END."""
        return next((each.lsn for each in self._changes if each.is_minimal), NO_END)

    def drops_database_after(self, lsn: int) -> bool:
        return any(each.lsn > lsn for each in self._drops)

    def new_tablespaces(self, last_lsn: int) -> Iterator[Finding]:
        """Replay makes each at the path that it had, which no restore can map to another."""
        made = {os.fsdecode(each.path): each.lsn for each in reversed(self._tablespaces) if each.lsn <= last_lsn}
        for path, lsn in reversed(made.items()):
            yield Finding(
                Code.NEW_TABLESPACE,
                f"recovery will make a tablespace in {path}",
                "that must be an empty folder of the server's account; only a later backup can put it elsewhere",
                "let it use that folder",
                {"path": path},
                [stop_before(lsn, "the CREATE TABLESPACE")],
            )

    def require_full_wal(self, point: Point, stop_lsn: int) -> None:
        """PostgreSQL 13 would go on, and lack the rows that were not logged."""
        if self.minimal_lsn < stop_lsn:
            message = f"{point} cannot be reached, since wal_level was minimal from {format_lsn(self.minimal_lsn)}"
            hint = "give an earlier target, or use a backup from after that"
            raise Blocked(Finding(Code.UNREACHABLE, message, hint, choices=[stop_before(self.minimal_lsn, "that")]))

    def require_database_kept(self, point: Point) -> None:
        if point.kind != "xid" or point.is_inclusive:
            return
        if drop := next((each for each in self._drops if each.xid == point.number), None):
            message = f"{point} drops a database, whose files are removed before that transaction ends"
            hint = "give a --target-time from before the DROP DATABASE began"
            raise Blocked(Finding(Code.UNREACHABLE, message, hint, choices=[stop_before(drop.lsn, "the files go")]))

    def raised_limits(self, control: ControlFile, stop_lsn: int) -> dict[str, str]:
        """The settings that the server had raised since the backup. With less, recovery would pause or fail."""
        rows = [each.limits for each in self._changes if each.lsn <= stop_lsn]
        highest = zip(LIMITS, map(max, zip(*rows, strict=True)), strict=False)
        return {name: str(value) for name, value in highest if value > getattr(control, name)}


def stop_before(lsn: int, what: str) -> Choice:
    return Choice(f"stop just before {what}", {"target.lsn": format_lsn(lsn), "target.inclusive": "false"})
