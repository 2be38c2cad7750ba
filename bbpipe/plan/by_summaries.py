"""Judges whether a server's WAL summaries can tell what has changed since a backup."""

import msgspec

from bbpipe.config.kind import JobKind
from bbpipe.pgformats.lsn import WalRange
from bbpipe.pipeline.errors import RunError
from bbpipe.plan.candidate import FULL_HINT, Candidate
from bbpipe.repository.known_backup import first_in_doubt
from bbpipe.repository.record import Witness
from bbpipe.server import summaries
from bbpipe.server.beside import no_sql_access
from bbpipe.server.changed_blocks import Changes
from bbpipe.server.lineage.proof import Descent, Judgement, Past, Server, judge
from bbpipe.server.lineage.wal_sources import wal_in_segments
from bbpipe.server.lineage.witness import postmaster_of, with_wal


class Summarized(msgspec.Struct, frozen=True, kw_only=True):
    postmaster: str | None
    """The server's start time when the parent was checked. It shows whether the server has restarted since."""
    changes: Changes
    """What the summaries list since the parent's start. Unless an audit needs all, that is only the truncations."""
    until_lsn: int
    """How far they reached."""
    is_checked: bool
    """Whether the new backup's blocks can be checked against the WAL summaries."""
    doubt: str | None
    """Why the new backup may lack rows, or None if there is no such doubt."""


def hold_against_summaries(candidate: Candidate, server: Server, kind: JobKind, *, for_audit: bool) -> Summarized:
    """Raises RunError if summaries are lacking, or if there is evidence that the server does not descend from it.

    A mere lack of evidence is noted in the result's `doubt`.
    """
    where, start = candidate.location, candidate.summary.start
    summaries.require_summarizer(server.connection)
    verdict = judge(server, _past(candidate, server))
    if verdict.descent is Descent.DISPROVED:
        raise RunError(f"the server does not descend from {where}: {verdict.reason}", FULL_HINT)
    is_unknown = server.cluster.has_page_checksums and candidate.had_page_checksums(may_scan=False) is None
    if verdict.descent is Descent.PROVED and is_unknown:
        verdict = Judgement(Descent.UNKNOWN, "whether it had page checksums, as the server has, cannot be told")

    doubts, changes, until_lsn = [], Changes(), 0
    if server.sql:
        changes, until_lsn = summaries.read_so_far(server.sql, server.history, start, only_truncations=not for_audit)
    unchecked = "its blocks cannot be checked, so after a VACUUM rows can be lost and deleted rows can come back"
    if server.sql_refusal is not None:
        doubts.append(f"{no_sql_access(server.sql_refusal).message}; {unchecked}")
    elif kind is JobKind.SERVER_BACKUP:
        doubts.append(f"the server stores it; {unchecked}")
    is_checked = not doubts and kind is not JobKind.SERVER_TRIAL
    if verdict.descent is Descent.UNKNOWN:
        doubts.append(f"nothing shows that the server descends from {where}: {verdict.reason}")
    if first_in_doubt(candidate.chain) or (candidate.record and candidate.record.doubt):
        doubts.append("it builds on a backup that may lack rows")
    return Summarized(
        postmaster=postmaster_of(server.sql) if server.sql else None,
        changes=changes,
        until_lsn=until_lsn,
        is_checked=is_checked,
        doubt="; and ".join(doubts) or None,
    )


def _past(candidate: Candidate, server: Server) -> Past:
    start, end, backup = candidate.summary.start, candidate.summary.end, candidate.backup
    witness = candidate.record.witness if candidate.record else Witness()
    # If the witness has no samples, they can be taken from the backup's own WAL. Finding that WAL in archives costs a
    # pass over them, so first check that the server still has WAL to compare it with.
    if backup and not witness.samples and server.history.holds(end) and end.lsn <= server.reached_lsn:
        segment_bytes = server.cluster.wal_segment_bytes
        if backup.is_plain or server.read_wal(WalRange(end.timeline, end.lsn - 1, end.lsn)):
            read_wal = wal_in_segments(backup.read_wal_segment, server.history, segment_bytes)
            witness = with_wal(witness, read_wal, server.history, start, end, segment_bytes)
    return Past(start, end, witness)
