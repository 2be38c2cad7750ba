"""Looks at a server before its backup starts, so that a run meets its troubles early, and a dry run meets them too."""

import os
import time
from functools import cached_property

from bbpipe.contracts.facts import Tablespace
from bbpipe.pgconf.archiving import role_question
from bbpipe.pipeline.errors import RunError, UsageError
from bbpipe.plan.base import Plan
from bbpipe.plan.nesting import refuse_target_inside
from bbpipe.plan.outside_config import gather_outside_config, takes_outside_config
from bbpipe.plan.recovery.command import archive_of_source
from bbpipe.plan.role import lacks_role
from bbpipe.repository.findings import Code, Finding
from bbpipe.repository.location import Location
from bbpipe.server.commands import identify, reports_standby
from bbpipe.server.connection import Connection
from bbpipe.server.endpoint import Endpoint
from bbpipe.server.refusals import UnreachableError
from bbpipe.server.sql import connect_for_sql, system_id_of

QUICK_FAILURE_SECONDS = 1
RECEIVER_WAIT_SECONDS = 2
_TABLESPACES = "SELECT oid, pg_tablespace_location(oid) FROM pg_tablespace WHERE pg_tablespace_location(oid) <> ''"
_LONE_STANDBY = (
    "SELECT pg_last_wal_replay_lsn() WHERE pg_is_in_recovery() "
    "AND current_setting('restore_command') = '' AND NOT EXISTS (SELECT FROM pg_stat_wal_receiver)"
)


class Foresight:
    """Make it before the target is connected. The constructor adds its warnings to the plan, and raises its errors."""

    def __init__(self, plan: Plan, endpoint: Endpoint, pgdata: str | None = None) -> None:
        self._plan = plan
        self._endpoint = endpoint
        self._system_id: int | None = None
        self._has_looked = False
        self._standstill_lsn: str | None = None
        self.outside_files: dict[bytes, bytes] = {}
        """The configuration from outside the data directory, by the names that it gets in the copy."""
        # A job that has no other need for SQL makes no such connection, which the server might log as refused.
        uses_sql = plan.source_type != "replication" or plan.job.kind.is_refresh
        if plan.is_dry_run or takes_outside_config(plan) or uses_sql:
            self._look(pgdata)
        if (lacks_role(plan.job) or self._needs_archive) and not self._has_looked:
            self._look_without_sql()
        if self._standstill_lsn:
            plan.weigh(_stale_source(self._standstill_lsn))
        refuse_target_inside(plan.job, lambda: self.system_id)

    @cached_property
    def system_id(self) -> int:
        if self._system_id:
            return self._system_id
        is_sql = self._plan.source_type != "replication"
        with Connection(self._endpoint, None, sql=is_sql) as connection:
            return system_id_of(connection) if is_sql else identify(connection).system_id

    def _look(self, pgdata: str | None) -> None:
        plan, since = self._plan, time.monotonic()
        try:
            with connect_for_sql(self._endpoint, None, None) as connection:
                connection.endpoint = self._endpoint
                self._system_id = system_id_of(connection)
                self._look_at_archiving(connection)
                rows = connection.query(_TABLESPACES)
                plan.tablespaces = [Tablespace(int(oid or 0), location or b"", None) for oid, location in rows]
                self._standstill_lsn = _standstill_of(connection, waits=Code.STALE_SOURCE not in plan.job.source.accept)
                if takes_outside_config(plan):
                    self.outside_files = gather_outside_config(plan, connection, pgdata)
        except RunError as error:
            _raise_if_slow(error, since)
            plan.choices.append(
                f"without SQL, the tablespaces are checked only once the backup starts: {error.message}"
            )
        if plan.tablespaces and Location(plan.job.target.path).is_stdio:
            spaces = [space for space in plan.tablespaces if os.path.isabs(space.location)]
            if spaces:
                message = f"can only write single tablespace to stdout, database has {len(spaces) + 1}"
                raise RunError(message, "back up to a folder or a remote store")

    def _look_without_sql(self) -> None:
        since, is_sql = time.monotonic(), self._plan.source_type != "replication"
        try:
            with Connection(self._endpoint, None, sql=is_sql) as connection:
                self._look_at_archiving(connection)
        except RunError as error:
            _raise_if_slow(error, since)

    @property
    def _needs_archive(self) -> bool:
        target = self._plan.job.target
        return (
            self._plan.job.kind.makes_directory
            and not target.verbatim
            and (self._plan.recovery.standby or target.replace)
        )

    def _look_at_archiving(self, connection: Connection) -> None:
        """Any role may use SHOW, over either kind of connection. It gives the value in force, wherever that is set."""
        plan = self._plan
        if (lacks_role(plan.job) or self._needs_archive) and connection.show("archive_mode") != "off":
            if self._needs_archive:
                plan.source_archive = archive_of_source(plan.job, connection.show("archive_command"))
            # A clone of a standby is a standby too, unless the job says otherwise.
            elif not reports_standby(connection):
                UsageError.raise_for([role_question(is_certain=True)])
        self._has_looked = True


def _standstill_of(connection: Connection, *, waits: bool) -> str | None:
    """Where the server stands, if it is a standby that gets no WAL. One that has just started is given a moment."""
    deadline = time.monotonic() + RECEIVER_WAIT_SECONDS
    while rows := connection.query(_LONE_STANDBY):
        if not waits or time.monotonic() > deadline:
            return (rows[0][0] or b"").decode()
        time.sleep(0.1)
    return None


def _stale_source(lsn: str) -> Finding:
    return Finding(
        Code.STALE_SOURCE,
        f"the source is a standby that gets WAL from nowhere, so it stands still at {lsn}",
        "the copy would lack all later changes; check the source's primary_conninfo, and its primary",
        if_accepted="copy it as it stands",
        facts={"lsn": lsn},
    )


def _raise_if_slow(error: RunError, since: float) -> None:
    """The stages report a failure together with the target's problems, but should not sit out a timeout again."""
    if isinstance(error, UnreachableError) and time.monotonic() - since > QUICK_FAILURE_SECONDS:
        raise error
