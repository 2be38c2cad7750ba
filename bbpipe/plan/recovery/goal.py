"""The point to which a job asks to recover."""

import os
from dataclasses import dataclass
from typing import Literal

from bbpipe.config import Target
from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.lsn import format_lsn, parse_lsn
from bbpipe.pgformats.wal_events import MICROSECONDS, format_moment
from bbpipe.pipeline.errors import UsageError
from bbpipe.plan.times import parse_microseconds

MAX_NAME_BYTES = 63


@dataclass(frozen=True)
class Goal:
    kind: Literal["time", "lsn", "name", "xid", "latest"]
    number: int = 0
    """The time in microseconds, the LSN, or the transaction id without its epoch."""
    name: str = ""
    is_inclusive: bool = True

    @classmethod
    def of(cls, target: Target) -> "Goal | None":
        if target.time is not None:
            return cls("time", parse_microseconds(target.time), is_inclusive=target.inclusive)
        if target.lsn is not None:
            try:
                return cls("lsn", parse_lsn(target.lsn.strip()), is_inclusive=target.inclusive)
            except FormatError as error:
                raise UsageError(str(error), 'write it as PostgreSQL does, as in "16/B374D848"') from None
        if target.name is not None:
            if not 0 < len(os.fsencode(target.name)) <= MAX_NAME_BYTES:
                raise UsageError(f"a restore point's name has 1 to {MAX_NAME_BYTES} bytes", "`bbpipe list` shows them")
            return cls("name", name=target.name)
        if target.xid is not None:
            return cls("xid", target.xid % (1 << 32), is_inclusive=target.inclusive)
        return cls("latest") if target.latest else None

    @property
    def seconds(self) -> float:
        """The time of the goal, as far as it is known before the WAL has been read."""
        return self.number / MICROSECONDS if self.kind == "time" else float("inf")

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
        if self.kind == "latest":
            return {}
        inclusive = "on" if self.is_inclusive else "off"
        return {f"recovery_target_{self.kind}": self.value, "recovery_target_inclusive": inclusive}

    def __str__(self) -> str:
        texts = {
            "name": f'the restore point "{self.name}"',
            "xid": f"transaction {self.number}",
            "latest": "the end of the archive",
        }
        return texts.get(self.kind, self.value)
