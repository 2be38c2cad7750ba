"""The SQL connection that runs beside a BASE_BACKUP, to read the WAL summaries of the server that sends it."""

import threading

from bbpipe.contracts.facts import ClusterInfo
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import RunError, TransientError, spell
from bbpipe.server.connection import Connection
from bbpipe.server.endpoint import Endpoint
from bbpipe.server.sql import connect_for_sql
from bbpipe.server.summaries import require_summaries_in, require_summarizer


class Beside:
    """The SQL connection that the filters of one stage share. Each filter calls `open` while the stage prepares."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.lock = threading.Lock()
        """Hold this during a query if more than one thread of the stage may use the connection."""
        self._outcome: Connection | RunError | None = None

    def open(self, context: Context) -> None:
        """Connect on the first call. A failure is kept, and raised only when `connection` is asked for."""
        if self._outcome is None:
            try:
                self._outcome = self._connect(context)
            except RunError as error:
                self._outcome = error

    @property
    def connection(self) -> Connection:
        """The open connection. If it could not be made, this raises the RunError that says why."""
        assert self._outcome is not None
        if isinstance(self._outcome, RunError):
            raise self._outcome
        return self._outcome

    def _connect(self, context: Context) -> Connection:
        cluster, endpoint = context.wait(ClusterInfo), self.endpoint
        require_summaries_in(cluster.major)
        require_usual_sizes(cluster)
        try:
            connection = connect_for_sql(endpoint, cluster.system_id, context)
        except TransientError:
            raise
        except RunError as error:
            raise no_sql_access(error.message) from None
        try:
            require_summarizer(connection)
            sender = f"SELECT FROM pg_stat_activity WHERE pid = {cluster.backend_pid} AND usename = session_user"
            if not connection.query(sender):
                raise RunError("a second connection to the same address reached another server")
        except RunError:
            connection.close()
            raise
        connection.endpoint = endpoint
        return connection


def no_sql_access(refusal: str) -> RunError:
    hint = f"let it connect to a database, and name that in {spell('source.dsn')}"
    return RunError(f"this role has no SQL access ({refusal})", hint)


def require_usual_sizes(cluster: ClusterInfo) -> None:
    if not cluster.has_usual_sizes:
        raise RunError("the server was built with another page or segment size than 8 KiB and 1 GB", "copy it in full")
