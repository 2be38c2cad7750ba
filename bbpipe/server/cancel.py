"""Asks a server to stop the command that one of its connections is running."""

import select
import time
from contextlib import suppress

from psycopg import OperationalError, pq
from psycopg.pq.abc import PGconn

CANCEL_SECONDS = 1.0
"""How long to wait for the server's answer. It must fit in the time that the supervisor gives a cancelled stage."""
_POLLING_SINCE = 170000
"""The first version of libpq that can cancel without blocking."""


def cancel_command(pgconn: PGconn) -> bool:
    """Send a cancel request, on a connection of its own. Return False if no answer came in time.

    A refused connection counts as success: the server has stopped, and so has the command.
    """
    deadline = time.monotonic() + CANCEL_SECONDS
    with suppress(OperationalError):
        if pq.version() < _POLLING_SINCE:
            pgconn.get_cancel().cancel()
            return True
        request = pgconn.cancel_conn()
        request.start()
        step: int = pq.PollingStatus.WRITING
        while step in (pq.PollingStatus.READING, pq.PollingStatus.WRITING):
            poller = select.poll()
            poller.register(request.socket, select.POLLIN if step == pq.PollingStatus.READING else select.POLLOUT)
            if not poller.poll(1000 * max(0, deadline - time.monotonic())):
                return False
            step = request.poll()
    return True
