"""The contracts between the planners of sources and of targets, which do not import each other.

Both kinds of planner run in the supervisor before it forks the stages, so they must leave no thread running. They raise
UsageError for a bad job.
"""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

import msgspec

from bbpipe.config import Job
from bbpipe.config.job import SourceType
from bbpipe.config.kind import JobKind
from bbpipe.contracts.directives import Owner
from bbpipe.contracts.facts import Tablespace
from bbpipe.contracts.tenure import NoTenure, Tenure
from bbpipe.formats.map.hashes import new_seed
from bbpipe.pgconf.archiving import SourceArchive
from bbpipe.pgformats.recovery import RecoveryReport, RecoverySettings
from bbpipe.pgformats.wal.events import Checkpoint
from bbpipe.pipeline.engines import EngineChoice
from bbpipe.pipeline.errors import Problem
from bbpipe.pipeline.host.filesystem import filesystem_type
from bbpipe.pipeline.host.limits import Limits
from bbpipe.pipeline.messages import Notice
from bbpipe.pipeline.quantities import MIB
from bbpipe.pipeline.stage import Graph
from bbpipe.repository.encryption.keyring import NO_KEYS, Keyring
from bbpipe.repository.findings import Asker, Finding, weigh
from bbpipe.repository.renewal import Holds
from bbpipe.sizing.tuning import ARCHIVE_LANE_BYTES, LANE_BYTES, Tuning
from bbpipe.stages.sinks.chain import Chain
from bbpipe.workdir.carried_wal import CarriedWal
from bbpipe.workdir.workdir import Approach, Sequel, Workdir

if TYPE_CHECKING:
    from bbpipe.plan.parent import Parent
    from bbpipe.repository.place import Place
    from bbpipe.repository.record import BackupRecord
    from bbpipe.repository.wal.surviving import SurvivingWal
    from bbpipe.server.endpoint import Endpoint


@dataclass
class Plan:
    job: Job
    """The job after `settle`, which has filled in `wal.method`, `source.mptcp` and {time}. No planner replaces it."""
    keyring: Keyring = NO_KEYS
    is_dry_run: bool = False
    tuning: Tuning = field(init=False)
    """It is set once `source_type` is known, which is before the source is planned and the target is connected."""
    endpoint: "Endpoint | None" = None
    """The one server that this attempt talks to, once `choose_server` has chosen it."""
    pgdata: str | None = None
    """Where this host has that server's data directory, if the source reads it from the disk."""
    system_id: int | None = None
    """That server's system identifier, if it has been asked for it."""
    outside_files: dict[bytes, bytes] = field(default_factory=dict)
    """Its configuration from outside the data directory, by the names that it gets in the copy."""
    graph: Graph = field(default_factory=Graph)
    choices: list[str] = field(default_factory=list)
    """What was chosen and why, for --dry-run."""
    notices: list[Notice] = field(default_factory=list)
    findings: list[Problem] = field(default_factory=list)
    """Those that were worth a notice, or that the user has accepted."""
    alarms: list[Problem] = field(default_factory=list)
    """The findings that let a check go on to its end, and then fail it."""
    parent: "Parent | None" = None
    """The backup that this one builds on, once `find_parent` has looked for it."""
    hash_seed: int = field(default_factory=new_seed)
    """For the hashes of pages. All backups of a chain share one. Set this before connecting the target."""
    backup: str | None = None
    """The location of the newest stored backup that the job reads."""
    damaged_pages: dict[str, list[int]] | None = None
    """The blocks with which one of the backups that it reads is marked."""
    tablespaces: list[Tablespace] | None = None
    """The source's tablespaces, if they are known before the run starts. Set this before connecting the target."""
    estimated_bytes: int | None = None
    """Likewise, the size of the rest of the cluster."""
    workdir: Workdir | None = None
    """The state of the target directory, if it has a journal. The source's filters and the finish stage share it."""
    wants_every_commit: bool = False
    """Whether the job asks for all that can be recovered, and not for some earlier state."""
    surviving_wal: "SurvivingWal | None" = None
    """What the target has of the WAL that the archive lacks. None if the job has looked at no archive."""
    carried_wal: CarriedWal | None = None
    """The WAL that a restore has found in its target. Set this before connecting the target."""
    owner: Owner | None = None
    """Who gets the files of a local target, if not the user who runs bbpipe."""
    series: str | None = None
    """The target's absolute path with {time} left in, if it has one. All the backups of a series share this path."""
    series_folder: str | None = None
    """The folder above that {time}."""
    place: "Place | None" = None
    """The place around the target, once `place_of_target` has looked for it."""
    priority: str | None = None
    """Describes how the run has lowered its priority in favour of the host's other work."""
    recovery_settings: dict[str, str] = field(default_factory=dict)
    """What a restore needs to recover from the place's WAL archive. Those in target.recovery override these."""
    recovery_report: RecoveryReport | None = None
    archived_checkpoint: Checkpoint | None = None
    """The one at the backup's start, if the recovery has found it in the archive."""
    wal_is_archived: bool = False
    """Whether that archive was seen to hold all the WAL which the backup needs."""
    source_archive: SourceArchive | None = None
    """Where a running source archives its WAL, if it does, for a copy that is to follow it or take over from it."""
    holds: Holds = field(default_factory=Holds)
    """What the run holds against `expire`."""
    cleanup: ExitStack = field(default_factory=ExitStack)
    """Undoes what planning has changed in the supervisor's process. It is closed when the run has ended."""

    @property
    def source_type(self) -> SourceType:
        """How the source is read. A replication connection cannot compare pages, so SQL connections take its place."""
        named, is_compared = self.job.source.type, self.workdir and self.workdir.approach is Approach.COMPARED
        return "sql" if named == "replication" and is_compared else named

    @property
    def is_over_sql(self) -> bool:
        """Whether a running server's backup runs on SQL connections, and not on a replication connection."""
        return self.source_type != "replication"

    @property
    def asker(self) -> Asker:
        if self.job.target.sandboxed:
            return Asker.DRILL
        return Asker.VERIFY if self.job.kind in (JobKind.VERIFY, JobKind.TRIAL) else Asker.COPY

    @property
    def recovery(self) -> RecoverySettings:
        target = self.job.target
        settings = {**self.recovery_settings, **target.recovery}
        return RecoverySettings(target.standby or self.job.kind is JobKind.DELTA_REFRESH, self.job.wal.slot, settings)

    def choose_engine(self, paths: list[str]) -> EngineChoice:
        if self.job.io.engine == "auto" and any(filesystem_type(path) == "fuse" for path in paths):
            self.notice("io_uring has corrupted files on FUSE filesystems; using threads instead")
            return "threads"
        return self.job.io.engine

    def take_seed(self, record: "BackupRecord | None") -> None:
        """Hash pages as the backup does that the job copies or builds on."""
        if record and record.hash_seed is not None:
            self.hash_seed = record.hash_seed

    def notice(self, text: str, hint: str | None = None) -> None:
        self.notices.append(Notice("notice", text, hint))

    def warn(self, text: str, hint: str | None = None) -> None:
        self.notices.append(Notice("warning", text, hint))

    def weigh(self, *findings: Finding, also_accepted: Sequence[str] = (), can_go_on: bool = True) -> None:
        """Raise for the findings that refuse this job, and tell the user of the others."""
        weighed = weigh(findings, self.asker, [*self.job.source.accept, *also_accepted])
        if not (can_go_on or weighed.refusals):
            weighed.refusals = weighed.alarms or weighed.notices
        weighed.raise_refusals()
        self.findings += [*weighed.notices, *weighed.alarms]
        self.notices += [Notice("notice", each.message, each.hint) for each in weighed.notices]
        self.alarms += weighed.alarms


class Flow(msgspec.Struct, frozen=True, kw_only=True):
    """What a source is going to send, as far as that shapes the target."""

    lanes: int = 1
    """How many stages give files side by side. To a target that does not unpack, they give them in numbered turns."""
    has_session: bool = False
    """Whether a further chain gets a few files once the lanes have ended. It has the last turn, and never ends it."""
    streams_wal: bool = False
    fetches_wal: bool = False
    """Whether the session gives the WAL's files as the server finishes them. They too have a chain of their own."""
    largest_object_bytes: int | None = None
    """It is set if the source gives whole objects that are encrypted already, and must be stored just as they are."""

    @property
    def has_wal_chain(self) -> bool:
        return self.streams_wal or self.fetches_wal


@dataclass(frozen=True, kw_only=True)
class Inlets:
    """The chains into which the source sends a `Flow`.

    The source puts its own filters in front of each chain, and must finish every one of them.
    """

    lanes: list[Chain]
    wal: Chain | None
    session: Chain | None = None
    task_bytes: int = 8 * MIB
    """How much of a large file a lane should give at a time. It is a whole number of pages."""
    turns_ahead: int | None = None
    """If lanes take turns, how many of one lane's turns can wait for the others without holding it up."""
    tenure: Tenure = field(default_factory=NoTenure)
    """Where the target records a replication slot that the run makes."""
    is_durable: bool = False
    """Whether the target eventually posts `Durable` for each milestone, rather than only `Delivered`."""
    give_up_seconds: float = 0
    """How long the target's store is tried, during which the target takes nothing."""


class TargetPlan(ABC):
    """Plans one target. The `plan_target(plan)` of a module in targets/ checks the job and returns one of these."""

    unpacks: ClassVar[bool]
    """Whether the target takes separate files: in any order, with patches and removals."""

    @abstractmethod
    def connect(self, flow: Flow) -> Inlets:
        """Add the target's stages, rings and clean-up steps to the graph. The source's planner calls this once."""


class SourcePlanner(msgspec.Struct, frozen=True, kw_only=True):
    """All that the planner knows of one `source.type`. A module in sources/ has one, named `PLANNER`."""

    plan: Callable[[Plan, TargetPlan], None]
    """Connects the target, and adds the source's stages to the graph."""
    shares_host: bool = False
    """Whether the source runs on the server's host, where it must leave most memory and CPUs to the server."""
    lanes: Callable[[Job, Limits], int] = lambda job, limits: 1
    """Says how many lanes the source would have on this host. The job's memory is sized for them."""
    lane_bytes: Callable[[Job], int] = lambda job: ARCHIVE_LANE_BYTES if job.kind.makes_archives else LANE_BYTES
    sequel: Callable[[Job], Sequel] = lambda job: Sequel.START_OVER
    """Says how, in the given job, the source goes on from what an earlier run has left in a directory."""


def source_planner(name: str) -> SourcePlanner:
    """Import a source's module on demand, so that a job loads only the libraries that it needs."""
    planner: SourcePlanner = importlib.import_module(f"bbpipe.plan.sources.{name}").PLANNER
    return planner
