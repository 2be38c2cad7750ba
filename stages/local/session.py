"""The SQL session that a local backup runs under. If it ends, the backup is void."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from pgformats.lsn import parse_lsn
from pipeline.context import TICK_SECONDS, Context
from pipeline.errors import RunError
from stages.server.commands import has_usual_sizes
from stages.server.endpoint import Endpoint
from stages.server.sql import connect_for_sql


class Stopped(msgspec.Struct, frozen=True):
    lsn: int
    label: bytes


class Session:
    def __init__(self, endpoint: Endpoint, pgdata: bytes, context: Context) -> None:
        self._context = context
        self.connection = connection = connect_for_sql(endpoint, None, context)
        self.major = connection.major
        if not has_usual_sizes(connection):
            raise RunError("the server was built with unusual page or segment sizes", "use the replication source")
        self._slot = f"bbpipe_{os.urandom(8).hex()}"
        connection.query(
            f"SELECT pg_create_physical_replication_slot('{self._slot}', true, true)",
            "could not create a temporary replication slot",
        )
        # A copy has the same system id and may have the same postmaster.pid, but it cannot have this new name.
        try:
            os.stat(os.path.join(pgdata, b"pg_replslot", self._slot.encode()))
        except (FileNotFoundError, NotADirectoryError):
            raise RunError(
                f"{os.fsdecode(pgdata)} is not the data directory of the server that source.dsn reaches",
                "run on that server's host, and check source.pgdata",
            ) from None
        except PermissionError:
            raise RunError(f"this user may not read {os.fsdecode(pgdata)}", "run as the server's user") from None

    def value(self, query: str) -> str:
        return (self.connection.query(query)[0][0] or b"").decode()

    def release_wal(self) -> None:
        self.connection.query(f"SELECT pg_drop_replication_slot('{self._slot}')")

    def start(self, label: str, *, fast: bool) -> int:
        text = f"convert_from(decode('{os.fsencode(label).hex()}', 'hex'), 'UTF8')"
        call = f"pg_backup_start({text}, {fast})" if self.major >= 15 else f"pg_start_backup({text}, {fast}, false)"
        [[lsn]] = self.connection.query(f"SELECT {call}", "could not start the backup")
        return parse_lsn((lsn or b"").decode())

    def stop(self, *, wait_for_archiving: bool) -> Stopped:
        call = (
            f"pg_backup_stop({wait_for_archiving})"
            if self.major >= 15
            else f"pg_stop_backup(false, {wait_for_archiving})"
        )
        [[lsn, label, _]] = self.connection.query(f"SELECT * FROM {call}", "could not stop the backup")
        return Stopped(parse_lsn((lsn or b"").decode()), label or b"")

    @contextmanager
    def watched(self) -> Iterator[None]:
        """While the block runs, the loss of the connection fails the run at once."""
        done = threading.Event()

        def watch() -> None:
            while not done.wait(TICK_SECONDS):
                self.connection.wait_for_input(0)
                self.connection.pgconn.is_busy()

        join = self._context.spawn(watch, "watch")
        yield
        done.set()
        join()
