"""Asks a server about its archiving, with whatever rights the role has. It only reads, and so makes no WAL.

Every age is worked out by the server, so that no two clocks are compared.
"""

import time
from dataclasses import dataclass, field, replace
from functools import partial

import msgspec

from bbpipe.pgformats.versions import Since
from bbpipe.pgformats.wal import parse_segment_size
from bbpipe.pipeline.errors import RunError, TransientError
from bbpipe.repository.wal.names import timeline_of
from bbpipe.server.commands import identify, is_standby, slot_position
from bbpipe.server.connection import Connection
from bbpipe.server.endpoint import Endpoint
from bbpipe.server.sql import system_id_of

ANSWER_SECONDS = 5
"""How long the server gets for each answer, and how long one that is restarting is tried."""
_PAUSE_SECONDS = 0.5

_ACTIVITY = """
    WITH here AS (
        SELECT is_standby, CASE WHEN is_standby THEN greatest(pg_last_wal_receive_lsn(), pg_last_wal_replay_lsn())
            ELSE pg_current_wal_flush_lsn() END AS lsn
        FROM pg_is_in_recovery() AS is_standby
    )
    SELECT json_build_object(
        'is_standby', is_standby,
        'lsn', lsn - '0/0',
        'segment', CASE WHEN NOT is_standby THEN pg_walfile_name(lsn) END,
        'is_receiving', EXISTS (SELECT FROM pg_stat_wal_receiver),
        'last_xid', (txid_snapshot_xmax(txid_current_snapshot()) - 1) % 4294967296,
        'started_age', extract(epoch FROM now() - pg_postmaster_start_time()),
        'configured_age', extract(epoch FROM now() - pg_conf_load_time()),
        'redo_lsn', redo_lsn - '0/0',
        'checkpoint_age', extract(epoch FROM now() - checkpoint_time) - 1,
        'last_archived', last_archived_wal,
        'archived_age', extract(epoch FROM now() - last_archived_time),
        'last_failed', last_failed_wal,
        'failed_age', extract(epoch FROM now() - last_failed_time),
        'failed_count', failed_count,
        'services', (SELECT count(*) FROM pg_stat_replication WHERE application_name = 'bbpipe'),
        'replicas', (SELECT count(*) FROM pg_stat_replication WHERE application_name <> 'bbpipe'),
        'may_list_files', has_function_privilege('pg_ls_waldir()', 'EXECUTE')
            AND has_function_privilege('pg_ls_archive_statusdir()', 'EXECUTE'))
    FROM here, pg_stat_archiver, pg_control_checkpoint()
"""
# Going through JSON gives null for inactive_since on the versions that lack it.
_SLOTS = """
    SELECT coalesce(json_object_agg(slot_name, json_build_object(
        'name', slot_name, 'lsn', restart_lsn - '0/0', 'is_active', active, 'is_lost', wal_status = 'lost' IS TRUE,
        'inactive_age', extract(epoch FROM now() - (to_jsonb(s) ->> 'inactive_since')::timestamptz))), '{}')
    FROM pg_replication_slots s WHERE slot_type = 'physical' AND NOT temporary
"""
_AGES = (
    "SELECT coalesce(json_object_agg({}, extract(epoch FROM now() - modification)), '{{}}') FROM {} WHERE name ~ '{}'"
)
_WAL_AGES = _AGES.format("name", "pg_ls_waldir()", "^[0-9A-F]{8}([0-9A-F]{16}|[.]history)$")
_READY_AGES = _AGES.format("left(name, -6)", "pg_ls_archive_statusdir()", "^[0-9A-Za-z.]+[.]ready$")


class Activity(msgspec.Struct, frozen=True):
    """What any role sees over SQL. Each age is in seconds."""

    is_standby: bool
    lsn: int
    segment: str | None
    is_receiving: bool
    last_xid: int
    """The highest transaction that has ended."""
    started_age: float
    configured_age: float
    redo_lsn: int
    checkpoint_age: float
    last_archived: str | None
    archived_age: float | None
    last_failed: str | None
    failed_age: float | None
    failed_count: int
    services: int
    """The WAL senders whose client is bbpipe. `replicas` counts the others."""
    replicas: int
    may_list_files: bool


class SlotState(msgspec.Struct, frozen=True):
    name: str
    lsn: int | None
    is_active: bool | None = None
    is_lost: bool = False
    inactive_age: float | None = None


@dataclass(frozen=True, kw_only=True)
class ServerView:
    """One look at a server. What the role may not see is None."""

    system_id: int
    is_standby: bool
    timeline: int | None
    lsn: int
    """The end of the WAL that it has flushed."""
    segment_bytes: int
    archive_mode: str
    command: str = field(repr=False)
    """Its archive_library or archive_command, which may hold a secret."""
    switches_when_quiet: bool
    """Whether archive_timeout is set."""
    activity: Activity | None = None
    slots: dict[str, SlotState] | None = None
    """Its permanent physical replication slots. A replication connection shows only the one that was asked for."""
    wal_ages: dict[str, float] | None = None
    """How many seconds ago each segment and history file in pg_wal was last written."""
    ready_ages: dict[str, float] | None = None
    """How many seconds each file has waited for archive_command."""

    @property
    def has_archiver(self) -> bool:
        return self.archive_mode == "always" or (self.archive_mode == "on" and not self.is_standby)

    @property
    def runs_command(self) -> bool:
        return self.has_archiver and bool(self.command)


def ask_server(endpoint: Endpoint, slot: str) -> ServerView:
    """Ask over SQL, or else over a replication connection. Raise the error of the first if both fail."""
    options = {**endpoint.options, "connect_timeout": str(ANSWER_SECONDS)}
    endpoint = replace(endpoint, options=options, mptcp="off", timeout_seconds=ANSWER_SECONDS)
    deadline = time.monotonic() + ANSWER_SECONDS
    while True:
        try:
            with Connection(endpoint, None, sql=True) as connection:
                return _over_sql(connection)
        except RunError as error:
            if time.monotonic() > deadline:
                raise
            if isinstance(error, TransientError):
                time.sleep(_PAUSE_SECONDS)
                continue
            try:
                with Connection(endpoint, None) as connection:
                    return _over_replication(connection, slot)
            except RunError:
                raise error from None


def _over_sql(connection: Connection) -> ServerView:
    json_of = partial(connection.value, failed_to="could not ask about archiving")
    connection.query("SET search_path = pg_catalog; SET default_transaction_isolation = 'read committed'")
    activity = msgspec.json.decode(json_of(_ACTIVITY), type=Activity)
    timeline = timeline_of(activity.segment) if activity.segment else None
    view = replace(
        _with_settings(connection, system_id_of(connection), timeline, activity.lsn, is_standby=activity.is_standby),
        activity=activity,
        slots=msgspec.json.decode(json_of(_SLOTS), type=dict[str, SlotState]),
    )
    if not activity.may_list_files:
        return view
    wal, ready = (msgspec.json.decode(json_of(each), type=dict[str, float]) for each in (_WAL_AGES, _READY_AGES))
    return replace(view, wal_ages=wal, ready_ages=ready)


def _over_replication(connection: Connection, slot: str) -> ServerView:
    server = identify(connection)
    view = _with_settings(connection, server.system_id, server.timeline, server.lsn, is_standby=is_standby(connection))
    if connection.major < Since.READ_REPLICATION_SLOT:
        return view
    lsn = slot_position(connection, slot)
    # The service's replication slot holds WAL from the start, so one without a position has lost it.
    return replace(view, slots={} if lsn is None else {slot: SlotState(slot, lsn or None, is_lost=not lsn)})


def _with_settings(
    connection: Connection, system_id: int, timeline: int | None, lsn: int, *, is_standby: bool
) -> ServerView:
    library = connection.show("archive_library") if connection.major >= Since.ARCHIVE_LIBRARY else ""
    return ServerView(
        system_id=system_id,
        is_standby=is_standby,
        timeline=timeline,
        lsn=lsn,
        segment_bytes=parse_segment_size(connection.show("wal_segment_size")),
        archive_mode=connection.show("archive_mode"),
        command=library or connection.show("archive_command"),
        switches_when_quiet=connection.show_seconds("archive_timeout") > 0,
    )
