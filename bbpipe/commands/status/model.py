"""What `bbpipe status` is asked, and what it finds. docs/automation.md describes the latter as JSON."""

from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from bbpipe.commands.list_wal import ListedGap, ListedRecovery
from bbpipe.pipeline.errors import Problem, Worded
from bbpipe.repository.catalog import format_time


@dataclass(frozen=True, kw_only=True)
class Demands:
    now_seconds: float
    max_age_seconds: float
    max_lag_seconds: float | None
    max_drill_age_seconds: float | None
    system_id: int | None
    """The only cluster to look at, if the user has named one."""
    accepted: Sequence[str]

    def moment(self, seconds: float) -> "Moment":
        return Moment(format_time(seconds), int(seconds), max(0, int(self.now_seconds - seconds)))


class Moment(msgspec.Struct, frozen=True):
    time: str
    unix_seconds: int
    age_seconds: int


class GoodBackup(Worded, frozen=True, kw_only=True):
    location: str
    ended: Moment
    bytes: int
    incremental: bool


class RecoveryWindow(msgspec.Struct, frozen=True, kw_only=True):
    """Recovery can stop at any commit in it."""

    timeline: int
    start: Moment
    end: Moment
    may_start_earlier: bool
    """Whether the place has older backups, which were not looked at."""


class ArchiveStatus(Worded, frozen=True, kw_only=True):
    location: str
    last_stored: Moment | None = None
    """Its age is the archive's lag."""
    gaps: Sequence[ListedGap] = ()


class LastDrill(Worded, frozen=True, kw_only=True):
    ok: bool
    ended: Moment
    backup: str
    seconds: float
    recovery_time_seconds: float | None
    error: str | None


class UnfinishedRun(Worded, frozen=True, kw_only=True):
    location: str
    """The backup's folder, or the place if the run has removed that."""
    last_seen: Moment
    detail: str


class ClusterStatus(msgspec.Struct, kw_only=True):
    ok: bool = False
    system_id: str
    place: str
    major: int | None = None
    last_good_backup: GoodBackup | None = None
    recovery: ListedRecovery | None = None
    window: RecoveryWindow | None = None
    archive: ArchiveStatus | None = None
    last_drill: LastDrill | None = None
    findings: list[Problem] = []
    """Those of the problems and warnings that have a code."""
    problems: list[Problem] = []
    warnings: list[Problem] = []


class PlaceStatus(msgspec.Struct, kw_only=True):
    ok: bool = False
    place: str
    clusters: list[ClusterStatus] = []
    running: list[UnfinishedRun] = []
    failed: list[UnfinishedRun] = []
    """The runs that have failed since the last good backup beside them."""
    problems: list[Problem] = []
    """Those that belong to no one cluster."""
    warnings: list[Problem] = []
