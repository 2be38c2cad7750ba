"""A job: every setting, with its type and default. docs/configuration.md says what each one does."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, field

from bbpipe.config.kind import JobKind

Size = Annotated[int, Meta(gt=0, le=1 << 60, title="size")]
"""A number of bytes. A config file may also give it with a unit, as in "4MiB"."""
Rate = Annotated[int, Meta(ge=32 << 10, le=1 << 60, title="rate")]
"""A number of bytes per second. A config file may also give it with a unit, as in "800MB/s"."""
Seconds = Annotated[float, Meta(ge=0, le=1_000_000)]
Days = Annotated[float, Meta(ge=0, le=10_000)]
Processes = Annotated[int, Meta(ge=1, le=64)]
SourceType = Literal["replication", "sql", "local", "backup"]
"""Each source type is planned by the module of the same name in bbpipe/plan/sources/."""


class Section(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class Source(Section, frozen=True, kw_only=True):
    type: SourceType

    dsn: str = ""
    options: dict[str, str] = {}
    """These libpq connection options override those in `dsn`."""
    password: str | None = None
    connections: Processes | None = None
    checkpoint: Literal["fast", "spread"] = "fast"
    mptcp: Literal["off", "prefer", "require"] | None = None
    """None means "prefer" if the environment has PGMPTCP=1, and "off" otherwise."""
    timeout_seconds: Seconds = 120
    retries: Annotated[int, Meta(ge=0, le=1_000_000)] = 8
    max_rate: Rate | None = None
    label: str = "bbpipe base backup"
    estimate_size: bool = True
    verify_pages: bool = True
    allow_damaged_pages: bool = False
    outside_config: bool = True
    """Whether configuration files that lie outside the data directory go into the copy."""
    manifest: Literal["on", "off", "force-encode"] = "on"
    manifest_checksums: Literal["crc32c", "none", "sha224", "sha256", "sha384", "sha512"] = "crc32c"
    compression: str | None = None
    """How the server is to compress what it sends."""
    incremental_from: str | None = None
    full: bool = False
    """Take a full backup, whatever `incremental_from` says."""
    full_after_days: Days | None = None
    compare: bool = False
    """Find an incremental backup's pages by reading everything, even where WAL summaries would do."""
    compare_after_days: Days | None = None
    pgdata: str | None = None

    path: list[str] = []
    at: str | None = None
    merge: bool = False
    """Whether a tar target gets one full backup of the whole chain, and not a copy."""
    salvage: bool = False
    wal_archive: bool = True
    """Whether a restore from a place goes on past the backup's end, through the archived WAL."""
    cluster: Annotated[int, Meta(ge=1)] | None = None
    """The system identifier of the cluster that is meant, in a place that holds several."""
    accept: list[str] = []
    """The codes of the findings despite which the job is to go on."""

    def __repr__(self) -> str:
        return f"Source(type={self.type!r}, ...)"  # The rest may hold a password.


class Target(Section, frozen=True, kw_only=True):
    type: Literal["directory", "tar", "blackhole", "server-blackhole", "server"]
    path: str = ""
    handler: str = "server"
    """The name of the server-side backup target. It applies only when `type` is "server"."""
    owner: str | None = None
    compression: str | None = None
    range_hashes: bool = True
    standby: bool = False
    recovery: dict[str, str] = {}
    """PostgreSQL's recovery settings, such as restore_command."""
    replace: bool = False
    """The copy takes over from its source."""
    no_archive: bool = False
    """The copy never takes over from its source, and so stays out of its archive."""
    verbatim: bool = False
    """The copy keeps its source's configuration, as pg_basebackup's does. This is for a backup in the plain format."""
    tablespaces: dict[str, str] = {}
    tablespace_dir: str | None = None
    """The folder for the tablespaces that `tablespaces` does not map."""
    sandboxed: bool = False
    """The copy will be started only in a sandbox, as in a drill, where it can reach no path of this host's."""
    keep_failed: bool = False
    resume: bool = True
    refresh: bool = False
    read_back: bool = False
    delta: bool = False
    force: bool = False

    time: str | None = None
    lsn: str | None = None
    name: str | None = None
    xid: Annotated[int, Meta(ge=3, le=(1 << 63) - 1)] | None = None
    latest: bool = False
    """This and the four before it are the points to which a restore can recover from the place's WAL archive."""
    inclusive: bool = True
    timeline: str | None = None
    action: Literal["promote", "pause", "shutdown"] | None = None

    def __repr__(self) -> str:
        return f"Target(type={self.type!r}, path={self.path!r}, ...)"  # `recovery` may hold a password.


class Wal(Section, frozen=True, kw_only=True):
    method: Literal["stream", "fetch", "none"] | None = None
    """None means "stream" where the target allows it, and "fetch" otherwise or from files to stdout."""
    slot: str | None = None
    create_slot: bool = False
    temporary_slot: bool = True
    dir: str | None = None
    status_interval_seconds: Seconds = 10
    stall_seconds: Seconds = 300
    verify: bool = True


class Io(Section, frozen=True, kw_only=True):
    engine: Literal["auto", "io_uring", "threads"] = "auto"
    direct: Literal["auto", "on", "off"] = "auto"
    sync: Literal["auto", "fsync", "syncfs", "off"] = "auto"
    memory: Size | None = None
    write_size: Size | None = None
    read_size: Annotated[int, Meta(ge=8 << 10, le=256 << 20, title="size")] | None = None
    stripe_sizing: bool = True
    queue_depth: Annotated[int, Meta(ge=1, le=4096)] | None = None
    writers: Processes | None = None
    readers: Processes | None = None
    compressors: Processes | None = None
    cpu_weight: Annotated[int, Meta(ge=1, le=100)] = 25
    cpus: dict[str, str] = {}


class S3(Section, frozen=True, kw_only=True):
    endpoint: str | None = None
    region: str | None = None
    encryption: Literal["AES256", "aws:kms", "aws:kms:dsse"] | None = None
    kms_key: str | None = None
    storage_class: str | None = None
    ca_file: str | None = None
    as_of: str | None = None
    """The time as of which a versioned bucket is read."""
    profiles: dict[str, str] = {}
    """For a bucket that needs other keys or another endpoint than the rest, its profile in the AWS config files."""
    sign_parts: bool = False
    """Whether each part's SHA-256 is signed even where the store would check a CRC32C."""
    max_parts: Annotated[int, Meta(ge=1, le=1_000_000)] = 10_000
    max_object_size: Size = 5 << 40
    timeout_seconds: Annotated[float, Meta(ge=0.1, le=3600)] = 30
    retry_seconds: Seconds = 300


class Azure(Section, frozen=True, kw_only=True):
    account: str | None = None
    endpoint: str | None = None
    sas_file: str | None = None
    tier: Literal["Hot", "Cool", "Cold"] | None = None
    ca_file: str | None = None
    max_blocks: Annotated[int, Meta(ge=1, le=50_000)] = 50_000
    timeout_seconds: Annotated[float, Meta(ge=0.1, le=3600)] = 30
    retry_seconds: Seconds = 300


class Encryption(Section, frozen=True, kw_only=True):
    recipients: list[str] = []
    identity: list[str] = []
    """The paths of identity files."""
    allow_plain: bool = False
    share_recipients: bool = True


class Archiving(Section, frozen=True, kw_only=True):
    compression: str = "zstd:1"
    parallel: Processes | None = None
    partial_seconds: Annotated[float, Meta(ge=0.01, le=86_400)] = 5
    strict: bool = False
    wait_seconds: Seconds = 300


class Monitoring(Section, frozen=True, kw_only=True):
    ask_server: bool = True
    max_wait_seconds: Annotated[float, Meta(ge=0.1, le=1_000_000)] = 120
    slot: str | None = None
    """The archive service's replication slot."""


class Retention(Section, frozen=True, kw_only=True):
    """What `expire` keeps: all that any one rule asks for."""

    keep: Annotated[int, Meta(ge=1, le=1_000_000)] | None = None
    keep_days: Annotated[float, Meta(ge=0.001, le=100_000)] | None = None
    keep_weekly: Annotated[int, Meta(ge=0, le=1_000_000)] | None = None
    keep_monthly: Annotated[int, Meta(ge=0, le=1_000_000)] | None = None
    keep_yearly: Annotated[int, Meta(ge=0, le=1_000_000)] | None = None


class Merge(Section, frozen=True, kw_only=True):
    """When a chain is merged: as soon as it has reached either limit."""

    after_incrementals: Annotated[int, Meta(ge=1, le=100_000)] | None = None
    after_size: Size | None = None
    """What its incremental backups take together, as they are stored."""
    after_backup: bool = True
    """Whether a backup job does that merge itself. If not, `bbpipe merge` does, perhaps on another host."""
    give_way: bool = False
    """Whether the merge lowers its priority, as a local backup does. One that follows such a backup always does."""
    now: bool = False
    """Merge whatever the limits say."""

    @property
    def has_limits(self) -> bool:
        return bool(self.after_incrementals or self.after_size)


class Job(Section, frozen=True):
    source: Source
    target: Target
    wal: Wal = field(default_factory=Wal)
    io: Io = field(default_factory=Io)
    s3: S3 = field(default_factory=S3)
    archive: Archiving = field(default_factory=Archiving)
    azure: Azure = field(default_factory=Azure)
    encryption: Encryption = field(default_factory=Encryption)
    status: Monitoring = field(default_factory=Monitoring)
    retention: Retention = field(default_factory=Retention)
    merge: Merge = field(default_factory=Merge)

    @property
    def kind(self) -> JobKind:
        """What the job does. Even one whose settings contradict each other has a kind, until `settle` refuses it."""
        target, is_stored = self.target, self.source.type == "backup"
        match target.type:
            case "directory" if is_stored:
                return JobKind.DELTA_RESTORE if target.delta else JobKind.RESTORE
            case "directory" if target.delta:
                return JobKind.DELTA_REFRESH
            case "directory":
                return JobKind.REFRESH if target.refresh else JobKind.CLONE
            case "tar" if is_stored and self.source.merge:
                return JobKind.MERGE
            case "tar":
                return JobKind.COPY if is_stored else JobKind.BACKUP
            case "blackhole":
                return JobKind.VERIFY if is_stored else JobKind.TRIAL
        return JobKind.SERVER_BACKUP if target.type == "server" else JobKind.SERVER_TRIAL
