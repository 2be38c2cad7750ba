"""Vouches in the journal for the files of a clone, with what the server says as they arrive."""

from contextlib import suppress
from functools import cached_property

from bbpipe.contracts.facts import BackupStarted, ClusterInfo, Comparable
from bbpipe.pgformats.archives import Entry
from bbpipe.pgformats.checksums import Algorithm
from bbpipe.pgformats.lsn import WalPoint
from bbpipe.pgformats.relations import is_main_fork
from bbpipe.pgformats.wal import NO_END, History
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import RunError, TransientError
from bbpipe.repository.record import Witness
from bbpipe.server.beside import Beside
from bbpipe.server.connection import Connection
from bbpipe.server.grants import may_read_files
from bbpipe.server.lineage.witness import server_witness
from bbpipe.server.sql import connect_for_sql
from bbpipe.server.summaries import announced_history, summarizer_state
from bbpipe.workdir.high_water import high_water_on, written_up_to
from bbpipe.workdir.journal_format import Baseline, JournalItem, State, Witnessed, kept_items
from bbpipe.workdir.kept import KeptFile


class ServerVoucher:
    """Keeps each main fork, whole or patched. A later run gets all other files anew in any case."""

    def __init__(self, context: Context, *, state: State, beside: Beside, algorithm: Algorithm) -> None:
        self._context = context
        self._state = state
        self._beside = beside
        self._algorithm = algorithm
        self._oldest_high_water = state.high_water
        self._connection = self._connect(beside)
        self._witness = Witness()
        self._summarized_lsn = -1

    def kept_file(self, entry: Entry) -> KeptFile | None:
        if not (entry.size > 0 and self._connection and is_main_fork(entry.manifest_path)):
            return None
        if entry.keep_bytes is None:
            return KeptFile(entry.manifest_path, entry.size, self._algorithm, entry.digest)
        # Nothing has computed the checksum of a patched file.
        return KeptFile(entry.manifest_path, entry.size)

    def items(self, files: list[KeptFile]) -> list[JournalItem]:
        """The journal's items for a batch of finished files, with the point in the WAL that none is newer than."""
        if not (files and self._connection):
            return []
        with self._beside.lock:
            point, started = written_up_to(self._connection), self._context.wait(BackupStarted)
            witnessed = self._witness_if_new(self._connection)
        # A patched file still holds its other pages, which may be as new as the earlier run's high water.
        point = max(point, self._oldest_high_water or point, key=lambda each: each.lsn)
        if not self._history.holds(point):
            return witnessed
        baseline = self._state.baseline or WalPoint(started.timeline, started.lsn)
        return [Baseline(baseline), *witnessed, *kept_items(high_water_on(self._history, point), files)]

    def _connect(self, beside: Beside) -> Connection | None:
        """Open the SQL connection that journaling needs. Return None if a fresh clone has to do without it."""
        beside.open(self._context)
        try:
            return beside.connection
        except RunError as error:
            if self._state.kept:
                raise TransientError(error.message, error.hint) from None
            if self._may_compare():
                self._context.post(Comparable())
            else:
                self._context.notice(f"if this copy breaks off, it must start over: {error.message}")
            return None

    def _may_compare(self) -> bool:
        """Whether a later run could go on by comparing pages, and so needs no files in the journal."""
        cluster = self._context.wait(ClusterInfo)
        with suppress(RunError), connect_for_sql(self._beside.endpoint, cluster.system_id, self._context) as sql:
            return cluster.has_usual_sizes and may_read_files(sql)
        return False

    @cached_property
    def _history(self) -> History:
        return announced_history(self._context)

    def _witness_if_new(self, connection: Connection) -> list[JournalItem]:
        """A record of the server's witness, if the server has made a WAL summary since the last such record."""
        before, self._summarized_lsn = self._summarized_lsn, summarizer_state(connection).summarized_lsn
        if before == self._summarized_lsn:
            return []
        self._witness = server_witness(connection, self._history, NO_END, self._witness.summaries)
        return [Witnessed(self._witness)]
