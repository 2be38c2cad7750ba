"""Tests a filesystem by writing to it. The test file has no name, so it cannot be left behind."""

import errno
import os
import shutil
import tempfile
import time
from contextlib import suppress

from bbpipe.config import Io
from bbpipe.pipeline._native import fallocate
from bbpipe.pipeline.context import TICK_SECONDS
from bbpipe.pipeline.engines import Transfer, open_engine
from bbpipe.pipeline.files import turn_direct
from bbpipe.pipeline.host.filesystem import nearest_existing
from bbpipe.pipeline.memory import ALIGNMENT_BYTES, private_memory
from bbpipe.pipeline.quantities import GIB, MIB
from bbpipe.sizing.tuning import tune

MAX_TEST_BYTES = 64 * GIB
STEP_BYTES = 256 * MIB


def check_direct_io(path: str) -> None:
    """Raise OSError unless a preallocated direct write works on the filesystem of `path`."""
    with tempfile.TemporaryFile(dir=nearest_existing(path)) as file:
        if not turn_direct(file.fileno()):
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        fallocate(file.fileno(), 0, ALIGNMENT_BYTES)
        os.pwrite(file.fileno(), private_memory(ALIGNMENT_BYTES), 0)


def write_rate(path: str, io: Io, seconds: float) -> float:
    """Measure the bytes per second that the filesystem takes when written as a job would, including the sync.

    The test uses at most half of the free space.
    """
    directory, tuning = nearest_existing(path), tune(io, [path])
    limit_bytes = min(MAX_TEST_BYTES, shutil.disk_usage(directory).free // 2)
    buffer = private_memory(tuning.write_bytes)
    buffer[:] = os.urandom(len(buffer))
    engine = open_engine(io.engine, tuning.writer_slots, lambda notice: None)
    with tempfile.TemporaryFile(dir=directory) as file:
        fd, offset, allocated = file.fileno(), 0, 0
        direct = io.direct != "off" and turn_direct(fd)
        since = time.monotonic()
        try:
            while (going := offset < limit_bytes and time.monotonic() - since < seconds) or engine.pending:
                if going and offset >= allocated:
                    allocated = min(limit_bytes, offset + STEP_BYTES)
                    with suppress(OSError):
                        fallocate(fd, offset, allocated - offset)
                    if not direct:
                        os.fdatasync(fd)
                        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
                while going and engine.pending < engine.depth and offset < allocated:
                    engine.start(Transfer(True, fd, buffer, offset, None))
                    offset += len(buffer)
                for transfer in engine.reap(TICK_SECONDS if engine.pending else 0):
                    if transfer.error:
                        raise OSError(transfer.error, os.strerror(transfer.error), directory)
        finally:
            engine.abandon()
        os.fsync(fd)
        return offset / (time.monotonic() - since)
