"""What stages tell each other, and the report, about a run."""

from typing import Literal

import msgspec

from bbpipe.pipeline.messages import Fact


class ClusterInfo(Fact, frozen=True):
    """The source posts this while it prepares."""

    major: int
    system_id: int
    wal_segment_bytes: int
    directory_mode: int
    """0o700, or 0o750 with group access."""
    has_page_checksums: bool
    has_usual_sizes: bool
    """Pages of 8 KiB in segments of 1 GB. Whatever works on single blocks needs that."""
    backend_pid: int

    @property
    def file_mode(self) -> int:
        return self.directory_mode & 0o666


class TimelineHistory(Fact, frozen=True):
    """The source's."""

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
    """On the source. It is relative for a tablespace inside the data directory."""
    estimated_bytes: int | None


class BackupStarted(Fact, frozen=True):
    """The source posts this before it gives a sink any file."""

    lsn: int
    timeline: int
    tablespaces: list[Tablespace]
    estimated_bytes: int | None
    """For the data directory, without the tablespaces."""
    directory_mode: int

    @property
    def total_bytes(self) -> int | None:
        if self.estimated_bytes is None:
            return None
        return self.estimated_bytes + sum(space.estimated_bytes or 0 for space in self.tablespaces)


class ArchiveStarted(Fact, frozen=True):
    oid: int


class BackupEnded(Fact, frozen=True):
    lsn: int
    timeline: int


class ReplyEnded(Fact, frozen=True):
    """Parse has seen the end of the server's reply, so receive may stop."""


class Verified(Fact, frozen=True):
    """Files that matched a manifest. Each lane posts its own count."""

    files: int


class Durable(Fact, frozen=True):
    """All that the stage gave its sink before that mark is on stable storage."""

    stage: str
    token: int

    @property
    def key(self) -> str:
        return self.stage


class Recorded(Fact, frozen=True):
    """The target's journal or claim is durable, and names the replication slot that is about to be made."""


class SlotSettled(Fact, frozen=True):
    """The target's clean-up has kept the replication slot for the next run, or has dropped it."""


class Reused(Fact, frozen=True):
    """Files that were there from before. Their content was never compared with a manifest of the server's."""

    files: int
    counted_as_verified: int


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


class SlotOwned(Fact, frozen=True):
    """Whether the named replication slot, if it exists, is for this run to drop."""

    is_ours: bool
