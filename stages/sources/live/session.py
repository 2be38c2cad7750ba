"""The SQL session that a file-by-file backup runs under. If it ends, the backup is void."""

import os
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial

import msgspec

from bbpipe.pgformats.lsn import parse_lsn
from bbpipe.pgformats.versions import Since
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import RunError
from bbpipe.server.commands import advance_slot, close_with_slot, create_temporary_slot, drop_slot, has_usual_sizes
from bbpipe.server.endpoint import Endpoint
from bbpipe.server.errors import CONFLICT_WITH_RECOVERY, suppress_sqlstate
from bbpipe.server.file_reads import call_despite_conflicts
from bbpipe.server.sql import APPLIED_LSN, connect_for_sql, set_if_allowed
from bbpipe.server.wal_hold import SlotLimits, WalHold, hold_wal_apart

_RELEASE_FUNCTIONS = (
    "pg_current_wal_flush_lsn()",
    "pg_last_wal_replay_lsn()",
    "pg_replication_slot_advance(name, pg_lsn)",
)


class Stopped(msgspec.Struct, frozen=True):
    lsn: int
    label: bytes


class Session:
    def __init__(self, endpoint: Endpoint, context: Context, *, carries_data: bool) -> None:
        self._context = context
        self._endpoint = endpoint
        self._slot: str | None = None
        self._hold: WalHold | None = None
        self._needed_lsn: int | None = None
        self.connection = connection = connect_for_sql(endpoint, None, context, carries_data=carries_data)
        # Only a few of its statements may rightly take long, and those wait `patiently`.
        connection.endpoint = replace(connection.endpoint, timeout_seconds=endpoint.timeout_seconds)
        context.cleanup.callback(lambda: close_with_slot(connection, self._slot))
        self.major = connection.major
        if self.major >= Since.CLIENT_CONNECTION_CHECK:
            # If this process is killed, the server gives up its wait for the checkpoint or the archiver.
            set_if_allowed(connection, {"client_connection_check_interval": "1s"}, context)
        if not has_usual_sizes(connection):
            raise RunError("the server was built with unusual page or segment sizes", "use the replication source")

    def hold_wal(self) -> str:
        """See that a temporary replication slot holds the WAL, and give its name, which no other server has."""
        if not self._slot:
            self._slot = create_temporary_slot(self.connection, f"bbpipe_{os.urandom(8).hex()}")
        return self._slot

    @cached_property
    def may_release_wal(self) -> bool:
        """Whether this role may call `finished_lsn` and `release_wal_before`, as any may unless that was revoked."""
        tests = " AND ".join(f"has_function_privilege('{function}', 'EXECUTE')" for function in _RELEASE_FUNCTIONS)
        if not (is_allowed := bool(call_despite_conflicts(self.connection, f"SELECT WHERE {tests}", []))):
            self._context.warn(
                "the server has to keep all of this backup's WAL until its end",
                f"grant this role EXECUTE on {', '.join(_RELEASE_FUNCTIONS)}",
            )
        return is_allowed

    def finished_lsn(self) -> int:
        """The point up to which the WAL in pg_wal is final."""
        [[text]] = call_despite_conflicts(self.connection, f"SELECT ({APPLIED_LSN})::text", [])
        return parse_lsn((text or b"").decode())

    def release_wal_before(self, lsn: int) -> None:
        self._needed_lsn = lsn
        if not self._slot:
            return
        with suppress_sqlstate(CONFLICT_WITH_RECOVERY):
            if advance_slot(self.connection, self._slot, lsn):
                return
        # A standby has cancelled a query, and any error costs a session its temporary replication slot.
        self._slot = None
        self.hold_wal()

    def release_wal(self) -> None:
        self._needed_lsn = None
        if self._hold:
            self._hold.release()
        if self._slot:
            drop_slot(self.connection, self._slot)
            self._slot = None

    def start(self, label: str, *, fast: bool) -> int:
        if self._slot:
            self._mind_slot_limits()
        text = f"convert_from(decode('{os.fsencode(label).hex()}', 'hex'), 'SQL_ASCII')"
        call = (
            f"pg_backup_start({text}, {fast})"
            if self.major >= Since.PG_BACKUP_START
            else f"pg_start_backup({text}, {fast}, false)"
        )
        with self.connection.patiently():
            [[lsn]] = self.connection.query(f"SELECT {call}", "could not start the backup")
        self._needed_lsn = parse_lsn((lsn or b"").decode())
        return self._needed_lsn

    def stop(self, *, wait_for_archiving: bool) -> Stopped:
        call = (
            f"pg_backup_stop({wait_for_archiving})"
            if self.major >= Since.PG_BACKUP_START
            else f"pg_stop_backup(false, {wait_for_archiving})"
        )
        with self.connection.patiently() if wait_for_archiving else nullcontext():
            [[lsn, label, _]] = self.connection.query(f"SELECT * FROM {call}", "could not stop the backup")
        return Stopped(parse_lsn((lsn or b"").decode()), label or b"")

    def _mind_slot_limits(self) -> None:
        """If the server may take a replication slot away, hold the WAL on another connection.

        It does that by ending the session that owns the replication slot, which would void the backup.
        """
        limits = SlotLimits.of(self.connection)
        if limits.names:
            self.release_wal()
            connect = partial(connect_for_sql, self._endpoint, None, self._context)
            self._hold = hold_wal_apart(self.connection, limits, connect, lambda: self._needed_lsn, self._context)
            if not self._hold:
                self.hold_wal()
