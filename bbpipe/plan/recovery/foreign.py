"""Judges backups against a target in target.recovery, whose WAL is another tool's and cannot be looked at."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from bbpipe.config import Target
from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.lsn import parse_lsn
from bbpipe.pgformats.recovery import STOP_SETTINGS
from bbpipe.pgformats.wal.events import MICROSECONDS
from bbpipe.pipeline.errors import RunError, UsageError
from bbpipe.plan.times import parse_microseconds, parse_moment
from bbpipe.repository.findings import Code, Finding
from bbpipe.repository.known_backup import KnownBackup


class ForeignTarget:
    def __init__(self, target: Target) -> None:
        settings = {name.lower(): value.strip() for name, value in target.recovery.items()}
        self._name = next((name for name in STOP_SETTINGS[1:] if settings.get(name)), None)
        value, timeline = settings.get(self._name or "", ""), settings.get("recovery_target_timeline", "")
        self._timeline = int(timeline) if timeline.isascii() and timeline.isdigit() and len(timeline) <= 10 else None
        self._seconds: float | None = None
        self._lsn: int | None = None
        with suppress(UsageError, FormatError):
            # The server takes a time without a zone in its own, which is not known here.
            if self._name == "recovery_target_time" and parse_moment(value).tzinfo:
                self._seconds = parse_microseconds(value) / MICROSECONDS
            elif self._name == "recovery_target_lsn":
                self._lsn = parse_lsn(value)

    def early_enough(self, backups: Sequence[KnownBackup]) -> list[KnownBackup]:
        """Those that end before the target or, if none is seen to, those that may."""
        if not (possible := list(filter(self._may_precede, backups))):
            message = f"no backup ends before the {self._name or 'timeline'} in target.recovery"
            raise RunError(message, "`bbpipe list` shows the backups")
        return list(filter(self._precedes, possible)) or possible

    def doubts(self, backup: KnownBackup) -> Iterator[Finding]:
        """A server fails if it never meets its name or its transaction. But any later time counts as reached."""
        if self._name == "recovery_target_time" and self._seconds is None:
            message = (
                f"bbpipe cannot tell which moment that recovery_target_time is, or that {backup.location} is older"
            )
            hint = 'write it with its zone, as in "2026-01-31 23:00:00+01:00"'
        elif not (self._may_precede(backup) and self._precedes(backup, slack_seconds=1)):
            message = f"{backup.location} is not seen to end before the target in target.recovery"
            hint = "if it does not, the server fails, or has rows from after the target; use an earlier backup"
        else:
            return
        yield Finding(Code.UNCHECKED_TARGET, message, hint, f"take {backup.location} all the same")

    def _may_precede(self, backup: KnownBackup) -> bool:
        if self._timeline is not None and backup.end and backup.end.timeline > self._timeline:
            return False
        if self._lsn is not None:
            return backup.reached_lsn <= self._lsn
        return self._seconds is None or backup.started_seconds <= self._seconds

    def _precedes(self, backup: KnownBackup, slack_seconds: int = 0) -> bool:
        """A backup's end is stored as the next whole second. A server fails if it meets its target before that end."""
        return self._seconds is None or backup.ended_seconds <= self._seconds + slack_seconds
