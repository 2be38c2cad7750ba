"""Whether a recovery can start from a backup, as far as that shows without reading the backup's data."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from bbpipe.pgformats.wal import History
from bbpipe.pipeline.errors import Choice, RunError
from bbpipe.repository.cluster import Cluster
from bbpipe.repository.findings import Blocked, Code, Finding
from bbpipe.repository.known_backup import KnownBackup, first_in_doubt
from bbpipe.repository.record import describe_damaged_pages
from bbpipe.repository.wal.archive import UNREADABLE
from bbpipe.repository.wal.index import Index
from bbpipe.repository.wal.ownership import is_of_other_server
from bbpipe.repository.wal.trail import Trail

DOUBTS = (Code.DAMAGED_PAGES, Code.MAY_LACK_ROWS, Code.NO_MANIFEST)
"""A backup with one of these can be restored, but is taken only if no sound one gets as far."""


class Unfit(Blocked):
    """One backup cannot serve, but an older one may."""


def require_undamaged(cluster: Cluster, backup: KnownBackup) -> None:
    if not (flaw := cluster.catalog.flaw(backup)):
        return
    message = f"{backup.location} cannot be used: {flaw}"
    if any(item.is_archived for item in backup.stored.items.values()):
        raise Unfit(Finding(Code.UNREACHABLE, message, "restore its objects from the archive storage class first"))
    salvage = Choice("save what can be read of it", {"source.path": backup.location, "source.salvage": "true"})
    hint = "`bbpipe list` shows the other backups"
    raise Unfit(Finding(Code.DAMAGED_BACKUP, message, hint, choices=[salvage] if backup.damage else []))


def require_same_server(trail: Trail, backup: KnownBackup) -> None:
    if is_foreign(trail, backup):
        raise foreign_wal(backup)


def foreign_wal(backup: KnownBackup) -> Unfit:
    return Unfit(
        Finding(
            Code.FOREIGN_WAL,
            f"the archive's WAL is another server's than {backup.location}",
            "two servers have written that timeline; give each a place of its own",
            choices=[] if lacks_wal(backup) else [alone(backup)],
        )
    )


def alone(backup: KnownBackup) -> Choice:
    return Choice(f"restore {backup.location} alone", {"source.path": backup.location, "source.wal_archive": "false"})


def is_foreign(trail: Trail, backup: KnownBackup) -> bool:
    """WAL that cannot be read shows nothing. A recovery that needs it finds that out for itself."""
    with suppress(*UNREADABLE):
        return is_of_other_server(trail, backup)
    return False


def doubts_about(cluster: Cluster, backup: KnownBackup) -> list[Finding]:
    outcome = f"take {backup.location} all the same"
    return [
        Finding(code, f"{about.location} {fault}", hint, outcome, {"backup": about.location})
        for code, about, fault, hint in _doubts(cluster, backup)
    ]


def _doubts(cluster: Cluster, backup: KnownBackup) -> Iterator[tuple[Code, KnownBackup, str, str]]:
    """For each doubt: its code, the backup in the chain that it is about, the words to follow its name, and a hint."""
    chain: Sequence[KnownBackup] = [backup]
    with suppress(RunError):
        chain = cluster.chain_of(backup)
    if marked := next((each for each in chain if each.damaged_pages is not None), None):
        fault = f"is damaged: {describe_damaged_pages(marked.damaged_pages or {})}"
        yield Code.DAMAGED_PAGES, marked, fault, "a query that reads those pages will fail"
    if (doubtful := first_in_doubt(chain)) and doubtful.damaged_pages is None:
        yield Code.MAY_LACK_ROWS, doubtful, f"may lack rows: {doubtful.doubt}", "a full backup has no such doubt"
    if bare := next((each for each in chain if not (each.stored.manifest or each.stored.is_encrypted)), None):
        hint = "a manifest is written last, so this backup may be incomplete, unless it was taken without one"
        yield Code.NO_MANIFEST, bare, "has no manifest, so its files cannot be verified", hint


def lacks_wal(backup: KnownBackup) -> bool:
    """Whether it is seen to lack its WAL. Another program's tar may have that inside its main archive."""
    return not backup.has_wal and bool(backup.record or (backup.stored.is_plain and backup.stored.manifest))


def has_wal(cluster: Cluster, backup: KnownBackup) -> bool:
    """Whether the backup, or else the archive, is seen to have all the WAL of the backup's own time."""
    if backup.has_wal or not (backup.start and backup.end):
        return backup.has_wal
    with suppress(*UNREADABLE):
        if index := cluster.index:
            return trail_from(index, backup).reach_back(backup.start.lsn, backup.end.lsn) <= backup.start.lsn
    return False


def fault_of(cluster: Cluster, backup: KnownBackup) -> str | None:
    """Why a backup is not a good one, or None."""
    if flaw := cluster.catalog.flaw(backup):
        return flaw
    for _, about, fault, _ in _doubts(cluster, backup):
        return f"{'it' if about is backup else about.location} {fault}"
    return None if has_wal(cluster, backup) else "neither it nor the archive is seen to hold the WAL that it needs"


def lies_on(backup: KnownBackup, history: History) -> bool:
    point = backup.end or backup.start
    return point is not None and history.holds(point)


def trail_from(index: Index, backup: KnownBackup, history: History | None = None, *, is_standby: bool = False) -> Trail:
    """The archive as recovery from that backup sees it: along the backup's own timeline, unless a history is given."""
    point = backup.end or backup.start
    assert point
    return Trail(index.era_of(point), history or index.history(point.timeline), takes_unfinished=not is_standby)
