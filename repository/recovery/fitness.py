"""Whether a recovery can start from a backup, as far as that shows without reading the backup's data."""

from collections.abc import Sequence
from contextlib import suppress

from bbpipe.pgformats.wal import History
from bbpipe.pipeline.errors import Choice, RunError
from bbpipe.repository.cluster import Cluster
from bbpipe.repository.findings import Blocked, Code, Finding
from bbpipe.repository.known_backup import Member
from bbpipe.repository.record import describe_damaged_pages
from bbpipe.repository.wal.archive import UNREADABLE
from bbpipe.repository.wal.index import Index
from bbpipe.repository.wal.ownership import is_of_other_server
from bbpipe.repository.wal.trail import Trail

DOUBTS = (Code.DAMAGED_PAGES, Code.MAY_LACK_ROWS, Code.NO_MANIFEST)
"""A backup with one of these can be restored, but is taken only if no sound one gets as far."""


class Unfit(Blocked):
    """One backup cannot serve, but an older one may."""


def require_undamaged(cluster: Cluster, member: Member) -> None:
    if not (flaw := cluster.catalog.flaw(member)):
        return
    message = f"{member.location} cannot be used: {flaw}"
    if any(item.is_archived for item in member.backup.items.values()):
        raise Unfit(Finding(Code.UNREACHABLE, message, "restore its objects from the archive storage class first"))
    salvage = Choice("save what can be read of it", {"source.path": member.location, "source.salvage": "true"})
    hint = "`bbpipe list` shows the other backups"
    raise Unfit(Finding(Code.DAMAGED_BACKUP, message, hint, choices=[salvage] if member.damage else []))


def require_same_server(trail: Trail, member: Member) -> None:
    if is_foreign(trail, member):
        raise foreign_wal(member)


def foreign_wal(member: Member) -> Unfit:
    return Unfit(
        Finding(
            Code.FOREIGN_WAL,
            f"the archive's WAL is another server's than {member.location}",
            "two servers have written that timeline; give each a place of its own",
            choices=[] if lacks_wal(member) else [alone(member)],
        )
    )


def alone(member: Member) -> Choice:
    return Choice(f"restore {member.location} alone", {"source.path": member.location, "source.wal_archive": "false"})


def is_foreign(trail: Trail, member: Member) -> bool:
    """WAL that cannot be read shows nothing. A recovery that needs it finds that out for itself."""
    with suppress(*UNREADABLE):
        return is_of_other_server(trail, member)
    return False


def doubts_about(cluster: Cluster, member: Member) -> list[Finding]:
    chain: Sequence[Member] = [member]
    with suppress(RunError):
        chain = cluster.chain_of(member)
    findings = []

    def add(code: Code, about: Member, message: str, hint: str) -> None:
        outcome = f"take {member.location} all the same"
        findings.append(Finding(code, f"{about.location} {message}", hint, outcome, {"backup": about.location}))

    if marked := next((each for each in chain if each.damaged_pages is not None), None):
        message = f"is damaged: {describe_damaged_pages(marked.damaged_pages or {})}"
        add(Code.DAMAGED_PAGES, marked, message, "a query that reads those pages will fail")
    if doubtful := next((each for each in chain if each.doubt and each.damaged_pages is None), None):
        add(Code.MAY_LACK_ROWS, doubtful, f"may lack rows: {doubtful.doubt}", "a full backup has no such doubt")
    if bare := next((each for each in chain if not (each.backup.manifest or each.backup.is_encrypted)), None):
        hint = "a manifest is written last, so this backup may be incomplete, unless it was taken without one"
        add(Code.NO_MANIFEST, bare, "has no manifest, so its files cannot be verified", hint)
    return findings


def lacks_wal(member: Member) -> bool:
    """Whether it is seen to lack its WAL. Another program's tar may have that inside its main archive."""
    return not member.has_wal and bool(member.record or (member.backup.is_plain and member.backup.manifest))


def has_wal(cluster: Cluster, member: Member) -> bool:
    """Whether the backup, or else the archive, is seen to have all the WAL of the backup's own time."""
    if member.has_wal or not (member.start and member.end):
        return member.has_wal
    with suppress(*UNREADABLE):
        if index := cluster.index:
            return trail_from(index, member).reach_back(member.start.lsn, member.end.lsn) <= member.start.lsn
    return False


def fault_of(cluster: Cluster, member: Member) -> str | None:
    """Why a backup is not a good one, or None."""
    if flaw := cluster.catalog.flaw(member):
        return flaw
    if doubts := doubts_about(cluster, member):
        return doubts[0].message.replace(member.location, "it", 1)
    return None if has_wal(cluster, member) else "neither it nor the archive is seen to hold the WAL that it needs"


def lies_on(member: Member, history: History) -> bool:
    point = member.end or member.start
    return point is not None and history.holds(point)


def trail_from(index: Index, member: Member, history: History | None = None, *, is_standby: bool = False) -> Trail:
    """The archive as recovery from that backup sees it: along the backup's own timeline, unless a history is given."""
    point = member.end or member.start
    assert point
    return Trail(index.era_of(point), history or index.history(point.timeline), takes_unfinished=not is_standby)
