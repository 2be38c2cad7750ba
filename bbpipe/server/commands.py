"""The replication commands, in the grammar of each server version."""

import time
from contextlib import suppress
from typing import Literal, Self

import msgspec

from bbpipe.contracts.facts import ClusterInfo
from bbpipe.pgformats.checksums import Algorithm
from bbpipe.pgformats.lsn import WalPoint, format_lsn
from bbpipe.pgformats.versions import Since
from bbpipe.pgformats.wal import History, parse_segment_size, status_message
from bbpipe.pipeline.errors import Problem, RunError
from bbpipe.server.connection import Connection, lsn_of
from bbpipe.server.errors import SYNTAX_ERROR, UNDEFINED_FILE, behind_pooler, suppress_sqlstate
from bbpipe.server.history import MissingHistory
from bbpipe.server.sql import system_id_of

SERVER_MAX_RATE = 1 << 30
"""The highest rate limit that the server accepts, in bytes a second."""


class BackupRequest(msgspec.Struct, frozen=True, kw_only=True):
    label: str
    fast_checkpoint: bool
    estimate_size: bool
    include_wal: bool
    wait_for_archiving: bool
    max_rate: int | None
    tablespace_map: bool
    verify_pages: bool
    manifest: Literal["on", "off", "force-encode"]
    checksums: Algorithm
    server_target: str | None = None
    server_path: str | None = None
    compression: str | None = None
    compression_detail: str | None = None
    """The detail exactly as the user typed it, even if it is empty. The server judges whether it is valid."""
    incremental: bool = False

    @classmethod
    def throwaway(cls, label: str, *, fast_checkpoint: bool, estimate_size: bool, max_rate: int | None) -> Self:
        """For a backup that is taken only to learn something, and so needs no WAL, no checks and no manifest."""
        return cls(
            label=label,
            fast_checkpoint=fast_checkpoint,
            estimate_size=estimate_size,
            include_wal=False,
            wait_for_archiving=False,
            max_rate=max_rate,
            tablespace_map=False,
            verify_pages=False,
            manifest="off",
            checksums="none",
        )

    def unsupported(self, major: int) -> list[Problem]:
        """Return a problem for each thing that this request asks for and a server of that version lacks."""
        compresses = self.compression or self.compression_detail
        needs = [
            (self.server_target, Since.BACKUP_TARGETS, "backup targets", "write the backup on the client"),
            (compresses, Since.SERVER_COMPRESSION, "server-side compression", "compress on the client"),
            (self.incremental, Since.INCREMENTAL_BACKUP, "incremental backup", "take a full backup"),
        ]
        return [
            Problem(f"PostgreSQL {major} does not support {what}, which came with {since}", f"{instead} instead")
            for asked, since, what, instead in needs
            if asked and major < since
        ]

    def command(self, major: int, *, blackhole_name: str = "blackhole") -> str:
        modern = major >= Since.BACKUP_OPTIONS_IN_BRACKETS
        options = [f"LABEL {_literal(self.label)}"]
        for wanted, option in (
            (self.estimate_size, "PROGRESS"),
            (self.fast_checkpoint, "CHECKPOINT 'fast'" if modern else "FAST"),
            (self.include_wal, "WAL"),
            (not self.wait_for_archiving, "WAIT false" if modern else "NOWAIT"),
            (self.tablespace_map, "TABLESPACE_MAP"),
            (not self.verify_pages, "VERIFY_CHECKSUMS false" if modern else "NOVERIFY_CHECKSUMS"),
            (self.incremental, "INCREMENTAL"),
        ):
            if wanted:
                options.append(option)
        if self.max_rate and self.max_rate <= SERVER_MAX_RATE:
            options.append(f"MAX_RATE {self.max_rate // 1024}")
        has_manifest = self.manifest != "off"
        values = {
            "MANIFEST": has_manifest and ("yes" if self.manifest == "on" else self.manifest),
            "MANIFEST_CHECKSUMS": has_manifest and self.checksums.upper(),
            "TARGET": blackhole_name if self.server_target == "blackhole" else self.server_target,
            "TARGET_DETAIL": self.server_path,
            "COMPRESSION": self.compression,
        }
        options += [f"{name} {_literal(value)}" for name, value in values.items() if value]
        if self.compression_detail is not None:
            if not self.compression:
                options.append("COMPRESSION 'none'")
            options.append(f"COMPRESSION_DETAIL {_literal(self.compression_detail)}")
        return f"BASE_BACKUP ({', '.join(options)})" if modern else f"BASE_BACKUP {' '.join(options)}"


class ServerIdentity(msgspec.Struct, frozen=True):
    system_id: int
    timeline: int
    lsn: int


def identify(connection: Connection) -> ServerIdentity:
    with suppress_sqlstate(SYNTAX_ERROR):
        [[system_id, timeline, lsn, *_]] = connection.query("IDENTIFY_SYSTEM")
        return ServerIdentity(int(system_id or b""), int(timeline or b""), lsn_of(lsn))
    # A pooler has ignored the request for a replication connection, and lent an ordinary one.
    raise behind_pooler()


def reports_standby(connection: Connection) -> bool:
    """As `is_standby`, but it never guesses: PostgreSQL 13 counts as a primary."""
    return connection.major >= Since.IN_HOT_STANDBY_SETTING and is_standby(connection)


def is_standby(connection: Connection) -> bool:
    """A replication connection to PostgreSQL 13 can only guess, and takes a read-only primary for a standby."""
    if connection.is_sql:
        return connection.value("SELECT pg_is_in_recovery()") == "t"
    setting = "in_hot_standby" if connection.major >= Since.IN_HOT_STANDBY_SETTING else "transaction_read_only"
    return connection.show(setting) == "on"


def describe_cluster(connection: Connection) -> ClusterInfo:
    if (checksums := connection.show("data_checksums")) not in ("on", "off"):
        message = f"the server has data_checksums = {checksums}, a state that this bbpipe does not know"
        raise RunError(message, "try again once it is on or off")
    return ClusterInfo(
        major=connection.major,
        system_id=system_id_of(connection) if connection.is_sql else identify(connection).system_id,
        wal_segment_bytes=parse_segment_size(connection.show("wal_segment_size")),
        directory_mode=0o750 if int(connection.show("data_directory_mode"), 8) & 0o070 else 0o700,
        has_page_checksums=checksums == "on",
        has_usual_sizes=has_usual_sizes(connection),
        backend_pid=connection.pgconn.backend_pid,
        archives=connection.show("archive_mode") != "off",
    )


def has_usual_sizes(connection: Connection) -> bool:
    return (connection.show("block_size"), connection.show("segment_size")) == ("8192", "1GB")


def idle_timeout_seconds(connection: Connection) -> float:
    """Return the server's idle_session_timeout, or 0 if there is none."""
    return connection.show_seconds("idle_session_timeout") if connection.major >= Since.IDLE_SESSION_TIMEOUT else 0


def create_slot(connection: Connection, name: str, *, reserves_wal: bool = True) -> None:
    """Create a permanent replication slot.

    Without `reserves_wal`, it begins to hold WAL only when a stream through it first reports its position.
    """
    command = f"CREATE_REPLICATION_SLOT {_identifier(name)} PHYSICAL{' RESERVE_WAL' if reserves_wal else ''}"
    connection.query(command, f'could not create replication slot "{name}"')


def create_temporary_slot(connection: Connection, name: str | None = None, *, reserves_wal: bool = True) -> str:
    """Create a replication slot that lasts until the connection ends or has an error, and return its name."""
    # A pooler that passes replication through makes up a process id, which may be negative.
    name = name or f"bbpipe_{abs(connection.pgconn.backend_pid)}"
    if connection.is_sql:
        command = f"SELECT pg_create_physical_replication_slot('{name}', {reserves_wal}, true)"
    else:
        command = f"CREATE_REPLICATION_SLOT {name} TEMPORARY PHYSICAL{' RESERVE_WAL' if reserves_wal else ''}"
    connection.query(command, "could not create a temporary replication slot")
    return name


def drop_slot(connection: Connection, name: str) -> None:
    if connection.is_sql:
        connection.query(
            f"SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE slot_name = {_literal(name)}"
        )
    else:
        connection.query(f"DROP_REPLICATION_SLOT {_identifier(name)} WAIT")


def close_with_slot(connection: Connection, temporary_slot: str | None) -> None:
    """Close the connection, and first drop its temporary replication slot.

    If the connection is busy or broken, that is left to the server, which drops it when the session ends.
    """
    if temporary_slot and connection.is_idle:
        connection.begin_farewell()
        with suppress(RunError):
            drop_slot(connection, temporary_slot)
    connection.close()


def has_slot(connection: Connection, name: str) -> bool:
    """Whether the replication slot exists. Over a replication connection, this needs PostgreSQL 15 or later."""
    if connection.is_sql:
        return bool(connection.query(f"SELECT FROM pg_replication_slots WHERE slot_name = {_literal(name)}"))
    return slot_position(connection, name) is not None


def slot_position(connection: Connection, name: str) -> int | None:
    """From where a physical replication slot keeps WAL: 0 if it keeps none, and None if there is no such slot.

    This needs PostgreSQL 15 or later.
    """
    [[kind, lsn, _]] = connection.query(f"READ_REPLICATION_SLOT {_identifier(name)}")
    return lsn_of(lsn) if kind else None


def advance_slot(connection: Connection, name: str, needed_lsn: int) -> bool:
    """Release the WAL before `needed_lsn`, over SQL. Return False if there is no such replication slot."""
    target = f"greatest(restart_lsn, '{format_lsn(needed_lsn)}')"
    slot = f"pg_replication_slots WHERE slot_name = {_literal(name)}"
    query = f"SELECT pg_replication_slot_advance(slot_name, {target}) FROM {slot}"
    return bool(connection.query(query, "could not advance the replication slot"))


def renew_slot(connection: Connection, name: str, needed_lsn: int | None) -> None:
    """Use the replication slot, so that it does not count as idle. Given `needed_lsn`, release the WAL before it."""
    if connection.is_sql:
        advance_slot(connection, name, needed_lsn or 0)
    else:
        probe_slot(connection, name, needed_lsn)


def start_replication(connection: Connection, slot: str | None, lsn: int, timeline: int) -> tuple[int, int] | None:
    """Start streaming WAL. If the timeline ends right at `lsn`, return the next timeline and its start instead."""
    through = f"SLOT {_identifier(slot)} " if slot else ""
    connection.send(f"START_REPLICATION {through}{format_lsn(lsn)} TIMELINE {timeline}")
    return next_timeline(connection)


def next_timeline(connection: Connection) -> tuple[int, int] | None:
    """Read what follows a WAL stream: an error, nothing, or the next timeline and its start."""
    match connection.results('could not send replication command "START_REPLICATION"'):
        case [[bytes(timeline), bytes(lsn)]]:
            return int(timeline), lsn_of(lsn)
    return None


def probe_slot(connection: Connection, name: str, move_to_lsn: int | None = None) -> None:
    """Acquire the replication slot and release it, first moving it to `move_to_lsn` if that is given.

    This raises ServerError if the replication slot is missing or in use. Unlike a query, it works in every version.
    """
    now = identify(connection)
    if start_replication(connection, name, now.lsn, now.timeline) is None:
        if move_to_lsn:
            connection.put_copy_data(status_message(move_to_lsn, move_to_lsn, time.time(), wants_reply=False))
        end_stream(connection)


def has_wal_at(connection: Connection, point: WalPoint) -> bool:
    """Whether the server can still stream from a point that it has passed. If not, it logs an error."""
    with suppress_sqlstate(UNDEFINED_FILE):
        if start_replication(connection, None, point.lsn, point.timeline) is None:
            while (payload := _next_copy_data(connection)) is not None and bytes(payload[:1]) != b"w":
                pass
            if payload is None:
                next_timeline(connection)
            end_stream(connection)
        return True
    return False


def end_stream(connection: Connection) -> None:
    """End a WAL stream from this side, and drop what is still on its way."""
    connection.put_copy_end()
    while _next_copy_data(connection) is not None:
        pass
    next_timeline(connection)


def _next_copy_data(connection: Connection) -> memoryview | None:
    since = time.monotonic()
    while (payload := connection.copy_data()) is not None and not payload:
        connection.wait_for_input(1)
        connection.check_silence(since)
    return payload


def after_stream(connection: Connection) -> tuple[int, int] | None:
    """Answer a server that has ended its WAL stream. Return the next timeline and its start, if that was the cause."""
    next_timeline(connection)
    with suppress(RunError):
        connection.put_copy_end()
    return next_timeline(connection)


def timeline_history(connection: Connection, timeline: int) -> bytes:
    """Return the timeline's history file.

    Raises MissingHistory if the server lacks it. Like any error, that drops the connection's temporary replication
    slots.
    """
    with suppress_sqlstate(UNDEFINED_FILE):
        return connection.query(f"TIMELINE_HISTORY {timeline}")[0][1] or b""
    raise MissingHistory(timeline, "the server")


def history_content(connection: Connection) -> tuple[int, bytes]:
    """The server's present timeline, and its history file."""
    timeline = identify(connection).timeline
    return timeline, timeline_history(connection, timeline) if timeline > 1 else b""


def current_history(connection: Connection) -> History:
    return History.parse(*history_content(connection))


def _literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def _identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
