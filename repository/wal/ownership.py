"""Whether an archive holds a backup's own WAL, or another server's under the same names.

A restored server that replays no archive stays on its timeline, and its backups start at the LSNs at which the
original's do. WAL of the one on a backup of the other may replay without an error, and gives wrong rows.
"""

from contextlib import suppress

from bbpipe.pgformats.lsn import WalPoint
from bbpipe.pgformats.wal import segment_start
from bbpipe.pgformats.wal.reader import WAL_PAGE_BYTES, read_records
from bbpipe.pipeline.errors import IdentityError
from bbpipe.repository.backup import Backup
from bbpipe.repository.known_backup import KnownBackup
from bbpipe.repository.record import LastCheckpoint
from bbpipe.repository.wal.trail import Trail

_COMPARED_BYTES = 32 * WAL_PAGE_BYTES
_CROSSING_END_BYTES = 128
"""A backup's last record that ends this near a segment's start may have begun in the segment before."""


def is_other_wal(trail: Trail, last: LastCheckpoint, start: WalPoint, end_lsn: int) -> bool:
    """Judge by the notes: by the checkpoint that the backup's pg_control names, and by the record that ended it."""
    if last.checkpoint and trail.contradicts(last.checkpoint):
        return True
    outline = trail.outline_at(end_lsn - 1)
    if not outline or last.is_in_recovery:
        return False
    # A record that crosses into the segment is noted only if the segment before was at hand.
    may_be_unnoted = bool(outline.owed_bytes) and end_lsn - outline.lsn <= _CROSSING_END_BYTES
    return not (may_be_unnoted or trail.has_end_of(start, end_lsn))


def is_of_other_server(trail: Trail, backup: KnownBackup) -> bool:
    start, end = backup.start, backup.end
    if not (start and end):
        return False
    last = backup.last_checkpoint
    if last and is_other_wal(trail, last, start, end.lsn):
        return True
    # Without an identity, the checkpoint is all that there is to go by. A recovery always has an identity.
    with suppress(IdentityError):
        return (not last or last.is_in_recovery) and _differs_at_end(trail, backup.stored, end.lsn)
    return False


def _differs_at_end(trail: Trail, backup: Backup, end_lsn: int) -> bool:
    """No record ends a standby's backup, so the last records of its own WAL are compared with the archive's."""
    stored = trail.stored_at(end_lsn - 1)
    if not stored:
        return False
    segment_lsn = segment_start(end_lsn - 1, trail.segment_bytes)
    low = max(0, segment_start(end_lsn - segment_lsn, WAL_PAGE_BYTES) - _COMPARED_BYTES)
    high = end_lsn - segment_lsn
    if not (own := backup.read_wal_segment(stored.segment, low, high - low)):
        return False
    archive = trail.index.archive
    content = archive.from_fullest(stored.segment, lambda name: b"".join(archive.content(name, is_only_compared=True)))
    archived = set(read_records((content or b"")[low:high], segment_lsn + low))
    return not archived.issuperset(read_records(own, segment_lsn + low))
