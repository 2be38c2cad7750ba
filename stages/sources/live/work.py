"""The list of what a backup takes from a running server, divided into tasks that the lanes take in its order.

The session writes the list, once the backup has started. A file is taken at the size that it has then: recovery
repairs whatever changes later.
"""

import mmap
import os
import struct
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from bbpipe.pgformats.archives import Entry
from bbpipe.pgformats.incremental import IncrementalHeader, encode_header
from bbpipe.pgformats.relations import incremental_path
from bbpipe.pgformats.tar import BLOCK_BYTES, Kind
from bbpipe.pipeline._native import memory_file
from bbpipe.pipeline.caching import cached
from bbpipe.pipeline.memory import ALIGNMENT_BYTES, SharedCounter, SharedLock
from bbpipe.stages.deferred.spool import naming_temporary_folder

BATCH_FILES = 512
_HEAD = struct.Struct("=II")
"""Precedes each batch in the list: its encoded size, and its number of tasks."""
_UNDECIDED, _THERE, _GONE = range(3)


class WorkItem(msgspec.Struct, array_like=True, gc=False):
    archive: int
    is_file: bool
    path: bytes
    size: int
    """The size in the backup, which for an incremental file is not that on the server."""
    mode: int
    modified_seconds: float
    header: bytes = b""
    """For a file of which only some blocks are stored, the header of its incremental file."""

    def entry(self) -> Entry:
        """The file under the name that it has on the server."""
        kind = Kind.FILE if self.is_file else Kind.DIRECTORY
        return Entry(self.archive, kind, self.path, self.size, self.mode, modified_seconds=self.modified_seconds)

    def narrow_to(self, header: IncrementalHeader | None) -> None:
        """Take only the blocks that the header lists, if there is one."""
        if header:
            self.header, self.size = encode_header(header), header.file_bytes

    def stored_entry(self) -> Entry:
        entry = self.entry()
        if self.header:
            entry.path = incremental_path(entry.path)
        return entry


class Batch(msgspec.Struct, frozen=True):
    """Many small files, which are one task, or one large file, which may be many."""

    number: int
    files: list[WorkItem]
    tasks: int


class Task(msgspec.Struct, frozen=True):
    batch: Batch
    number: int
    part: range | None = None
    """Which bytes of the batch's one file this task takes, or None if it takes the whole batch."""


@dataclass(frozen=True, kw_only=True)
class Division:
    """How the files are divided into tasks."""

    task_bytes: int
    splits: bool
    """Whether a file may be divided at all. Ranges of a SHA checksum cannot be combined."""
    splits_unaligned: bool
    """Whether a file may be divided if its size is not a multiple of `ALIGNMENT_BYTES`.

    A directory target cuts such a file to its size after the write of its end, so no other write may come later.
    """

    def tasks_for(self, size: int) -> int:
        if self.splits and (self.splits_unaligned or not size % ALIGNMENT_BYTES):
            return -(-size // self.task_bytes)
        return 1


class _Frame(NamedTuple):
    """Where a batch lies in the list."""

    number: int
    first_task: int
    tasks: int
    position: int
    length: int


_decode = msgspec.msgpack.Decoder(list[WorkItem]).decode


class WorkList:
    """The list, which the session writes and all lanes take tasks from. Make it before the fork.

    It lies in a temporary file, so that its memory does not grow with the cluster.
    """

    def __init__(self, division: Division) -> None:
        self.division = division
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._next_task = SharedCounter()
        self._deciding = SharedLock()
        self._verdicts_fd = memory_file()
        self._waiting: list[WorkItem] = []
        self._waiting_bytes = self._written_batches = self._written_tasks = 0
        # How far this process has come in taking tasks.
        self._upcoming = self._frames()
        self._batch, self._end_of_batch = Batch(0, [], 0), 0

    def add(self, file: WorkItem) -> None:
        task_bytes, tar_bytes = self.division.task_bytes, file.size + 2 * BLOCK_BYTES
        if len(self._waiting) == BATCH_FILES or self._waiting_bytes + tar_bytes > task_bytes:
            self._end_batch()
        self._waiting.append(file)
        self._waiting_bytes += tar_bytes

    def close(self) -> int:
        """End the list, and give its number of tasks."""
        self._end_batch()
        os.ftruncate(self._verdicts_fd, self._written_batches)
        return self._written_tasks

    def batches(self) -> Iterator[Batch]:
        return map(self._batch_in, self._frames())

    def has_more(self, tasks: int) -> bool:
        """Whether a task is still free, in a list of this many `tasks`."""
        return self._next_task.taken < tasks

    def take_task(self) -> Task | None:
        """The next task that no process has taken, or None if there are no more."""
        number, step = self._next_task.take(), self.division.task_bytes
        if number >= self._end_of_batch:
            frame = next((each for each in self._upcoming if number < each.first_task + each.tasks), None)
            if not frame:
                return None
            self._batch, self._end_of_batch = self._batch_in(frame), frame.first_task + frame.tasks
        batch = self._batch
        start = (number - self._end_of_batch + batch.tasks) * step
        return Task(batch, number, range(start, min(start + step, batch.files[0].size)) if batch.tasks > 1 else None)

    def agree_on_absence(self, batch: Batch, seems_gone: bool) -> bool:
        """Whether a divided file is to be left out. The first lane that looks at it decides for all."""
        with self._deciding:
            if self._verdicts[batch.number] == _UNDECIDED:
                self._verdicts[batch.number] = _GONE if seems_gone else _THERE
            return self._verdicts[batch.number] == _GONE

    @cached
    def _verdicts(self) -> mmap.mmap:
        return mmap.mmap(self._verdicts_fd, 0)

    def _end_batch(self) -> None:
        if not self._waiting:
            return
        encoded, first_bytes = msgspec.msgpack.encode(self._waiting), self._waiting[0].size
        tasks = self.division.tasks_for(first_bytes) if first_bytes > self.division.task_bytes else 1
        with naming_temporary_folder():
            self._file.write(_HEAD.pack(len(encoded), tasks) + encoded)
            self._file.flush()
        self._written_batches += 1
        self._written_tasks += tasks
        self._waiting, self._waiting_bytes = [], 0

    def _frames(self) -> Iterator[_Frame]:
        number = first_task = position = 0
        while head := os.pread(self._file.fileno(), _HEAD.size, position):
            length, tasks = _HEAD.unpack(head)
            yield _Frame(number, first_task, tasks, position + _HEAD.size, length)
            number, first_task, position = number + 1, first_task + tasks, position + _HEAD.size + length

    def _batch_in(self, frame: _Frame) -> Batch:
        return Batch(frame.number, _decode(os.pread(self._file.fileno(), frame.length, frame.position)), frame.tasks)
