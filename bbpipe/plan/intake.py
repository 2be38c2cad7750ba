"""Sets up a WAL archive and its intake by a job's settings."""

import os
from collections.abc import Collection

from bbpipe.config import Job
from bbpipe.plan.compression import archive_method
from bbpipe.plan.stores import require_present
from bbpipe.repository.encryption.keyring import Keyring
from bbpipe.repository.stores.base import Store
from bbpipe.repository.wal.archive import WalArchive
from bbpipe.repository.wal.extended import store_surviving
from bbpipe.repository.wal.guarded import GuardedArchive
from bbpipe.repository.wal.intake import WalIntake, parallel_segments
from bbpipe.repository.wal.memo import Memo
from bbpipe.repository.wal.surviving import SurvivingWal


def archive_to_write(
    place: Store, system_id: int, keyring: Keyring, accepted: Collection[str], own_folder: str | None = None
) -> GuardedArchive:
    """An archiver keeps its memo in `own_folder`."""
    memo = Memo(own_folder, place.location, system_id) if own_folder else None
    return GuardedArchive(require_present(place), system_id, keyring, memo, accepted)


def open_intake(archive: WalArchive, job: Job, segment_bytes: int) -> WalIntake:
    parallel = parallel_segments(job.archive.parallel, segment_bytes)
    compressors = job.io.compressors or len(os.sched_getaffinity(0))
    return WalIntake(archive, archive_method(job.archive.compression), segment_bytes, parallel, compressors)


def archive_surviving(surviving: SurvivingWal, archive: WalArchive, job: Job) -> None:
    intake = open_intake(archive, job, next(iter(surviving.outlines.values())).segment_bytes)
    try:
        store_surviving(surviving, archive, archive_method(job.archive.compression), intake)
    finally:
        intake.close(waits=True)
