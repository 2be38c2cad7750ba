"""What stages tell each other, and the report, about a run."""

from enum import StrEnum
from typing import TYPE_CHECKING, Literal

import msgspec

from bbpipe.pgformats.versions import Since
from bbpipe.pipeline.messages import Fact

# A command's own process reads facts too, and has no use for ZeroMQ, which a context loads.
if TYPE_CHECKING:
    from bbpipe.pipeline.context import Context


class Step(StrEnum):
    """What a run is doing or waiting for. The values are the words that `Progress.phase` has."""

    STARTING = "starting"
    CHECKPOINT = "waiting for the server's checkpoint"
    SPREAD_CHECKPOINT = "waiting for the server's spread checkpoint"
    SUMMARIZER = "waiting for the WAL summarizer"
    COPYING = "copying"
    FINISHING = "finishing"
    SYNCING = "syncing"
    COMMITTING = "committing"


class Phase(Fact, frozen=True):
    """The run has come to `step`. The display shows it, with the hint if there is one."""

    step: Step
    hint: str | None = None


class ClusterInfo(Fact, frozen=True):
    """What a running server says of its cluster. A source that has a server posts this while it prepares."""

    major: int
    system_id: int
    wal_segment_bytes: int
    directory_mode: int
    """0o700, or 0o750 with group access."""
    has_page_checksums: bool
    has_usual_sizes: bool
    """Whether pages are 8 KiB and relation segments 1 GB, which all code that works on single blocks assumes."""
    backend_pid: int
    archives: bool

    @property
    def file_mode(self) -> int:
        return self.directory_mode & 0o666

    @property
    def manifest_system_id(self) -> int | None:
        """The system identifier, if this version's manifests have one."""
        return self.system_id if self.major >= Since.SYSTEM_ID_IN_MANIFEST else None


class TimelineHistory(Fact, frozen=True):
    """The source server's present timeline, and its history file. That is empty on timeline 1, or if it is lost."""

    timeline: int
    content: bytes


class PrimaryConninfo(Fact, frozen=True):
    """How a standby reaches the source. It may hold a password."""

    text: str


class WalHeld(Fact, frozen=True):
    """The replication slot, if there is to be one, is in place. The backup may start."""

    slot: str | None


class Tablespace(msgspec.Struct, frozen=True):
    oid: int
    location: bytes
    """Its path on the source, which is relative for a tablespace inside the data directory."""
    estimated_bytes: int | None


class BackupStarted(Fact, frozen=True):
    """The source posts this before it gives a sink any file."""

    lsn: int
    timeline: int
    tablespaces: list[Tablespace]
    estimated_bytes: int | None
    """The size of the data directory without the tablespaces, if the source can tell."""
    directory_mode: int

    @property
    def total_bytes(self) -> int | None:
        if self.estimated_bytes is None:
            return None
        return self.estimated_bytes + sum(space.estimated_bytes or 0 for space in self.tablespaces)


class ArchiveStarted(Fact, frozen=True):
    """The server has begun to send the archive of that tablespace, or with 0, of the data directory."""

    oid: int


class BackupEnded(Fact, frozen=True):
    """The point in the WAL up to which the copy must recover."""

    lsn: int
    timeline: int


class ReplyEnded(Fact, frozen=True):
    """Parse has seen the end of the server's reply, so receive may stop."""


class Verified(Fact, frozen=True):
    """How many files matched a manifest. Each lane posts its own count."""

    files: int


class Claiming(Fact, frozen=True):
    """The target is about to put its claim, so the clean-up must look whether that went in."""


class TenureTaken(Fact, frozen=True):
    """The target's journal or claim is durable, and names the replication slot that is about to be made."""


class Reused(Fact, frozen=True):
    """How many files the target had from before. This run has not compared their content with a manifest."""

    files: int
    counted_as_verified: int
    """How many of them are in a `Verified` count all the same, since their incremental files matched."""


class Comparable(Fact, frozen=True):
    """If this clone breaks off, a later run can go on by comparing the directory's pages with the server's."""


class Synced(Fact, frozen=True):
    """How long the target took to become durable and commit, after its last byte."""

    seconds: float


class Transport(Fact, frozen=True, kw_only=True):
    """The connection that carries the backup. It is posted again when it changes."""

    kind: Literal["tcp", "mptcp", "unix"]
    tls: bool
    subflows: int = 1
    link_was_full: bool = False
    """The server had data queued for the link nearly all the time."""


class _OfStage(Fact, frozen=True):
    """Replaces the earlier fact of its type about the same stage."""

    stage: str

    @property
    def key(self) -> str:
        return self.stage


class DataConnection(_OfStage, frozen=True):
    """A lane has a connection of its own to the server."""

    digest: str | None
    """The checksum that the server sends with the bytes, if any."""


class PagesChecked(Fact, frozen=True):
    """The lanes hold each page that they read against its own checksum."""

    allows_damage: bool


class PagesDamaged(_OfStage, frozen=True):
    """The damaged pages of the source that one stage knows of, in a copy that is to be finished all the same."""

    blocks: dict[str, list[int]]
    """The numbers of the damaged blocks in each file."""


class _MilestoneAnswer(_OfStage, frozen=True):
    """What the target says of a milestone, to the stage that set it."""

    token: int

    @property
    def recipient(self) -> str:
        return self.stage


class Delivered(_MilestoneAnswer, frozen=True):
    """The target has all that the stage gave its sink before that milestone, but a crash or a failure may yet lose it.

    That is so for the WAL of an archive that is not finished, with io.sync off, and for a target that keeps nothing.
    """


class Durable(_MilestoneAnswer, frozen=True):
    """All that the stage gave its sink before that milestone is on stable storage, and can be read back from there."""


class TenureSlot(msgspec.Struct, frozen=True):
    """A replication slot that a run has made, or was about to make."""

    name: str
    system_id: int | None
    """The system identifier of the cluster that has the slot, if the tenure tells."""


class SlotIntent(Fact, frozen=True):
    """The replication slot that the tenure is to name. None if wal.slot is the user's own, and so must stay."""

    slot: TenureSlot | None


class SlotOwned(Fact, frozen=True):
    """Whether the replication slot, if it exists, is for this run to drop."""

    is_ours: bool


class SlotInherited(Fact, frozen=True):
    """The target has removed a killed run's claim that named the replication slot, so only this run knows of it."""


class SlotLeft(Fact, frozen=True):
    """The clean-up could not drop the replication slot, so the tenure that names it must stay."""


def delivered_token(stage: str, context: "Context") -> int | None:
    """The token of the stage's last milestone that the target has passed, durably or not."""
    facts = (context.latest(Delivered, stage), context.latest(Durable, stage))
    return max((fact.token for fact in facts if fact), default=None)


def durable_token(stage: str, context: "Context") -> int | None:
    """The token of the stage's last milestone that is durable."""
    fact = context.latest(Durable, stage)
    return fact.token if fact else None
