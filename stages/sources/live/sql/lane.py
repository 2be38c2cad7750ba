"""A lane's reader, which has a connection of its own, replaces it when it breaks, and does without if it must."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from bbpipe.contracts.facts import BackupEnded, DataConnection
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import BbpipeError, DamageError, RunError, TransientError
from bbpipe.pipeline.messages import Fact
from bbpipe.server.channels import DirectChannel, open_channel
from bbpipe.server.connection import Connection
from bbpipe.server.endpoint import Endpoint
from bbpipe.server.errors import CANCELLED, CONFLICT_WITH_RECOVERY, ServerError
from bbpipe.server.file_reads import MAX_CHUNK_BYTES, Chunk, FileQuery
from bbpipe.server.landmark import two_servers
from bbpipe.server.page_hashes import PageHash
from bbpipe.server.sql import connect_for_sql
from bbpipe.server.transport import heed_mptcp, transport_on
from bbpipe.stages.sources.live.sql.comparer import Comparer, Comparing
from bbpipe.stages.sources.live.sql.lender import BorrowedLink, Lender
from bbpipe.stages.sources.live.sql.links import DirectLink, LibpqLink, ServerLink
from bbpipe.stages.sources.live.sql.reader import SqlReader

CONNECT_PAUSES_SECONDS = (0, 0.05, 0.2)
"""A server takes a moment to free the place of a connection that has ended."""
FIRST_RETRY_SECONDS, LAST_RETRY_SECONDS = 1.0, 60.0
MAX_BREAKS_IN_A_ROW = 8


class SessionLock(Fact, frozen=True):
    """The two halves of the key of an advisory lock that the session holds. No other server has that lock."""

    high: int
    low: int

    def require_seen_by(self, connection: Connection) -> None:
        held = f"locktype = 'advisory' AND classid = {self.high} AND objid = {self.low} AND granted"
        if not connection.query(f"SELECT FROM pg_locks WHERE {held}"):
            raise two_servers("a connection reached another server than the backup's session")


@dataclass(frozen=True, kw_only=True)
class Connections:
    """What the lanes' readers share."""

    endpoint: Endpoint
    window_bytes: int
    wants_check: bool
    page_hash: PageHash | None
    """It is set if the server is to compare pages, with a directory's or with a backup's."""
    comparing: Comparing | None
    lender: Lender
    are_connected: memoryview
    """A flag for each lane, in shared memory."""

    def query_for(self, connection: Connection) -> FileQuery:
        return replace(FileQuery.suiting(connection, wants_check=self.wants_check), page_hash=self.page_hash)


class LaneReader(SqlReader):
    """Without a connection, it finishes its tasks through the session's, and takes no more while other lanes can."""

    def __init__(self, shared: Connections, lane: int, context: Context) -> None:
        self._borrowed = BorrowedLink(shared.lender, lane, context)
        comparer = Comparer(shared.comparing, context) if shared.comparing else None
        super().__init__(self._borrowed, shared.window_bytes, comparer)
        self._shared = shared
        self._lane = lane
        self._context = context
        self._connection: Connection | None = None
        self._breaks = 0
        self._retry_seconds, self._retry_at = FIRST_RETRY_SECONDS, 0.0
        self._connect(CONNECT_PAUSES_SECONDS)

    def read(self, path: bytes, offset: int = 0, length: int = -1) -> bytes | None:
        content = self._borrowed.answer(Chunk(path, offset, MAX_CHUNK_BYTES if length < 0 else length))
        return None if content is None else bytes(content)

    def takes_more(self) -> bool:
        if not self._connection and time.monotonic() >= self._retry_at:
            self._connect((0,))
        return self._connection is not None or not any(self._shared.are_connected)

    def close(self) -> None:
        if self._comparer:
            self._comparer.close()
        if self._connection:
            self._context.post(transport_on(self._connection, is_steady=True))
            self._link.close()
            self._connection.close()

    def _answer(self, chunk: Chunk) -> memoryview | None:
        while True:
            try:
                content = self._link.answer(chunk)
            except BbpipeError as error:
                self._breaks += 1
                if not _may_pass(error) or self._breaks > MAX_BREAKS_IN_A_ROW:
                    raise
                self._context.warn(f"a data connection broke, and is being replaced: {error.message}")
                self._disconnect()
                self._connect([self._breaks * pause for pause in CONNECT_PAUSES_SECONDS])
            else:
                self._breaks = 0
                return content

    def _connect(self, pauses_seconds: Sequence[float]) -> None:
        context = self._context
        for pause_seconds in pauses_seconds:
            with context.timed(context.starved):
                time.sleep(pause_seconds)
                if context.latest(BackupEnded):
                    # The other lanes have done all the work, and the session's lock may be gone.
                    return
                try:
                    self._go_on_with(self._new_link())
                except RunError as error:
                    self._disconnect()
                    refusal = error
                else:
                    self._shared.are_connected[self._lane] = True
                    self._retry_seconds = FIRST_RETRY_SECONDS
                    return
        asked = len(self._shared.are_connected)
        context.warn(
            f"going on with fewer than the {asked} data connection(s) asked for: {refusal.message}", refusal.hint
        )
        self._retry_at = time.monotonic() + self._retry_seconds
        self._retry_seconds = min(LAST_RETRY_SECONDS, 2 * self._retry_seconds)

    def _new_link(self) -> ServerLink:
        shared, context = self._shared, self._context
        self._connection = connection = connect_for_sql(shared.endpoint, None, context, carries_data=True)
        connection.endpoint = shared.endpoint
        context.wait(SessionLock).require_seen_by(connection)
        transport = transport_on(connection)
        heed_mptcp(connection, transport, context)
        query = shared.query_for(connection)
        context.post(transport)
        context.post(DataConnection(context.name, query.digest.name if query.digest else None))
        channel = open_channel(connection, context.notice)
        if isinstance(channel, DirectChannel):
            return DirectLink(channel, query, shared.endpoint.timeout_seconds, context)
        channel.socket.close()
        return LibpqLink(connection, query, context)

    def _disconnect(self) -> None:
        self._shared.are_connected[self._lane] = False
        self._link.close()
        self._link = self._borrowed
        if self._connection:
            self._connection.pgconn.finish()
            self._connection = None


def _may_pass(error: BbpipeError) -> bool:
    if isinstance(error, ServerError) and error.sqlstate in (CONFLICT_WITH_RECOVERY, CANCELLED):
        return True
    return isinstance(error, TransientError | DamageError)
