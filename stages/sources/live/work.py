"""The list of what a backup takes from a running server, divided into tasks that the lanes take in its order.

The session writes the list, once the backup has started. A file is taken at the size that it has then: recovery
repairs whatever changes later.
"""

import os
import struct
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec

from bbpipe.pgformats.archives import Entry
from bbpipe.pgformats.relations import incremental_path
from bbpipe.pgformats.tar import BLOCK_BYTES, Kind
from bbpipe.pipeline.errors import os_failure
from bbpipe.pipeline.memory import ALIGNMENT_BYTES, SharedCounter, SharedLock

BATCH_FILES = 512
_FRAME = struct.Struct("=BII")
"""Precedes each batch in the list: whether its file has gone, its encoded size, and its number of tasks."""
_UNDECIDED, _THERE, _GONE = range(3)


class WorkItem(msgspec.Struct, array_like=True, gc=False):
    archive: int
    is_file: bool
    path: bytes
    size: int
    """The size that it has in the backup."""
    mode: int
    modified_seconds: float
    header: bytes = b""
    """For a file of which only some blocks are stored, the header of its incremental file."""

    def entry(self) -> Entry:
        """The file under the name that it has on the server."""
        kind = Kind.FILE if self.is_file else Kind.DIRECTORY
        return Entry(self.archive, kind, self.path, self.size, self.mode, modified_seconds=self.modified_seconds)

    def stored_entry(self) -> Entry:
        entry = self.entry()
        if self.header:
            entry.path = incremental_path(entry.path)
        return entry


class Batch(msgspec.Struct, frozen=True):
    """Many small files, which are one task, or one large file, which may be many."""

    position: int
    """Where it lies in the list, which also names it."""
    files: list[WorkItem]
    tasks: int


class Task(msgspec.Struct, frozen=True):
    batch: Batch
    number: int
    part: range | None = None
    """Which bytes of the batch's one file it takes, unless it is the batch's only task."""


@dataclass(frozen=True, kw_only=True)
class Division:
    task_bytes: int
    splits: bool
    """Whether a file may be divided at all. Ranges of a SHA checksum cannot be combined."""
    splits_unaligned: bool
    """A directory's file with such a size is cut to it after its last write, which must therefore come last."""

    def tasks_for(self, size: int) -> int:
        if self.splits and (self.splits_unaligned or not size % ALIGNMENT_BYTES):
            return -(-size // self.task_bytes)
        return 1


class WorkList:
    """Make it before the fork. It lies in a temporary file, so that its memory does not grow with the cluster."""

    def __init__(self, division: Division) -> None:
        self.division = division
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._next_task = SharedCounter()
        self._deciding = SharedLock()
        self._decode = msgspec.msgpack.Decoder(list[WorkItem]).decode
        self._waiting: list[WorkItem] = []
        self._waiting_bytes = self._written_tasks = 0
        self._position = self._passed_tasks = 0
        """How far this process has come in taking tasks, and how many tasks the batches before that have."""

    def add(self, file: WorkItem) -> None:
        task_bytes, tar_bytes = self.division.task_bytes, file.size + 2 * BLOCK_BYTES
        if len(self._waiting) == BATCH_FILES or self._waiting_bytes + tar_bytes > task_bytes:
            self._end_batch()
        self._waiting.append(file)
        self._waiting_bytes += tar_bytes

    def close(self) -> int:
        """End the list, and give its number of tasks."""
        self._end_batch()
        return self._written_tasks

    def batches(self) -> Iterator[Batch]:
        position = 0
        while frame := self._frame_at(position):
            yield self._batch_at(position)
            position += _FRAME.size + frame[0]

    def has_more(self, tasks: int) -> bool:
        """Whether any of so many tasks is left for the taking."""
        return self._next_task.taken < tasks

    def take_tasks(self) -> Iterator[Task]:
        """This process's share. Each task is taken from the others only when it is asked for."""
        batch, step = None, self.division.task_bytes
        while True:
            number = self._next_task.take()
            while not batch or number >= self._passed_tasks + batch.tasks:
                if not (frame := self._frame_at(self._position)):
                    return
                length, tasks = frame
                if number < self._passed_tasks + tasks:
                    batch = self._batch_at(self._position)
                else:
                    batch = None
                    self._position += _FRAME.size + length
                    self._passed_tasks += tasks
            start = (number - self._passed_tasks) * step
            yield Task(batch, number, range(start, min(start + step, batch.files[0].size)) if batch.tasks > 1 else None)

    def agree_on_absence(self, batch: Batch, seems_gone: bool) -> bool:
        """Whether a divided file is to be left out. The first lane that looks at it decides for all."""
        fd = self._file.fileno()
        with self._deciding:
            if (verdict := os.pread(fd, 1, batch.position)[0]) == _UNDECIDED:
                verdict = _GONE if seems_gone else _THERE
                os.pwrite(fd, bytes([verdict]), batch.position)
        return verdict == _GONE

    def _end_batch(self) -> None:
        if not self._waiting:
            return
        encoded, first_bytes = msgspec.msgpack.encode(self._waiting), self._waiting[0].size
        tasks = self.division.tasks_for(first_bytes) if first_bytes > self.division.task_bytes else 1
        try:
            self._file.write(_FRAME.pack(_UNDECIDED, len(encoded), tasks) + encoded)
            self._file.flush()
        except OSError as error:
            raise os_failure("write to", tempfile.gettempdir(), error) from None
        self._written_tasks += tasks
        self._waiting, self._waiting_bytes = [], 0

    def _frame_at(self, position: int) -> tuple[int, int] | None:
        data = os.pread(self._file.fileno(), _FRAME.size, position)
        return _FRAME.unpack(data)[1:] if data else None

    def _batch_at(self, position: int) -> Batch:
        frame = self._frame_at(position)
        assert frame
        length, tasks = frame
        return Batch(position, self._decode(os.pread(self._file.fileno(), length, position + _FRAME.size)), tasks)
