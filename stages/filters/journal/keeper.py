"""Enters files in the journal once they are durable, without holding up the stage that gives them."""

import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import NamedTuple

from bbpipe.contracts.directives import Milestone
from bbpipe.contracts.facts import durable_token
from bbpipe.contracts.sink import FileSink
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.quantities import MIB
from bbpipe.workdir.journal import Journal
from bbpipe.workdir.journal_format import JournalItem
from bbpipe.workdir.kept import KeptFile

BATCH_BYTES = 64 * MIB
BATCH_SECONDS, PAUSED_SECONDS = 1.0, 0.1
"""The age at which a batch ends while files keep coming, and while the source pauses."""

Describe = Callable[[list[KeptFile]], list[JournalItem]]


class _WaitingFiles(NamedTuple):
    token: int
    """The token of the milestone that follows the batch's files."""
    files: list[KeptFile]
    later: list[JournalItem]
    """Items that go into the journal after those of the files."""


class Keeper:
    """Gathers files into batches, ends each with a milestone in the sink, and journals it when that is durable.

    `describe` gives the journal's items for a batch. It runs in the keeper's thread, after the files have arrived.
    """

    def __init__(self, journal: Journal, sink: FileSink, describe: Describe, context: Context) -> None:
        self._journal = journal
        self._sink = sink
        self._describe = describe
        self._context = context
        self._files: list[KeptFile] = []
        self._later: list[JournalItem] = []
        self._bytes = self._token = self._entered_token = 0
        self._since = time.monotonic()
        self._batches: SimpleQueue[_WaitingFiles | None] = SimpleQueue()
        self._join = context.spawn(self._enter_batches, "journal")

    def add(self, file: KeptFile) -> None:
        """Take a file that has been given to the sink whole, and closed."""
        self._files.append(file)
        self._bytes += file.size
        if self._bytes >= BATCH_BYTES or time.monotonic() - self._since > BATCH_SECONDS:
            self._end_batch()

    def add_item(self, item: JournalItem) -> None:
        """Enter the item in the journal after all the files so far."""
        self._later.append(item)

    def pause(self) -> None:
        if self._files and time.monotonic() - self._since > PAUSED_SECONDS:
            self._end_batch()

    def flush(self) -> None:
        """Return when all that the sink has had is durable, and in the journal."""
        self._end_batch()
        self._context.wait_until(lambda: self._entered_token == self._token)

    def stop(self) -> None:
        self._batches.put(None)
        self._join()

    def _end_batch(self) -> None:
        """End the batch with a milestone, and hand it to the keeper's thread."""
        self._token += 1
        self._sink.milestone(Milestone(self._context.name, self._token))
        self._batches.put(_WaitingFiles(self._token, self._files, self._later))
        self._files, self._later, self._bytes, self._since = [], [], 0, time.monotonic()

    def _enter_batches(self) -> None:
        while batch := self._batches.get():
            items = self._describe(batch.files) + batch.later
            self._await_durable(batch.token)
            self._journal.append(items)
            self._entered_token = batch.token
            self._context.wake()

    def _await_durable(self, token: int) -> None:
        context = self._context
        context.wait_until(lambda: (durable_token(context.name, context) or 0) >= token)
