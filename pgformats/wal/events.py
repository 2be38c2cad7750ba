"""Reads the WAL records that matter for planning a recovery."""

import struct
from datetime import datetime, timedelta

import msgspec

from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.versions import VERSIONS, Since
from bbpipe.pgformats.wal import POSTGRES_EPOCH_SECONDS, records
from bbpipe.pgformats.wal.database_copies import drop_kind
from bbpipe.pgformats.wal.records import WalRecord

MICROSECONDS = 1_000_000
EPOCH_MICROSECONDS = POSTGRES_EPOCH_SECONDS * MICROSECONDS

LIMITS = (
    "max_connections",
    "max_worker_processes",
    "max_wal_senders",
    "max_prepared_transactions",
    "max_locks_per_transaction",
)
"""The settings that a recovering server must have as high as the WAL's writer, in the order of the WAL's record."""

_TRANSACTION_ENDS = (*records.COMMITS, *records.ABORTS, *records.PREPARED_ENDS)
EVENT_KINDS = {
    *_TRANSACTION_ENDS,
    *records.DATABASE_KINDS,
    *records.TABLESPACE_KINDS,
    *(records.SHUTDOWN_CHECKPOINT, records.ONLINE_CHECKPOINT, records.END_OF_RECOVERY),
    *(records.BACKUP_END, records.PARAMETER_CHANGE, records.RESTORE_POINT),
}
"""The kinds of record that `events_of` reads."""

_CREATE_TABLESPACE = records.TABLESPACE_KINDS[0]
_HAS_DATABASE, _HAS_CHILDREN, _HAS_RELATIONS, _HAS_INVALIDATIONS, _HAS_STATISTICS = 0x01, 0x02, 0x04, 0x08, 0x100


class Commit(msgspec.Struct, frozen=True, array_like=True):
    """The end of a transaction. An abort counts too, since recovery stops at either."""

    lsn: int
    microseconds: int
    """Since 1970, by the server's clock."""
    xid: int


class RestorePoint(msgspec.Struct, frozen=True, array_like=True):
    lsn: int
    microseconds: int
    name: bytes


class Checkpoint(msgspec.Struct, frozen=True, array_like=True):
    """Enough of a checkpoint record to tell it from another server's at the same LSN. pg_control has a copy."""

    lsn: int
    seconds: int
    next_xid: int

    @classmethod
    def parse(cls, lsn: int, data: bytes, major: int) -> "Checkpoint":
        next_xid, seconds = struct.unpack_from(VERSIONS[major].checkpoint_layout, data)
        return cls(lsn, seconds, next_xid)


class BackupEnd(msgspec.Struct, frozen=True, array_like=True):
    start_lsn: int
    end_lsn: int


class Promotion(msgspec.Struct, frozen=True, array_like=True):
    timeline: int
    microseconds: int


class ParameterChange(msgspec.Struct, frozen=True, array_like=True):
    lsn: int
    limits: tuple[int, ...]
    """The values of the settings in `LIMITS`."""
    is_minimal: bool
    """Whether wal_level is minimal from here on, so that the WAL lacks some changes."""


class DatabaseDrop(msgspec.Struct, frozen=True, array_like=True):
    """Replaying it removes the database's files, whether or not its transaction's commit is replayed too."""

    lsn: int
    xid: int


class NewTablespace(msgspec.Struct, frozen=True, array_like=True):
    lsn: int
    path: bytes


Event = Commit | RestorePoint | Checkpoint | BackupEnd | Promotion | ParameterChange | DatabaseDrop | NewTablespace


def format_moment(microseconds: int) -> str:
    """In UTC, and with a numeric offset, since recovery_target_time takes no "Z"."""
    try:
        moment = datetime(1970, 1, 1) + timedelta(microseconds=microseconds)
    except OverflowError:
        return "infinity" if microseconds > 0 else "-infinity"
    return f"{moment.isoformat(' ')}+00"


def may_hold_event(head: bytes) -> bool:
    """Whether a record that starts with these bytes may be one that `events_of` reads."""
    return len(head) < records.KIND_BYTES or records.kind_of(head) in EVENT_KINDS


def events_of(record: WalRecord, major: int) -> list[Event]:
    """What an intact record says. A long one may be cut short, which can only cost a prepared transaction's id."""
    try:
        return _events(record, record.main_data, major)
    except struct.error:
        raise FormatError("a WAL record is too short for its kind") from None


def _events(record: WalRecord, data: bytes, major: int) -> list[Event]:
    kind, lsn = record.kind, record.lsn
    if kind in _TRANSACTION_ENDS:
        [time] = struct.unpack_from("<q", data)
        xid = _prepared_xid(data, major) if kind in records.PREPARED_ENDS else record.xid
        return [Commit(lsn, time + EPOCH_MICROSECONDS, xid)]
    if kind == drop_kind(major):
        return [DatabaseDrop(lsn, record.xid)]
    if kind == _CREATE_TABLESPACE:
        path = data[4:].partition(b"\0")[0]
        # A tablespace inside the data directory has no path.
        return [NewTablespace(lsn, path)] if path else []
    if kind == records.BACKUP_END:
        [start_lsn] = struct.unpack_from("<Q", data)
        return [BackupEnd(start_lsn, record.end_lsn)]
    if kind == records.PARAMETER_CHANGE:
        *limits, wal_level = struct.unpack_from("<6i", data)
        return [ParameterChange(lsn, tuple(limits), is_minimal=wal_level == 0)]
    if kind == records.RESTORE_POINT:
        time, name = struct.unpack_from("<q64s", data)
        return [RestorePoint(lsn, time + EPOCH_MICROSECONDS, name.partition(b"\0")[0])]
    if kind == records.END_OF_RECOVERY:
        time, timeline = struct.unpack_from("<qI", data)
        return [Promotion(timeline, time + EPOCH_MICROSECONDS)]
    if kind not in (records.SHUTDOWN_CHECKPOINT, records.ONLINE_CHECKPOINT):
        return []
    checkpoint = Checkpoint.parse(lsn, data, major)
    timeline, earlier_timeline = struct.unpack_from("<8xII", data)
    if timeline == earlier_timeline:
        return [checkpoint]
    # A recovery that ends by itself, and not by a promotion, begins its timeline with a checkpoint.
    return [checkpoint, Promotion(timeline, checkpoint.seconds * MICROSECONDS)]


def _prepared_xid(data: bytes, major: int) -> int:
    """The id of the prepared transaction that a record ends, or 0 if `data` is cut short before it.

    The id follows several lists, each of which is there only if a flag says so.
    """

    def number_at(offset: int) -> int:
        piece = data[offset : offset + 4]
        return int.from_bytes(piece, "little") if len(piece) == 4 else 0

    flags = number_at(8)
    offset = 20 if flags & _HAS_DATABASE else 12
    item_bytes = {
        _HAS_CHILDREN: 4,
        _HAS_RELATIONS: 12,
        _HAS_STATISTICS: 16 if major >= Since.WIDE_STATISTICS_IDS else 12,
        _HAS_INVALIDATIONS: 16,
    }
    for flag, size in item_bytes.items():
        if flags & flag:
            offset += 4 + size * number_at(offset)
    return number_at(offset)
