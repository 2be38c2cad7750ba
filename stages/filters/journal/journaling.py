"""The filter that enters files in the journal once they are durable, without holding up the stage that gives them."""

import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import NamedTuple, Protocol

from bbpipe.contracts.directives import Milestone
from bbpipe.contracts.facts import durable_token
from bbpipe.contracts.news import Distrust, News, TaskEnded
from bbpipe.contracts.sink import FileSink, Filter
from bbpipe.pgformats.archives import Entry
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.quantities import MIB
from bbpipe.stages.filters.part_tally import PartTally
from bbpipe.workdir.journal import Journal
from bbpipe.workdir.journal_format import JournalItem, TaskDone
from bbpipe.workdir.kept import KeptFile

BATCH_BYTES, BATCH_FILES = 64 * MIB, 4096
"""A batch ends at either. Its files wait in memory, unpacked, until they are durable."""
BATCH_SECONDS, PAUSED_SECONDS = 1.0, 0.1
"""The age at which a batch ends while files keep coming, and while the source pauses."""


class Voucher(Protocol):
    """Says for one kind of source which files a later run may keep, and on what evidence."""

    def kept_file(self, entry: Entry) -> KeptFile | None:
        """What the journal is to say of a finished file, or None if a later run must get it anew."""

    def items(self, files: list[KeptFile]) -> list[JournalItem]:
        """The journal's items for a batch. This runs in a thread of its own, after the files have arrived."""


class _WaitingFiles(NamedTuple):
    token: int
    """The token of the milestone that follows the batch's files."""
    files: list[KeptFile]
    tasks: list[JournalItem]
    """They go into the journal after the files."""
    parts: list[tuple[Entry, KeptFile]]


class Journaling(Filter):
    """Gathers finished files into batches, ends each with a milestone, and journals it when that is durable.

    A file that comes in `parts` is journaled by the lane in which the last of them becomes durable.
    """

    def __init__(
        self,
        onward: FileSink,
        context: Context,
        *,
        journal: Journal,
        voucher: Callable[[Context], Voucher],
        parts: PartTally | None = None,
    ) -> None:
        super().__init__(onward, context)
        self._journal = journal
        self._voucher = voucher(context)
        self._durable_parts = parts
        self._is_trusted = True
        self._parts: list[tuple[Entry, KeptFile]] = []
        self._files: list[KeptFile] = []
        self._tasks: list[JournalItem] = []
        self._bytes = self._token = self._entered_token = 0
        self._since = time.monotonic()
        self._batches: SimpleQueue[_WaitingFiles | None] = SimpleQueue()
        self._join = context.spawn(self._enter_batches, "journal")

    def open(self, entry: Entry) -> None:
        self._entry = entry
        self.onward.open(entry)

    def close(self) -> None:
        self.onward.close()
        if self._is_trusted and (file := self._voucher.kept_file(self._entry)):
            if part := self._entry.part:
                self._parts.append((self._entry, file))
            else:
                self._files.append(file)
            self._bytes += len(part) if part else file.size
            is_full = self._bytes >= BATCH_BYTES or len(self._files) >= BATCH_FILES
            if is_full or time.monotonic() - self._since > BATCH_SECONDS:
                self._end_batch()

    def tell(self, news: News) -> None:
        match news:
            case Distrust():
                self._is_trusted = False
            case TaskEnded(key, paths) if paths is not None:
                self._tasks.append(TaskDone(key, list(paths)))
        self.onward.tell(news)

    def pause(self) -> None:
        if (self._files or self._parts) and time.monotonic() - self._since > PAUSED_SECONDS:
            self._end_batch()
        self.onward.pause()

    def flush(self) -> None:
        """Return when all that the sink has had is durable, and in the journal."""
        self._end_batch()
        self.context.wait_until(lambda: self._entered_token == self._token)

    def finish(self) -> None:
        self.onward.finish()
        self._batches.put(None)
        self._join()

    def _end_batch(self) -> None:
        """End the batch with a milestone, and hand it to the journal's thread."""
        self._token += 1
        self.onward.milestone(Milestone(self.context.name, self._token))
        self._batches.put(_WaitingFiles(self._token, self._files, self._tasks, self._parts))
        self._files, self._tasks, self._parts = [], [], []
        self._bytes, self._since = 0, time.monotonic()

    def _enter_batches(self) -> None:
        while batch := self._batches.get():
            items = self._voucher.items(batch.files) + batch.tasks
            self._await_durable(batch.token)
            if tally := self._durable_parts:
                items += self._voucher.items([file for entry, file in batch.parts if tally.add(entry) is not None])
            self._journal.append(items)
            self._entered_token = batch.token
            self.context.wake()

    def _await_durable(self, token: int) -> None:
        context = self.context
        context.wait_until(lambda: (durable_token(context.name, context) or 0) >= token)
