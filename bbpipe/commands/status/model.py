"""What `bbpipe status` is asked, and what it finds. docs/automation.md describes the latter as JSON."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec

from bbpipe.commands.list_wal import ListedGap, ListedRecovery
from bbpipe.config import Job
from bbpipe.pipeline.errors import Problem, Worded
from bbpipe.repository.catalog import format_time
from bbpipe.repository.cluster import Cluster
from bbpipe.repository.findings import Finding


@dataclass(frozen=True, kw_only=True)
class Demands:
    now_seconds: float
    max_age_seconds: float
    max_lag_seconds: float | None
    max_drill_age_seconds: float | None
    system_id: int | None
    """The only cluster to look at, if the user has named one."""
    accepted: Sequence[str]
    server_job: Job | None = None
    """The settings by which the server is asked, if one is named."""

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


class ArchiverStatus(msgspec.Struct, frozen=True, kw_only=True):
    """What the server says of its archiving."""

    ok: bool
    is_standby: bool
    ways: list[str]
    waiting_segments: int
    waiting_bytes: int | None
    """All the WAL that the place lacks, with that of the unfinished segment."""
    wait_seconds: int
    """How long the oldest WAL is known to have waited, or the archiver to have been down."""
    failed_count: int | None
    slot: str | None
    slot_active: bool | None
    unseen: list[str]
    """What could not be seen, and why."""


@dataclass(frozen=True, kw_only=True)
class ArchiverReport:
    """The outcome of asking the server. Without a `cluster`, the problems and warnings say why there is no more."""

    cluster: Cluster | None = None
    status: ArchiverStatus | None = None
    findings: list[Finding] = field(default_factory=list)
    explains_silence: bool = False
    """Whether the time since WAL last arrived has nothing to add."""
    problems: list[Problem] = field(default_factory=list)
    warnings: list[Problem] = field(default_factory=list)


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
    archiver: ArchiverStatus | None = None
    last_drill: LastDrill | None = None
    findings: list[Problem] = []
    """Those of the problems and warnings that have a code."""
    problems: list[Problem] = []
    warnings: list[Problem] = []


class PlaceStatus(msgspec.Struct, kw_only=True):
    ok: bool = False
    place: str
    server_seen: bool | None = None
    """Whether the server has answered, and is of one of the clusters. None if it was not asked."""
    clusters: list[ClusterStatus] = []
    running: list[UnfinishedRun] = []
    failed: list[UnfinishedRun] = []
    """The runs that have failed since the last good backup beside them."""
    problems: list[Problem] = []
    """Those that belong to no one cluster."""
    warnings: list[Problem] = []
