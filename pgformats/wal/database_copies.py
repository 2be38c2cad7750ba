"""Finds the databases that recovery could not rebuild.

ALTER DATABASE SET TABLESPACE, and CREATE DATABASE by copying files, log only which folder they copied. Recovery copies
that folder again, from the backup. If the server has dropped it meanwhile, the backup may have only a part of it.
"""

import struct
from collections.abc import Iterable
from typing import NamedTuple

from bbpipe.pgformats.versions import Since
from bbpipe.pgformats.wal.records import INFO_AT, main_data

DATABASE_MANAGER = 4
RECORD_START_BYTES = 256
"""How much of a record is needed here. It has room for the drop of a database that was in over 50 tablespaces."""

_FILE_COPY, _WAL_LOG = 0x00, 0x10


class DatabaseFolder(NamedTuple):
    database: int
    tablespace: int


def drop_kind(major: int) -> int:
    return 0x20 if major >= Since.CREATE_DATABASE_BY_WAL else 0x10


def unrecoverable_databases(records: Iterable[bytes], major: int) -> list[int]:
    """Take the starts of the database manager's intact records in a backup's WAL, in order, and give OIDs."""
    drop = drop_kind(major)
    # For each folder that the WAL makes: the folder of the backup from which its files come, if any.
    origins: dict[DatabaseFolder, DatabaseFolder | None] = {}
    lost: set[DatabaseFolder] = set()
    for record in records:
        kind, numbers = record[INFO_AT] & 0xF0, _numbers_in(record)
        if kind == drop:
            for folder in (DatabaseFolder(numbers[0], tablespace) for tablespace in numbers[2:]):
                lost.discard(folder)
                origins.pop(folder, None)
                lost.update(copy for copy, origin in origins.items() if origin == folder)
        elif kind == _FILE_COPY and len(numbers) == 4:
            copy, template = DatabaseFolder(*numbers[:2]), DatabaseFolder(*numbers[2:])
            origins[copy] = origins.get(template, template)
            if template in lost:
                lost.add(copy)
        elif kind == _WAL_LOG and len(numbers) == 2:
            origins[DatabaseFolder(*numbers)] = None
    return sorted({folder.database for folder in lost})


def _numbers_in(record: bytes) -> tuple[int, ...]:
    """The record's data, which is all numbers of 32 bits."""
    data = main_data(record)
    return struct.unpack_from(f"<{len(data) // 4}I", data)
