"""The kinds of job. Code asks `job.kind`, and never works it out again from the settings."""

from enum import Enum, auto


class JobKind(Enum):
    CLONE = auto()
    REFRESH = auto()
    DELTA_REFRESH = auto()
    BACKUP = auto()
    SERVER_BACKUP = auto()
    """The server itself stores it."""
    TRIAL = auto()
    """The server's files come to this host, and are dropped."""
    SERVER_TRIAL = auto()
    """The server reads its files, and drops them."""
    RESTORE = auto()
    DELTA_RESTORE = auto()
    COPY = auto()
    MERGE = auto()
    """A chain of stored backups becomes one full backup."""
    VERIFY = auto()

    @property
    def reads_stored(self) -> bool:
        """Whether the source is a stored backup, and not a running server."""
        return self.is_restore or self in (JobKind.COPY, JobKind.MERGE, JobKind.VERIFY)

    @property
    def is_restore(self) -> bool:
        return self in (JobKind.RESTORE, JobKind.DELTA_RESTORE)

    @property
    def combines(self) -> bool:
        """Whether it makes one cluster of a chain of stored backups."""
        return self.is_restore or self is JobKind.MERGE

    @property
    def is_refresh(self) -> bool:
        """Whether a server is copied over a data directory that keeps its own configuration."""
        return self in (JobKind.REFRESH, JobKind.DELTA_REFRESH)

    @property
    def is_delta(self) -> bool:
        """Whether the user gives up whatever the target directory has that the source lacks."""
        return self in (JobKind.DELTA_REFRESH, JobKind.DELTA_RESTORE)

    @property
    def makes_directory(self) -> bool:
        return self is JobKind.CLONE or self.is_refresh or self.is_restore

    @property
    def makes_archives(self) -> bool:
        return self in (JobKind.BACKUP, JobKind.COPY, JobKind.MERGE)

    @property
    def writes_target(self) -> bool:
        """Whether bbpipe itself writes the result."""
        return self.makes_directory or self.makes_archives

    @property
    def ends_on_server(self) -> bool:
        return self in (JobKind.SERVER_BACKUP, JobKind.SERVER_TRIAL)

    @property
    def keeps_nothing(self) -> bool:
        return not self.writes_target and self is not JobKind.SERVER_BACKUP
