"""Which databases the WAL of a backup makes from files that the backup may lack."""

import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bbpipe.pgformats.wal.database_copies import unrecoverable_databases
from bbpipe.pgformats.wal.records import WalRecord


def record(kind, *numbers, extra_headers=b""):
    data = struct.pack(f"<{len(numbers)}I", *numbers)
    header = bytes(16) + bytes([kind | 1, 4]) + bytes(6)
    return WalRecord(0, 0, header + extra_headers + bytes([255, len(data)]) + data)


def copy(database, template, space=7, template_space=7):
    return record(0x00, database, space, template, template_space, extra_headers=b"\xfd\0\0")


def drop(database, *spaces):
    return record(0x20, database, len(spaces), *spaces)


@pytest.mark.parametrize(
    ("records", "lost"),
    [
        ([copy(2, 1)], []),
        ([copy(2, 1), drop(3, 7), drop(1, 8)], []),
        ([copy(2, 1), drop(1, 8, 7)], [2]),
        ([copy(2, 1), drop(1, 7), drop(2, 7)], []),
        ([copy(1, 1, 8, 7), drop(1, 7)], [1]),
        ([copy(1, 1, 8, 7), drop(1, 7), copy(1, 1, 7, 8), drop(1, 8)], [1]),
        ([copy(2, 1), copy(3, 2), drop(2, 7)], []),
        ([copy(2, 1), copy(3, 2), drop(2, 7), drop(1, 7)], [3]),
        ([record(0x10, 1, 7), copy(2, 1), drop(1, 7)], []),
    ],
)
def test_a_copy_is_lost_with_the_folder_that_it_goes_back_to(records, lost):
    assert unrecoverable_databases(records, 15) == lost


def test_drop_has_another_number_before_15():
    records = [copy(2, 1), record(0x10, 1, 1, 7)]
    assert (unrecoverable_databases(records, 14), unrecoverable_databases(records, 15)) == ([2], [])


@given(st.lists(st.binary(min_size=24, max_size=60), max_size=5), st.sampled_from([14, 15]))
def test_any_records_can_be_judged(records, major):
    assert len(unrecoverable_databases([WalRecord(0, 0, each) for each in records], major)) <= len(records)
