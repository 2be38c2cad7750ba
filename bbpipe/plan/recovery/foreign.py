"""Chooses a backup for a target in target.recovery, whose WAL is another tool's and cannot be looked at."""

from contextlib import suppress

from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.lsn import parse_lsn
from bbpipe.pgformats.recovery import STOP_SETTINGS
from bbpipe.pgformats.wal_events import MICROSECONDS
from bbpipe.pipeline.errors import RunError, UsageError
from bbpipe.plan.base import Plan
from bbpipe.plan.times import parse_microseconds, parse_moment
from bbpipe.repository.catalog import Catalog
from bbpipe.repository.member import Member


class ForeignTarget:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        settings = {name.lower(): value.strip() for name, value in plan.job.target.recovery.items()}
        self._name = next((name for name in STOP_SETTINGS[1:] if settings.get(name)), None)
        self._value = settings.get(self._name or "", "")
        timeline = settings.get("recovery_target_timeline", "")
        self._timeline = int(timeline) if timeline.isascii() and timeline.isdigit() and len(timeline) <= 10 else None
        self._seconds: float | None = None
        self._lsn: int | None = None
        with suppress(UsageError, FormatError):
            if self._name == "recovery_target_time":
                self._seconds = parse_microseconds(self._value) / MICROSECONDS
            elif self._name == "recovery_target_lsn":
                self._lsn = parse_lsn(self._value)

    def choose(self, catalog: Catalog) -> Member | None:
        """The newest backup that ends before the target, or None if the target says nothing about that."""
        if self._seconds is None and self._lsn is None:
            if self._name:
                self._plan.warn(
                    f"bbpipe cannot tell where that {self._name} lies, so the backup may be from after it",
                    "if so, choose an earlier one with --at",
                )
            if self._timeline is None:
                return None
        if self._seconds is not None and not parse_moment(self._value).tzinfo:
            self._plan.warn(
                "recovery_target_time has no zone, so it was taken as UTC here, but the server takes it in its own",
                "add the zone, as in +00",
            )
        if not (latest := catalog.latest(before_seconds=self._seconds) or catalog.latest()):
            return None
        possible = [each for each in catalog.members if self._may_precede(each)]
        sure = [each for each in possible if self._precedes(each)]
        if chosen := Catalog(sure).latest(system_id=latest.system_id):
            return chosen
        if chosen := Catalog(possible).latest(system_id=latest.system_id):
            self.check(chosen)
            return chosen
        raise RunError(
            f"no backup ends before the {self._name or 'timeline'} in target.recovery",
            "`bbpipe list` shows the backups",
        )

    def check(self, member: Member) -> None:
        if not (self._may_precede(member) and self._precedes(member)):
            self._plan.warn(
                f"{member.location} is not seen to end before the target in target.recovery",
                "if it does not, the server fails, or has rows from after the target; use an earlier backup",
            )

    def _may_precede(self, member: Member) -> bool:
        if self._timeline is not None and member.end and member.end.timeline > self._timeline:
            return False
        if self._lsn is not None:
            return member.reached_lsn <= self._lsn
        return self._seconds is None or member.started_seconds <= self._seconds

    def _precedes(self, member: Member) -> bool:
        return self._seconds is None or member.ended_seconds <= self._seconds
