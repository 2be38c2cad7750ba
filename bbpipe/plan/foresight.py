"""Looks at a server before its backup starts, so that a run meets its troubles early, and a dry run meets them too."""

import os
import time

from bbpipe.contracts.facts import Tablespace
from bbpipe.pgconf.archiving import role_question
from bbpipe.pipeline.errors import RunError, UsageError
from bbpipe.plan.base import Plan
from bbpipe.plan.endpoint import choose_server
from bbpipe.plan.nesting import refuse_target_inside
from bbpipe.plan.outside_config import gather_outside_config, takes_outside_config
from bbpipe.plan.recovery.command import archive_of_source
from bbpipe.plan.role import lacks_role
from bbpipe.repository.findings import Code, Finding
from bbpipe.repository.location import Location
from bbpipe.server.commands import identify, reports_standby
from bbpipe.server.connection import Connection
from bbpipe.server.refusals import UnreachableError
from bbpipe.server.sql import connect_for_sql, system_id_of

QUICK_FAILURE_SECONDS = 1
RECEIVER_WAIT_SECONDS = 2
_TABLESPACES = "SELECT oid, pg_tablespace_location(oid) FROM pg_tablespace WHERE pg_tablespace_location(oid) <> ''"
_LONE_STANDBY = (
    "SELECT pg_last_wal_replay_lsn() WHERE pg_is_in_recovery() "
    "AND current_setting('restore_command') = '' AND NOT EXISTS (SELECT FROM pg_stat_wal_receiver)"
)


def look_ahead(plan: Plan) -> None:
    """Call this before the target is connected. It adds what it sees to the plan, and raises its errors."""
    # A job that has no other need for SQL makes no such connection, which the server might log as refused.
    wants_sql = plan.is_dry_run or takes_outside_config(plan) or plan.is_over_sql or plan.job.kind.is_refresh
    has_seen_archiving, standstill_lsn, since = False, None, time.monotonic()
    if wants_sql:
        try:
            with connect_for_sql(choose_server(plan), None, None) as connection:
                connection.endpoint = choose_server(plan)
                plan.system_id = system_id_of(connection)
                _look_at_archiving(plan, connection)
                has_seen_archiving = True
                rows = connection.query(_TABLESPACES)
                plan.tablespaces = [Tablespace(int(oid or 0), location or b"", None) for oid, location in rows]
                standstill_lsn = _standstill_of(connection, waits=Code.STALE_SOURCE not in plan.job.source.accept)
                if takes_outside_config(plan):
                    plan.outside_files = gather_outside_config(plan, connection)
        except RunError as error:
            _raise_if_slow(error, since)
            plan.choices.append(
                f"without SQL, the tablespaces are checked only once the backup starts: {error.message}"
            )
    spaces = [space for space in plan.tablespaces or () if os.path.isabs(space.location)]
    if spaces and Location(plan.job.target.path).is_stdio:
        message = f"can only write single tablespace to stdout, database has {len(spaces) + 1}"
        raise RunError(message, "back up to a folder or a remote store")
    if (lacks_role(plan.job) or _needs_archive(plan)) and not has_seen_archiving:
        _look_without_sql(plan)
    if standstill_lsn:
        plan.weigh(_stale_source(standstill_lsn))
    refuse_target_inside(plan.job, lambda: source_system_id(plan))


def source_system_id(plan: Plan) -> int:
    if not plan.system_id:
        with Connection(choose_server(plan), None, sql=plan.is_over_sql) as connection:
            plan.system_id = system_id_of(connection) if plan.is_over_sql else identify(connection).system_id
    return plan.system_id


def _look_without_sql(plan: Plan) -> None:
    since = time.monotonic()
    try:
        with Connection(choose_server(plan), None, sql=plan.is_over_sql) as connection:
            _look_at_archiving(plan, connection)
    except RunError as error:
        _raise_if_slow(error, since)


def _needs_archive(plan: Plan) -> bool:
    target = plan.job.target
    return plan.job.kind.makes_directory and not target.verbatim and (plan.recovery.standby or target.replace)


def _look_at_archiving(plan: Plan, connection: Connection) -> None:
    """Any role may use SHOW, over either kind of connection. It gives the value in force, wherever that is set."""
    if (lacks_role(plan.job) or _needs_archive(plan)) and connection.show("archive_mode") != "off":
        if _needs_archive(plan):
            plan.source_archive = archive_of_source(plan.job, connection.show("archive_command"))
        # A clone of a standby is a standby too, unless the job says otherwise.
        elif not reports_standby(connection):
            UsageError.raise_for([role_question(is_certain=True)])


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
