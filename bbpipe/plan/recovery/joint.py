"""Joins a backup to an archive that ends before it, for a copy that is to go on archiving."""

from functools import partial

from bbpipe.pipeline.errors import BbpipeError
from bbpipe.plan.base import Plan
from bbpipe.plan.intake import archive_to_write, open_intake
from bbpipe.repository.recovery.way import Way
from bbpipe.repository.wal.intake import Offer, copy_into


def archive_last_segment(plan: Plan, way: Way) -> None:
    """A server never offers the segment in which its backup ends, so the archive would have a gap just there.

    The restore does not depend on this, since the place may be closed to it, or take only encrypted WAL.
    """
    backup, trail = way.backup, way.trail
    name = trail.name_at(backup.reached_lsn - 1)
    if plan.is_dry_run or trail.stored_at(backup.reached_lsn - 1):
        return
    try:
        if content := backup.stored.read_wal_segment(name, 0, trail.segment_bytes):
            own = trail.index.archive
            archive = archive_to_write(own.place, own.system_id, plan.keyring, plan.job.source.accept)
            intake = open_intake(archive, plan.job, trail.segment_bytes)
            try:
                intake.add(Offer(name, partial(copy_into, content), lambda: True), None).stored.result()
            finally:
                intake.close(waits=True)
            plan.notice(f"the archive lacked {name}, in which the backup ends, and now has the backup's own")
            return
        cause = "it cannot be read from the backup by itself"
    except BbpipeError as error:
        cause = error.message
    plan.notice(f"the archive lacks {name}, and {cause}; take a new backup once the server runs")
