"""The sink that journals a clone's files."""

import threading
from functools import cached_property

from bbpipe.pgformats.archives import Entry
from bbpipe.pgformats.checksums import Algorithm
from bbpipe.pgformats.lsn import WalPoint
from bbpipe.pgformats.relations import is_main_fork
from bbpipe.pgformats.wal import NO_END, History
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import RunError, TransientError
from bbpipe.repository.record import Witness
from bbpipe.stages.facts import BackupStarted
from bbpipe.stages.filters.journal.keeper import Keeper
from bbpipe.stages.filters.journal.others import NoteOthers
from bbpipe.stages.server.beside import Beside
from bbpipe.stages.server.connection import Connection
from bbpipe.stages.server.lineage.witness import server_witness
from bbpipe.stages.server.summaries import announced_history, summarizer_state
from bbpipe.stages.sink import FileSink
from bbpipe.stages.workdir.high_water import high_water_on, written_up_to
from bbpipe.stages.workdir.journal import Journal
from bbpipe.stages.workdir.records import Baseline, JournalRecord, KeptFile, State, Witnessed, kept_records


class Journaling(NoteOthers):
    """For a directory that starts empty. It keeps only main forks: all else comes whole in any case."""

    def __init__(
        self,
        journal: Journal,
        state: State,
        beside: Beside,
        algorithm: Algorithm,
        onward: FileSink,
        context: Context,
    ) -> None:
        super().__init__(journal, onward, context)
        self._state = state
        self._algorithm = algorithm
        self._entry: Entry | None = None
        self._is_main_fork = False
        self._oldest_high_water = state.high_water
        self._connection = self._connect(beside)
        self._witness = Witness()
        self._summarized_lsn = -1
        self._asking = threading.Lock()
        self._keeps = self._connection is not None
        self._keeper = Keeper(journal, onward, self._describe, context)

    def open(self, entry: Entry) -> None:
        self._entry = entry
        self._is_main_fork = is_main_fork(entry.manifest_path)
        if not self._is_main_fork:
            self._note(entry)
        self.onward.open(entry)

    def close(self) -> None:
        self.onward.close()
        if self._is_main_fork and (entry := self._entry):
            self._keep(KeptFile(entry.manifest_path, entry.size, self._algorithm, entry.digest))

    def distrust(self) -> None:
        """The warning may be about a file that is yet to come, so none is kept from here on."""
        self._keeps = False

    def pause(self) -> None:
        self._keeper.pause()
        self.onward.pause()

    def finish(self) -> None:
        self.onward.finish()
        self._keeper.stop()

    def _connect(self, beside: Beside) -> Connection | None:
        beside.open(self._context)
        try:
            return beside.connection
        except RunError as error:
            if self._state.kept:
                raise TransientError(error.message, error.hint) from None
            self._context.notice(f"if this copy breaks off, it must start over: {error.message}")
            return None

    def _keep(self, file: KeptFile) -> None:
        if self._keeps and file.size > 0:
            self._keeper.add(file)

    @cached_property
    def _history(self) -> History:
        return announced_history(self._context)

    def _describe(self, files: list[KeptFile]) -> list[JournalRecord]:
        if not (files and self._connection):
            return []
        with self._asking:
            point, started = written_up_to(self._connection), self._context.wait(BackupStarted)
            news = self._witness_if_new(self._connection)
        # A patched file still holds what it held before.
        point = max(point, self._oldest_high_water or point, key=lambda each: each.lsn)
        if not self._history.holds(point):
            return news
        baseline = self._state.baseline or WalPoint(started.timeline, started.lsn)
        return [Baseline(baseline), *news, *kept_records(high_water_on(self._history, point), files)]

    def _witness_if_new(self, connection: Connection) -> list[JournalRecord]:
        """It changes with each checkpoint."""
        before, self._summarized_lsn = self._summarized_lsn, summarizer_state(connection).summarized_lsn
        if before == self._summarized_lsn:
            return []
        self._witness = server_witness(connection, self._history, NO_END, self._witness.summaries)
        return [Witnessed(self._witness)]
