"""Sets up the intake of a WAL archive by a job's settings."""

import os

from bbpipe.config import Job
from bbpipe.plan.compression import archive_method
from bbpipe.repository.wal.archive import WalArchive
from bbpipe.repository.wal.intake import WalIntake, parallel_segments


def open_intake(archive: WalArchive, job: Job, segment_bytes: int) -> WalIntake:
    parallel = parallel_segments(job.archive.parallel, segment_bytes)
    compressors = job.io.compressors or len(os.sched_getaffinity(0))
    return WalIntake(archive, archive_method(job.archive.compression), segment_bytes, parallel, compressors)
