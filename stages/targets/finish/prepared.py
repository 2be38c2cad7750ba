"""Finds the state files of the transactions that began and were prepared while a backup ran.

A server is meant to remove those at its start, and to make them anew from the WAL. From PostgreSQL 17 on, it looks for
them under a wrong name, and then skips their WAL since the file is there. Such a transaction is lost until a restart.
"""

import os
import re

from bbpipe.pgformats.control import ControlFile
from bbpipe.pgformats.label import BackupLabel
from bbpipe.pgformats.wal import segment_name
from bbpipe.pgformats.wal.events import Checkpoint
from bbpipe.pgformats.wal.reader import WAL_PAGE_BYTES, read_records
from bbpipe.pipeline.files import read_if_present

FOLDER = b"pg_twophase"
_FULL_XID = re.compile(rb"[0-9A-F]{16}")


def state_files(directory: bytes) -> dict[bytes, int]:
    """The transaction's id, with its epoch, by the file's path in the directory."""
    names = filter(_FULL_XID.fullmatch, os.listdir(os.path.join(directory, FOLDER)))
    return {os.path.join(FOLDER, name): int(name, 16) for name in names}


def first_checkpoint(directory: bytes, label: BackupLabel, control: ControlFile) -> Checkpoint | None:
    """The one from which recovery starts, if the directory has that WAL. pg_control may have a later one."""
    folder, segment_bytes = os.path.join(directory, b"pg_wal"), control.wal_segment_bytes
    names, first_lsn = sorted(os.listdir(folder)), label.checkpoint_lsn - label.checkpoint_lsn % WAL_PAGE_BYTES

    def page_at(lsn: int) -> bytes:
        # Where a timeline begins in a segment, a backup has only the new timeline's file.
        ending = segment_name(0, lsn, segment_bytes)[8:].encode()
        name = next((each for each in reversed(names) if each[8:] == ending), None)
        return (name and read_if_present(os.path.join(folder, name), lsn % segment_bytes, WAL_PAGE_BYTES)) or b""

    records = read_records(page_at(first_lsn) + page_at(first_lsn + WAL_PAGE_BYTES), first_lsn)
    record = next((each for each in records if each.lsn == label.checkpoint_lsn), None)
    return Checkpoint.parse(record.lsn, record.main_data, control.major) if record else None
