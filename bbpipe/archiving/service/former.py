"""Keeps the service's replication slot from filling the pg_wal of a primary that has become a standby."""

import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from bbpipe.pgformats.lsn import WalPoint
from bbpipe.pipeline.errors import BbpipeError
from bbpipe.server import commands
from bbpipe.server.connection import Connection
from bbpipe.server.endpoint import NetworkRoute, routes_of
from bbpipe.server.errors import UNDEFINED_OBJECT, ServerError

VISIT_SECONDS = 5.0


class FormerPrimaries:
    """The other hosts that the connection string names. The replication slot stays on each, for a later failover."""

    def __init__(self, connection: Connection, slot: str, system_id: int, archived: Callable[[], WalPoint]) -> None:
        """`archived` says up to where the archive has all WAL."""
        self._endpoint = replace(connection.endpoint, mptcp="off", is_chosen=True)
        routes = routes_of(connection.endpoint)
        self._routes = [each for each in routes if each != connection.route] if routes[1:] else []
        self._slot = slot
        self._system_id = system_id
        self._archived = archived
        self._closed = threading.Event()

    def start(self) -> None:
        # A host that is down keeps a visit waiting, which the stream must not.
        threading.Thread(target=self._visit_all, name="former primaries", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _visit_all(self) -> None:
        while self._routes and not self._closed.wait(VISIT_SECONDS):
            for route in list(self._routes):
                with suppress(BbpipeError):
                    self._visit(route)

    def _visit(self, route: NetworkRoute) -> None:
        if not (archived := self._archived()).lsn:
            return
        with Connection(replace(self._endpoint, route=route), None) as connection:
            server = commands.identify(connection)
            # On another timeline, it may have WAL that the archive lacks.
            if (server.system_id, server.timeline) != (self._system_id, archived.timeline):
                return
            if not commands.is_standby(connection):
                # It is the primary itself, under another address.
                self._routes.remove(route)
                return
            try:
                commands.probe_slot(connection, self._slot, min(archived.lsn, server.lsn))
            except ServerError as error:
                if error.sqlstate != UNDEFINED_OBJECT:
                    raise
                self._routes.remove(route)
