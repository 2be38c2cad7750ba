"""The replication commands, in the grammar of each server version."""

from dataclasses import replace
from typing import Literal

import msgspec

from pgformats.checksums import Algorithm
from pgformats.lsn import format_lsn, parse_lsn
from pgformats.wal import History, parse_segment_size
from pipeline.errors import Problem, RunError
from stages.facts import ClusterInfo
from stages.server.connection import Connection
from stages.server.endpoint import Endpoint
from stages.server.errors import UNDEFINED_OBJECT, ServerError

DROP_TIMEOUT_SECONDS = 10
SERVER_MAX_RATE = 1 << 30
"""In bytes a second. The server refuses a higher limit."""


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
    incremental: bool = False

    def unsupported(self, major: int) -> list[Problem]:
        """What this request asks for that a server of that version lacks."""
        needs = [
            (self.server_target, 15, "backup targets", "write the backup on the client"),
            (self.compression, 15, "server-side compression", "compress on the client"),
            (self.incremental, 17, "incremental backup", "take a full backup"),
        ]
        return [
            Problem(f"PostgreSQL {major} does not support {what}, which came with {since}", f"{instead} instead")
            for asked, since, what, instead in needs
            if asked and major < since
        ]

    def command(self, major: int, *, blackhole_name: str = "blackhole") -> str:
        modern = major >= 15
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
            "COMPRESSION_DETAIL": self.compression_detail,
        }
        options += [f"{name} {_literal(value)}" for name, value in values.items() if value]
        return f"BASE_BACKUP ({', '.join(options)})" if modern else f"BASE_BACKUP {' '.join(options)}"


class Identity(msgspec.Struct, frozen=True):
    system_id: int
    timeline: int
    lsn: int


def identify(connection: Connection) -> Identity:
    system_id, timeline, lsn = (value or b"" for value in connection.query("IDENTIFY_SYSTEM")[0][:3])
    return Identity(int(system_id), int(timeline), parse_lsn(lsn.decode()))


def describe_cluster(connection: Connection) -> ClusterInfo:
    return ClusterInfo(
        major=connection.major,
        system_id=identify(connection).system_id,
        wal_segment_bytes=parse_segment_size(connection.show("wal_segment_size")),
        directory_mode=0o750 if int(connection.show("data_directory_mode"), 8) & 0o070 else 0o700,
        has_page_checksums=connection.show("data_checksums") == "on",
        has_usual_sizes=has_usual_sizes(connection),
        address={name: value for name in ("host", "hostaddr", "port") if (value := getattr(connection.pgconn, name))},
        backend_pid=connection.pgconn.backend_pid,
    )


def has_usual_sizes(connection: Connection) -> bool:
    return (connection.show("block_size"), connection.show("segment_size")) == ("8192", "1GB")


def idle_timeout_seconds(connection: Connection) -> float:
    """0 if there is none."""
    text = connection.show("idle_session_timeout") if connection.major >= 14 else "0"
    number = text.rstrip("dhimns")
    return int(number) * {"": 0, "ms": 0.001, "s": 1, "min": 60, "h": 3600, "d": 86400}[text.removeprefix(number)]


def create_slot(connection: Connection, name: str) -> None:
    command = f"CREATE_REPLICATION_SLOT {_identifier(name)} PHYSICAL RESERVE_WAL"
    connection.query(command, f'could not create replication slot "{name}"')


def create_temporary_slot(connection: Connection) -> str:
    """It holds WAL from now until the connection ends."""
    name = f"bbpipe_{connection.pgconn.backend_pid}"
    command = f"CREATE_REPLICATION_SLOT {name} TEMPORARY PHYSICAL RESERVE_WAL"
    connection.query(command, "could not create a temporary replication slot")
    return name


def drop_slot_of_cluster(endpoint: Endpoint, name: str, system_id: int | None) -> None:
    """On a connection of its own. That it is gone already is no error."""
    try:
        with Connection(replace(endpoint, timeout_seconds=DROP_TIMEOUT_SECONDS), None) as connection:
            if system_id not in (None, identify(connection).system_id):
                raise RunError("this is another cluster")
            connection.query(f"DROP_REPLICATION_SLOT {_identifier(name)} WAIT")
    except RunError as error:
        if not (isinstance(error, ServerError) and error.sqlstate == UNDEFINED_OBJECT):
            raise RunError(
                f'replication slot "{name}" is still on the server, holding WAL: {error.message}',
                f"run SELECT pg_drop_replication_slot('{name}') there",
            ) from None


def start_replication(connection: Connection, slot: str | None, lsn: int, timeline: int) -> tuple[int, int] | None:
    """Start the copy. If that timeline ends right there, give the next one and its start instead."""
    through = f"SLOT {_identifier(slot)} " if slot else ""
    connection.send(f"START_REPLICATION {through}{format_lsn(lsn)} TIMELINE {timeline}")
    return next_timeline(connection)


def next_timeline(connection: Connection) -> tuple[int, int] | None:
    """Read what follows a WAL stream: an error, nothing, or the next timeline and its start."""
    match connection.results('could not send replication command "START_REPLICATION"'):
        case [[bytes(timeline), bytes(lsn)]]:
            return int(timeline), parse_lsn(lsn.decode())
    return None


def probe_slot(connection: Connection, name: str) -> None:
    """Take the slot and let it go unchanged. Every version has this way to learn that it exists and is free."""
    now = identify(connection)
    if start_replication(connection, name, now.lsn, now.timeline) is None:
        connection.put_copy_end()
        while (payload := connection.copy_data()) is not None:
            if not payload:
                connection.wait_for_input(1)
        next_timeline(connection)


def timeline_history(connection: Connection, timeline: int) -> bytes:
    return connection.query(f"TIMELINE_HISTORY {timeline}")[0][1] or b""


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
