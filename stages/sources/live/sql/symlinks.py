"""Learns which names in a server's data directory are links, which no SQL function can tell.

Only BASE_BACKUP looks at a name without following it. It warns of each link while it estimates the backup's size, which
is before it sends any file. So a backup is started for those warnings alone, and then cancelled.
"""

from psycopg import pq

from bbpipe.pgformats.backup_warnings import SkippedNames
from bbpipe.pgformats.wire import ServerReport
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import RunError
from bbpipe.server.cancel import cancel_command
from bbpipe.server.commands import BackupRequest
from bbpipe.server.connection import report_of
from bbpipe.server.endpoint import Endpoint
from bbpipe.server.errors import server_error
from bbpipe.server.sql import connect_for_sql
from bbpipe.stages.sources.live.sql.lane import SessionLock

_SLOWEST_RATE = 32 << 10
_RESULTS_BEFORE_FILES = 2
"""The backup's start, and the sizes of its tablespaces."""


def ask_for_links(endpoint: Endpoint, context: Context, *, fast_checkpoint: bool) -> SkippedNames:
    request = BackupRequest.throwaway(
        "bbpipe looks for links", fast_checkpoint=fast_checkpoint, estimate_size=True, max_rate=_SLOWEST_RATE
    )
    reports: list[ServerReport] = []
    with connect_for_sql(endpoint, None, context, as_wal_sender=True) as connection:
        context.wait(SessionLock).require_seen_by(connection)
        if connection.show("client_min_messages") == "error":
            connection.query("SET client_min_messages = warning")
        connection.pgconn.notice_handler = lambda result: reports.append(report_of(result))
        connection.send(request.command(connection.major))
        for _ in range(_RESULTS_BEFORE_FILES):
            if not (result := connection.next_result()):
                raise RunError("the server's reply to BASE_BACKUP has ended early")
            if result.status != pq.ExecStatus.TUPLES_OK:
                raise server_error("could not run BASE_BACKUP", report_of(result))
        cancel_command(connection.pgconn)
    return SkippedNames(reports)
