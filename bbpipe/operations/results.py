"""What the operations return, and --json prints. docs/automation.md describes the fields."""

from collections.abc import Sequence

import msgspec

from bbpipe.pgformats.recovery import RecoveryReport
from bbpipe.pipeline.errors import Problem, Worded


class ListedReason(Worded, frozen=True, kw_only=True):
    """One reason why a backup stays."""

    rule: str
    period: str | None
    """The week, month or year that it stands for, or "oldest"."""
    reason: str
    until: str | None


class Listed(Worded, frozen=True, kw_only=True):
    location: str
    name: str
    """Its location within the folder that was listed."""
    finished: bool
    running: bool | None
    """Whether an unfinished backup is still being written. None if that cannot be told from this host."""
    time: str
    """When the backup started."""
    end_time: str | None
    age_seconds: int | None
    major: int | None
    bytes: int
    """The size as stored, after any compression."""
    format: str
    label: str | None = None
    incremental: bool | None = None
    parent: str | None = None
    timeline: int | None = None
    start_lsn: str | None = None
    end_lsn: str | None = None
    problem: str | None = None
    """Why the backup cannot be restored."""
    doubt: str | None = None
    """Why the backup may lack rows."""
    damaged_pages: dict[str, list[int]] | None = None
    id: str | None = None
    system_id: str | None = None
    """The system identifier is given as text, since many JSON readers would round so large a number."""
    encrypted: bool = False
    recipients: tuple[str, ...] = ()
    """The first letters of each."""
    only_parent: bool = False
    """Whether the WAL that it needs has expired, so that only the backups that build on it can be restored."""
    pinned: bool = False
    kept_for: Sequence[ListedReason] | None = None
    """Empty if the next `expire` is to remove it. None if no rules are known, and no pin keeps it."""
    kept_until: str | None = None
    """The latest date among those reasons."""

    @property
    def state(self) -> str:
        if self.problem:
            return f"damaged: {self.problem}"
        if self.only_parent:
            return "only a parent"
        if not self.finished:
            return {True: "running", False: "unfinished, dead", None: "unfinished"}[self.running]
        if self.damaged_pages is not None:
            return "finished, with damaged pages"
        return "finished, may lack rows" if self.doubt else "finished"


class ListedRecovery(Worded, frozen=True, kw_only=True):
    """What the plain restore gives, if no finding refuses it."""

    backup: str
    timeline: int
    lsn: str
    last_commit: str | None

    def described(self, place: str) -> str:
        commit = f", the commit of {self.last_commit}" if self.last_commit else ""
        return f"from {self.backup.removeprefix(f'{place}/')} to {self.lsn} on timeline {self.timeline}{commit}"


class ListedWindow(Worded, frozen=True, kw_only=True):
    timeline: int
    backup: str
    start_time: str
    start_lsn: str
    end_time: str | None
    """That of the last commit. A --target-time must lie before it."""
    end_lsn: str


class ListedGap(Worded, frozen=True):
    first_segment: str
    last_segment: str


class ListedPoint(Worded, frozen=True, kw_only=True):
    name: str
    time: str
    timeline: int
    lsn: str


class ListedArchive(Worded, frozen=True, kw_only=True):
    location: str
    system_id: str
    successor: str | None = None
    """The cluster that has taken over from this one."""
    recovery: ListedRecovery | None = None
    findings: Sequence[Problem] = ()
    windows: Sequence[ListedWindow] = ()
    gaps: Sequence[ListedGap] = ()
    """Those that `expire` has made are not among them."""
    alone: Sequence[str] = ()
    """The backups that can be restored, but after which `expire` has given up the WAL."""
    restore_points: Sequence[ListedPoint] = ()
    problem: str | None = None
    """Why the rest could not be told."""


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


class KeptBackup(Worded, frozen=True):
    location: str
    reason: str


class ExpiredWal(Worded, frozen=True):
    location: str
    removed_segments: int
    removed_bytes: int


class ExpireReport(msgspec.Struct, frozen=True, kw_only=True):
    ok: bool
    dry_run: bool
    kept: list[KeptBackup]
    removed: list[str]
    wal: list[ExpiredWal]
    findings: list[Problem]
    warnings: list[Problem]
    errors: list[Problem]


class PinReport(Worded, frozen=True, kw_only=True):
    ok: bool = True
    backup: str
    pinned: bool
    changed: bool


class RemoveReport(Worded, frozen=True, kw_only=True):
    ok: bool = True
    backup: str
    dry_run: bool
    findings: list[Problem]


class DrillReport(msgspec.Struct, kw_only=True):
    ok: bool = False
    exit_code: int = 0
    backup: str | None = None
    recovery: RecoveryReport | None = None
    seconds: float = 0
    restore_seconds: float | None = None
    recovery_time_seconds: float | None = None
    """From the start of the restore until the server was open for writing."""
    checked_by: str | None = None
    query_rows: list[list[str | None]] | None = None
    kept: str | None = None
    """Where the copy was left, if the user asked for that."""
    findings: list[Problem] = []
    warnings: list[Problem] = []
    errors: list[Problem] = []
