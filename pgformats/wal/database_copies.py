"""Finds the databases that recovery could not rebuild.

ALTER DATABASE SET TABLESPACE, and CREATE DATABASE by copying files, log only which folder they copied. Recovery copies
that folder again, from the backup. If the server has dropped it meanwhile, the backup may have only a part of it.
"""

import struct
from collections.abc import Iterable
from typing import NamedTuple

from bbpipe.pgformats.versions import Since
from bbpipe.pgformats.wal.records import DATABASE_KINDS, WalRecord

_FILE_COPY, _WAL_LOG = DATABASE_KINDS[:2]


class DatabaseFolder(NamedTuple):
    database: int
    tablespace: int


def drop_kind(major: int) -> int:
    return DATABASE_KINDS[2 if major >= Since.CREATE_DATABASE_BY_WAL else 1]


def unrecoverable_databases(records: Iterable[WalRecord], major: int) -> list[int]:
    """Take the database manager's intact records in a backup's WAL, in order, and give OIDs."""
    drop = drop_kind(major)
    # For each folder that the WAL makes: the folder of the backup from which its files come, if any.
    origins: dict[DatabaseFolder, DatabaseFolder | None] = {}
    lost: set[DatabaseFolder] = set()
    for record in records:
        kind, numbers = record.kind, _numbers_in(record)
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


def _numbers_in(record: WalRecord) -> tuple[int, ...]:
    """The record's data, which is all numbers of 32 bits."""
    data = record.main_data
    return struct.unpack_from(f"<{len(data) // 4}I", data)
