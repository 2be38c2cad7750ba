"""What a restore to the end of a backup leaves out."""

from collections.abc import Container, Iterator, Sequence
from contextlib import suppress

from bbpipe.pgformats.wal.events import format_moment
from bbpipe.pipeline.errors import Choice, IdentityError
from bbpipe.pipeline.quantities import format_bytes
from bbpipe.repository.cluster import Cluster
from bbpipe.repository.findings import Code, Finding
from bbpipe.repository.known_backup import KnownBackup
from bbpipe.repository.recovery.expired import LIST_HINT
from bbpipe.repository.recovery.fitness import lies_on
from bbpipe.repository.recovery.timelines import in_use_at, timelines_of
from bbpipe.repository.wal.archive import UNREADABLE
from bbpipe.repository.wal.index import Index
from bbpipe.repository.wal.trail import Trail


def later_wal(cluster: Cluster, backup: KnownBackup) -> list[Finding]:
    """The restore does not need the archive, so no trouble there is an error."""
    try:
        if index := cluster.index:
            return list(_archived_after(index, backup))
    except (IdentityError, *UNREADABLE) as error:
        return [Finding(Code.WAL_LEFT_OUT, f"any later commits are left out, and cannot be counted: {error.message}")]
    if backup.record and backup.record.archives and not cluster.named_chain:
        message = f"the server archived its WAL, but not into {cluster.home.location}, so later commits are left out"
        return [Finding(Code.WAL_LEFT_OUT, message, "to replay them, set target.recovery.restore_command")]
    return []


def _archived_after(index: Index, backup: KnownBackup) -> Iterator[Finding]:
    timelines = [each for each in timelines_of(index, [backup], only_recent=True) if lies_on(backup, each.history)]
    if not timelines:
        return
    trail = Trail(index, in_use_at(timelines).history)
    newest, commits = next(trail.newest_first(backup.reached_lsn), None), None
    with suppress(*UNREADABLE):
        commits = index.last_commits(trail.newest_first(backup.reached_lsn))
        if not commits or commits.last_lsn < backup.reached_lsn:
            return
    assert newest
    left_bytes = index.end_of(newest) - backup.reached_lsn
    last_commit = format_moment(commits.latest_microseconds) if commits else None
    until = f", with the commits up to {last_commit}" if last_commit else ""
    yield Finding(
        Code.WAL_LEFT_OUT,
        f"this stops at the end of {backup.location}, and leaves out {format_bytes(left_bytes)} of archived WAL{until}",
        LIST_HINT if index.alone.is_alone(backup) else "to have those too, give --target-latest",
        facts={"bytes": left_bytes, "last_commit": last_commit},
    )


def went_back(older: KnownBackup, newer: KnownBackup) -> bool:
    """Whether the newer one is of a primary that had not got as far as the older one, as after a rollback."""
    if newer.is_of_standby or not (older.start and newer.start) or newer.reached_lsn >= older.reached_lsn:
        return False
    # A quick backup may start and end while a slow one runs.
    return newer.start.lsn < older.start.lsn or newer.started_seconds >= older.ended_seconds


def further_backups(
    chosen: KnownBackup, backups: Sequence[KnownBackup], further: Container[KnownBackup]
) -> Iterator[Finding]:
    """An older backup among those that reach `further` has rows that the chosen one lacks.

    The server may have been restored to an earlier point on purpose. That is settled once a primary has given two
    backups since.
    """
    rivals = [each for each in backups[: backups.index(chosen)] if each in further and not each.trouble]
    if not rivals:
        return
    rival = rivals[-1]
    since = {each.id or each.location for each in backups[backups.index(rival) + 1 : backups.index(chosen) + 1]}
    is_settled = len(since) > 1 and not chosen.is_of_standby
    choices = [
        Choice(f"take {chosen.location}", {"source.accept": Code.RIVAL_BACKUP.value}),
        Choice(f"take {rival.location}", {"source.path": rival.location}),
    ]
    yield Finding(
        Code.OLD_TIMELINE if is_settled else Code.RIVAL_BACKUP,
        f"{rival.location} is older than {chosen.location}, but reaches further in the WAL",
        "the cluster was restored to an earlier point since, or a standby lagged",
        choices[0].outcome,
        {"backup": rival.location},
        choices,
    )
