"""The journal survives a torn end, and notices any other damage."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.incremental import Blocks, IncrementalDecoder, IncrementalHeader, encode_header
from bbpipe.pgformats.layout import is_postgres_path
from bbpipe.pgformats.lsn import WalPoint, WalRange
from bbpipe.pgformats.wal import History
from bbpipe.workdir import journal_format as journal
from bbpipe.workdir.earlier import settle_restore
from bbpipe.workdir.kept import HighWater, KeptFile
from harness.streams import flip_bit

WATER = HighWater(WalPoint(2, 1 << 63), ((1, 5),))
RECORDS = [
    journal.Origin(2**64 - 1, True),
    journal.SlotNamed("s1"),
    journal.Places({0: b"/a\xff", -1: b"/w"}, [b"/a\xff"], []),
    journal.Baseline(WalPoint(1, 3)),
    journal.Kept(WATER, [KeptFile(b"base/1/2", 8192, "crc32c", b"abcd"), KeptFile(b"base/1/3", 0)]),
    journal.Dropped(b"base/1/3"),
    journal.Other(b"log/x"),
]
DATA = journal.HEADER + b"".join(map(journal.encode, RECORDS))


def state_of(records):
    state = journal.State()
    for record in records:
        state.apply(record)
    return state


def test_state_is_what_the_records_add_up_to_and_survives_compaction():
    state = state_of(journal.decode(DATA))
    assert (list(state.kept), state.high_water, state.slot) == ([b"base/1/2"], WATER.point, "s1")
    assert state_of(state.items()) == state


def test_format_version_1_stays_readable():
    stored = b"bbpipe journal 1\n" + bytes.fromhex(
        "1400000009cb21da4b665f3895a66f726967696ecfffffffffffffffffc3c29009000000998266632945ad6492a4736c6f74a273"
        "311b00000025106535f997d5fc94a6706c616365738200c4032f61ffffc4022f7791c4032f61ff901a0000009dba20e8c341db71"
        "92a8626173656c696e6582a874696d656c696e6501a36c736e0354000000ee94877138eaf49493a46b6570749282a874696d656c"
        "696e6502a36c736ecf8000000000000000919201059295c408626173652f312f32cd2000a6637263333263c404616263640095c4"
        "08626173652f312f3300a46e6f6e65c4000013000000c37321c3248a309d92a764726f70706564c408626173652f312f330e0000"
        "00533a667af254e7df92a56f74686572c4056c6f672f78"
    )
    assert list(journal.decode(stored)) == RECORDS


@given(st.integers(0, len(DATA)))
def test_torn_end_gives_the_records_before_it(length):
    records = list(journal.decode(DATA[:length]))
    assert records == RECORDS[: len(records)]
    assert list(journal.decode(DATA + bytes(length))) == RECORDS


def test_flipped_bit_is_noticed():
    for offset in range(len(DATA)):
        with pytest.raises(FormatError):
            list(journal.decode(flip_bit(DATA, offset)))


@given(st.sets(st.integers(0, 40), max_size=9), st.integers(1, 20_000))
def test_incremental_file_gives_its_blocks_whatever_the_split(blocks, step):
    header = IncrementalHeader(41, tuple(sorted(blocks)))
    data = memoryview(encode_header(header) + b"".join(bytes([block + 1]) * 8192 for block in header.blocks))
    decoder, result, step = IncrementalDecoder(len(data)), bytearray(41 * 8192), max(step, len(data) // 300)
    for start in range(0, len(data), step):
        for event in decoder.feed(data[start : start + step]):
            if isinstance(event, Blocks):
                result[event.offset : event.offset + len(event.view)] = event.view
    assert result == b"".join(bytes([(block + 1) * (block in blocks)]) * 8192 for block in range(41))


def test_history_knows_its_own_points():
    history = History.parse(4, b"1\t0/100\tno recovery target\n\n# comment\n3\t0/300\treason\n")
    assert [history.holds(WalPoint(*point)) for point in [(1, 0x100), (1, 0x101), (2, 0x150), (4, 9999)]] == [
        1,
        0,
        0,
        1,
    ]
    assert history.ranges(WalPoint(1, 0x50), 0x200) == [WalRange(1, 0x50, 0x100), WalRange(3, 0x100, 0x200)]


def test_only_postgresqls_own_names_are_its_own(primary):
    found = {str(path.relative_to(primary.datadir)) for path in primary.datadir.rglob("*")}
    strangers = {path for path in found if not is_postgres_path(path.encode())}
    expected = {"postgresql.conf", "postgresql.auto.conf", "pg_hba.conf", "pg_ident.conf", "postmaster.pid"}
    if primary.postgres.major >= 19:
        expected.add("pg_hosts.conf")
    assert strangers == expected
    assert not any(map(is_postgres_path, [b"base/1/notes.txt", b"pg_wal/README", b"pg_log/a.log", b"pg_tblspc/5/x"]))


def test_restore_keeps_no_file_that_was_journaled_without_the_pages_of_newer_backups():
    """The releases that went through a chain oldest first have left such journals."""
    origin = journal.Origin(backups=("full", "first", "second"))
    files = [KeptFile(b"base/1/%d" % level, 8192, level=level) for level in range(3)]
    state = state_of([origin, journal.Kept(None, files), journal.TaskDone(b"key", [b"base/1/0"])])
    settle_restore(SimpleNamespace(state=state), origin, print)
    assert list(state.kept) == [b"base/1/2"]
    assert not state.tasks
