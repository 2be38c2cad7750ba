"""What lies in the WAL between a backup and a goal that a recovery cannot simply replay."""

import os
from contextlib import suppress

from bbpipe.pgformats.control import ControlFile
from bbpipe.pgformats.lsn import format_lsn
from bbpipe.pgformats.wal import NO_END
from bbpipe.pgformats.wal_events import LIMIT_DEFAULTS, DatabaseDrop, NewTablespace, ParameterChange
from bbpipe.pgformats.wal_walk import Outline
from bbpipe.pipeline.errors import Problem, RunError
from bbpipe.plan.recovery.goal import Goal


class Passed:
    """It is given the outlines in order, and may have seen a few past the goal."""

    def __init__(self, start_lsn: int) -> None:
        self._start_lsn = start_lsn
        self._changes: list[ParameterChange] = []
        self._drops: list[DatabaseDrop] = []
        self._tablespaces: list[NewTablespace] = []

    def add(self, outline: Outline) -> None:
        self._changes += [each for each in outline.parameter_changes if each.lsn >= self._start_lsn]
        self._drops += [each for each in outline.database_drops if each.lsn >= self._start_lsn]
        self._tablespaces += [each for each in outline.new_tablespaces if each.lsn >= self._start_lsn]

    @property
    def minimal_lsn(self) -> int:
        """Where wal_level was first minimal, or NO_END."""
        return next((each.lsn for each in self._changes if each.is_minimal), NO_END)

    def drops_database_after(self, lsn: int) -> bool:
        return any(each.lsn > lsn for each in self._drops)

    def require_full_wal(self, goal: Goal, stop_lsn: int) -> None:
        """PostgreSQL 13 would go on, and lack the rows that were not logged."""
        if self.minimal_lsn < stop_lsn:
            raise RunError(
                f"{goal} cannot be reached, since wal_level was minimal from {format_lsn(self.minimal_lsn)}",
                "give an earlier target, or use a backup from after that",
            )

    def require_database_kept(self, goal: Goal) -> None:
        if goal.kind == "xid" and not goal.is_inclusive and any(each.xid == goal.number for each in self._drops):
            raise RunError(
                f"{goal} drops a database, whose files are removed before that transaction ends",
                "give a --target-time from before the DROP DATABASE began",
            )

    def raised_limits(self, control: ControlFile, stop_lsn: int) -> dict[str, str]:
        """The settings that the server had raised since the backup. With less, recovery would pause or fail."""
        rows = [each.limits for each in self._changes if each.lsn <= stop_lsn]
        highest = zip(LIMIT_DEFAULTS, map(max, zip(*rows, strict=True)), strict=False)
        return {name: str(value) for name, value in highest if value > getattr(control, name)}

    def check_tablespaces(self, control: ControlFile | None, stop_lsn: int) -> list[Problem]:
        """Replay makes a tablespace at the path that it had, whatever lies there. Return the warnings."""
        warnings, prefix = [], f"PG_{control.major}_" if control else "PG_"
        for path in dict.fromkeys(os.fsdecode(each.path) for each in self._tablespaces if each.lsn <= stop_lsn):
            made = f"recovery will make a tablespace in {path}, as the WAL says"
            with suppress(OSError):
                if any(name.startswith(prefix) for name in os.listdir(path)):
                    raise RunError(
                        f"{made}, and would overwrite the one that is there",
                        "if no server uses that, move it away; if one does, restore on another host, or to a target "
                        "before the CREATE TABLESPACE",
                    )
            warnings.append(Problem(made, "before you start the server, see that it has that folder to itself"))
        return warnings
