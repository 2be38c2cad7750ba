"""What a recovery is asked for."""

import math
from dataclasses import dataclass
from typing import Literal

from bbpipe.pgformats.lsn import format_lsn
from bbpipe.pgformats.wal.events import MICROSECONDS, format_moment


@dataclass(frozen=True)
class Point:
    """A place at which recovery can stop. "latest" is the end of the archive, and "backup" that of the backup."""

    kind: Literal["time", "lsn", "name", "xid", "latest", "backup"]
    number: int = 0
    """The time in microseconds, the LSN, or the transaction id without its epoch."""
    name: str = ""
    is_inclusive: bool = True

    @property
    def is_an_end(self) -> bool:
        return self.kind in ("latest", "backup")

    @property
    def seconds(self) -> float:
        """Its time, as far as that is known before the WAL has been read."""
        return self.number / MICROSECONDS if self.kind == "time" else math.inf

    def is_passed_at(self, microseconds: int) -> bool:
        """Whether recovery to this time stops before a commit of that time."""
        return microseconds > self.number if self.is_inclusive else microseconds >= self.number

    @property
    def value(self) -> str:
        """As PostgreSQL's setting takes it."""
        if self.kind == "time":
            return format_moment(self.number)
        return format_lsn(self.number) if self.kind == "lsn" else self.name or str(self.number)

    @property
    def settings(self) -> dict[str, str]:
        if self.is_an_end:
            return {"recovery_target": "immediate"} if self.kind == "backup" else {}
        inclusive = "on" if self.is_inclusive else "off"
        return {f"recovery_target_{self.kind}": self.value, "recovery_target_inclusive": inclusive}

    def __str__(self) -> str:
        texts = {
            "name": f'the restore point "{self.name}"',
            "xid": f"transaction {self.number}",
            "latest": "the end of the archive",
            "backup": "the end of the backup",
        }
        return texts.get(self.kind, self.value)


LATEST, OWN_END = Point("latest"), Point("backup")


@dataclass(frozen=True, kw_only=True)
class Goal:
    """The defaults are those of `bbpipe restore PLACE DIR`."""

    point: Point = LATEST
    timeline: int | Literal["latest", "current"] | None = None
    """None stands for the one that was in use at that point."""
    system_id: int | None = None
    """The cluster, if the user has chosen one."""
    before_seconds: float = math.inf
    """No backup that started after this time is taken."""
    needs_archive: bool = False
    """Whether the user has asked for the archive's end in so many words, so that a backup alone will not do."""
    needs_wal: bool = True
    """False if the job only moves a backup's files, or gets the WAL from elsewhere."""
    insists: bool = False
    """Whether the newest backup is wanted whatever its state, as it is by a check, a copy and a salvage."""
    is_standby: bool = False
    pauses: bool = False
    """Whether the server is to be read at the stop while it is still in recovery."""


PLAIN_RESTORE = Goal()
