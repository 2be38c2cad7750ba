"""Reads from a job what its recovery is to reach."""

import math
import os
from typing import Literal

from bbpipe.config import Job, Target
from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.lsn import parse_lsn
from bbpipe.pgformats.recovery import TARGET_DEFAULTS
from bbpipe.pgformats.wal.events import MICROSECONDS
from bbpipe.pipeline.errors import UsageError
from bbpipe.plan.times import parse_microseconds
from bbpipe.repository.recovery.goal import LATEST, OWN_END, Goal, Point

MAX_NAME_BYTES = 63


def goal_of(job: Job, *, is_named: bool) -> Goal:
    """`is_named` says that the job names a backup, and not a place."""
    source, target = job.source, job.target
    asked, is_foreign = asked_point(target), uses_foreign_archive(target)
    # A standby goes on from wherever it starts, so it has no use for stopping at a named backup's end.
    goes_on = target.standby or not (is_named or source.at)
    is_plain = job.kind.makes_directory and source.wal_archive and goes_on and not is_foreign
    return Goal(
        point=asked or (LATEST if is_plain else OWN_END),
        timeline=_timeline(target.timeline),
        system_id=source.cluster,
        before_seconds=parse_microseconds(source.at) / MICROSECONDS if source.at else math.inf,
        needs_archive=asked is not None,
        needs_wal=not job.kind.makes_archives and job.wal.method != "none" and not is_foreign,
        insists=source.salvage or not job.kind.makes_directory,
        is_standby=target.standby,
        pauses=action_of(target) != "promote",
    )


def asked_point(target: Target) -> Point | None:
    if target.time is not None:
        return Point("time", parse_microseconds(target.time), is_inclusive=target.inclusive)
    if target.lsn is not None:
        try:
            return Point("lsn", parse_lsn(target.lsn.strip()), is_inclusive=target.inclusive)
        except FormatError as error:
            raise UsageError(str(error), 'write it as PostgreSQL does, as in "16/B374D848"') from None
    if target.name is not None:
        if not 0 < len(os.fsencode(target.name)) <= MAX_NAME_BYTES:
            raise UsageError(f"a restore point's name has 1 to {MAX_NAME_BYTES} bytes", "`bbpipe list` shows them")
        return Point("name", name=target.name)
    if target.xid is not None:
        return Point("xid", target.xid % (1 << 32), is_inclusive=target.inclusive)
    return LATEST if target.latest or target.timeline is not None or target.action else None


def uses_foreign_archive(target: Target) -> bool:
    """Whether the user has written the recovery's settings, so that bbpipe plans none."""
    names = {name.lower() for name in target.recovery}
    return not (names.isdisjoint({"restore_command", *TARGET_DEFAULTS}) or asked_point(target))


def action_of(target: Target) -> str:
    """What the server does at a stop."""
    return target.action or ("pause" if target.standby else "promote")


def _timeline(text: str | None) -> int | Literal["latest", "current"] | None:
    if text is None:
        return None
    if (word := text.strip().lower()) in ("latest", "current"):
        return "latest" if word == "latest" else "current"
    if not (word.isascii() and word.isdigit() and len(word) <= 10):
        raise UsageError(f'"{word[:40]}" is not a timeline', 'give its number in decimal, "latest" or "current"')
    return int(word)
