"""What it means to a recovery that `expire` has given up the WAL after a backup, or that of the backup's own time."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from bbpipe.repository.cluster import Cluster
from bbpipe.repository.findings import Code, Finding
from bbpipe.repository.known_backup import KnownBackup
from bbpipe.repository.recovery.fitness import alone, has_wal, lacks_wal
from bbpipe.repository.recovery.goal import Point
from bbpipe.repository.wal.archive import UNREADABLE

LIST_HINT = "`bbpipe list` shows what can be recovered"


def is_alone(cluster: Cluster, backup: KnownBackup) -> bool:
    with suppress(*UNREADABLE):
        return bool(cluster.index and cluster.index.alone.is_alone(backup))
    return False


def is_only_parent(cluster: Cluster, backup: KnownBackup) -> bool:
    """Whether it cannot be restored any more, by design. It stays for the backups that build on it."""
    with suppress(*UNREADABLE):
        if not backup.has_wal and cluster.index and cluster.index.alone.is_only_parent(backup):
            return not has_wal(cluster, backup)
    return False


def without_only_parents(cluster: Cluster, backups: Sequence[KnownBackup]) -> list[KnownBackup]:
    return [each for each in backups if not is_only_parent(cluster, each)]


def lost_own_wal(cluster: Cluster) -> Iterator[Finding]:
    """A gap after a backup that stands alone is no loss. So a gap in its own WAL must be looked for by itself."""
    for backup in without_only_parents(cluster, cluster.backups):
        if lacks_wal(backup) and is_alone(cluster, backup) and not has_wal(cluster, backup):
            message = f"the archive lacks WAL that {backup.location} needs"
            hint = "bring that back from a copy of the place, or give the backup up with `bbpipe remove`"
            yield Finding(Code.WAL_GAP, message, hint, facts={"backup": backup.location})


def only_parent_finding(backup: KnownBackup) -> Finding:
    message = f"{backup.location} is kept only as a parent of other backups, and the WAL that it needs has expired"
    hint = "use a backup that builds on it; `bbpipe list` shows them"
    return Finding(Code.UNREACHABLE, message, hint, facts={"backup": backup.location})


def expired_target_finding(point: Point, backup: KnownBackup) -> Finding:
    message = f"{point} cannot be reached, since the WAL after {backup.location} has expired"
    return Finding(Code.UNREACHABLE, message, LIST_HINT, facts={"backup": backup.location}, choices=[alone(backup)])
