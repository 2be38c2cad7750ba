"""Finds the plain segment at which a recovery with an identity would stop."""

from collections.abc import Iterator
from contextlib import suppress

from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.lsn import format_lsn
from bbpipe.pgformats.wal.walk import Outline, Walk
from bbpipe.pipeline.errors import Choice
from bbpipe.repository.encryption.unencrypted import unencrypted
from bbpipe.repository.findings import Finding
from bbpipe.repository.known_backup import KnownBackup
from bbpipe.repository.recovery.goal import LATEST, OWN_END
from bbpipe.repository.recovery.way import Reach, Way


def plain_wal(way: Way, reach: Reach) -> Iterator[Finding]:
    """A plain backup is refused for itself, so nothing is said of the WAL after it."""
    backup = way.backup
    for outline, last_lsn in way.passed.plain if not backup.stored.has_plain_data else ():
        if reach.stop == OWN_END and outline.lsn >= backup.reached_lsn:
            return
        if reach.stop not in (LATEST, OWN_END) and last_lsn >= reach.lsn:
            return
        if _has_own_copy(backup, outline):
            continue
        finding = unencrypted(way.trail.index.archive.location_of(outline.name))
        if last_lsn >= backup.reached_lsn:
            outcome = f"stop before it, at {format_lsn(last_lsn)}, and lose all later commits"
            finding = finding.with_choice(Choice(outcome, {"target.lsn": format_lsn(last_lsn)}))
        yield finding
        return


def _has_own_copy(backup: KnownBackup, outline: Outline) -> bool:
    """Whether the backup has all of the segment, so that the server reads that in the place of the archive's."""
    if not backup.has_wal or outline.lsn >= backup.reached_lsn:
        return False
    if outline.lsn + outline.segment_bytes < backup.reached_lsn:
        return True
    with suppress(FormatError):
        if content := backup.stored.read_wal_segment(outline.name, 0, outline.segment_bytes):
            own = Walk(outline.name, memoryview(content))
            return own.is_complete or (not outline.is_complete and own.records >= outline.records)
    return False
