"""A walk through a segment sees what pg_waldump sees, and a stored object gives only its own error."""

import random
import re
import shutil
import subprocess
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st
from xxhash import xxh3_128_hexdigest

from bbpipe.formats.compression import compress_checked
from bbpipe.formats.frames import Method
from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.lsn import parse_lsn
from bbpipe.pgformats.versions import VERSIONS
from bbpipe.pgformats.wal.events import events_of
from bbpipe.pgformats.wal.reader import HEADER_BYTES
from bbpipe.pgformats.wal.records import WalRecord
from bbpipe.pgformats.wal.walk import Walk
from bbpipe.repository.wal.note import Note, decode_object, encode_object, unpacked
from harness.archiving import switch_wal
from harness.cluster import SMALL_SEGMENTS

ENDS = re.compile(r"tx: +(\d+), lsn: (\S+), .*desc: (?:COMMIT|ABORT)(?:_PREPARED (\d+):)? (\S+ \S+) UTC")


def walks(backlog):
    return [Walk(name, memoryview(backlog.file(name).read_bytes())) for name in backlog.names]


def test_native_walk_agrees_with_pg_waldump(twins, postgres):
    backlog, before, commits, points, records = twins[0], None, [], [], 0
    for walk in walks(backlog):
        outline, its_commits = walk.outline(before), walk.commits(before)
        assert (outline.is_complete, outline.is_foreign) == (True, False)
        if its_commits:
            times, xids = [each.microseconds for each in its_commits], [each.xid for each in its_commits]
            bounds = (min(times), max(times), min(xids), max(xids), its_commits[-1].lsn)
            assert outline.commits == type(outline.commits)(*bounds)
        commits, points = commits + its_commits, points + outline.restore_points
        records += outline.records + bool(before and outline.owed_bytes and (outline.records or not outline.owes_bytes))
        before = outline
    command = [postgres.bin("pg_waldump"), "-p", backlog.path / "pg_wal", backlog.names[0], backlog.names[-1]]
    dump = subprocess.run(command, capture_output=True, text=True, env={"TZ": "UTC"}).stdout
    epoch = datetime.fromtimestamp(0, UTC)
    expected = [
        (
            parse_lsn(lsn),
            (datetime.fromisoformat(f"{moment}Z") - epoch) // timedelta(microseconds=1),
            int(prepared or xid),
        )
        for xid, lsn, prepared, moment in ENDS.findall(dump)
    ]
    assert [(each.lsn, each.microseconds, each.xid) for each in commits] == expected
    assert (records, [each.name for each in points]) == (dump.count("rmgr: "), [b"point"])
    assert len(expected) > 40_000


def test_events_agree_with_pg_waldump(new_cluster, workdir):
    """Each kind of record that is decoded, but for the commits and restore points above."""
    source = new_cluster(settings={"wal_keep_size": "1GB"}, initdb_args=SMALL_SEGMENTS)
    first, began_seconds = source.value("SELECT pg_walfile_name(pg_current_wal_insert_lsn())"), int(time.time())
    source.add_tablespace("space", workdir / "space")
    source.sql("CREATE DATABASE gone")
    source.sql("DROP DATABASE gone")
    start, stop = ("pg_backup_start('', true)", "pg_backup_stop(false)")
    if source.postgres.major < 15:
        start, stop = ("pg_start_backup('', true, false)", "pg_stop_backup(false, false)")
    source.sql(f"SELECT {start}; SELECT {stop}")
    source.stop()
    source.configure({"max_connections": 133, "max_prepared_transactions": 3, "max_locks_per_transaction": 177})
    (source.datadir / "standby.signal").touch()
    source.start().promote()
    last = switch_wal(source)
    source.stop()

    # The segment in which the second timeline begins has the first one's part too.
    paths = {path.name[8:]: path for path in sorted((source.datadir / "pg_wal").glob("0" * 7 + "?" * 17))}
    outlines = []
    for path in (paths[number] for number in sorted(paths) if first[8:] <= number <= last[8:]):
        outlines.append(Walk(path.name, memoryview(path.read_bytes())).outline(outlines[-1] if outlines else None))
        shutil.copy(path, workdir / f"{2:08X}{path.name[8:]}")
    dump = subprocess.check_output(
        [source.postgres.bin("pg_waldump"), "-p", workdir, last[:8] + first[8:], last], text=True
    )

    def dumped(description):
        rows = re.findall(rf"tx: +(\d+), lsn: (\S+), .*desc: {description}", dump)
        assert rows, description
        return [(parse_lsn(lsn), int(xid), *rest) for xid, lsn, *rest in rows]

    def ours(field):
        return [event for outline in outlines for event in getattr(outline, field)]

    checkpoints = [(lsn, int(xid)) for lsn, _, xid in dumped(r"CHECKPOINT_[SO].* xid 0:(\d+);")]
    assert [(each.lsn, each.next_xid) for each in ours("checkpoints")] == checkpoints
    assert began_seconds <= ours("checkpoints")[-1].seconds <= time.time()
    assert [(each.lsn, each.xid) for each in ours("database_drops")] == dumped("DROP dir")
    spaces = [(lsn, path.encode()) for lsn, _, path in dumped(r'CREATE \d+ "(.*)"')]
    assert [(each.lsn, each.path) for each in ours("new_tablespaces")] == spaces
    starts = [parse_lsn(lsn) for *_, lsn in dumped(r"BACKUP_END (\S+)")]
    assert [each.start_lsn for each in ours("backup_ends")] == starts
    changes = [
        (lsn, tuple(map(int, limits)), False) for lsn, _, *limits in dumped("PARAMETER_CHANGE" + r" \w+=(\d+)" * 5)
    ]
    assert [(each.lsn, each.limits, each.is_minimal) for each in ours("parameter_changes")] == changes
    [promoted] = [outline.promoted_microseconds for outline in outlines if outline.promoted_microseconds]
    assert began_seconds <= promoted / 1e6 <= time.time()


def test_native_walk_of_any_start_is_held_by_the_whole(twins):
    chance = random.Random(1)
    for name in twins[0].names[-6:]:
        data = memoryview(twins[0].file(name).read_bytes())
        whole = Walk(name, data)
        for _ in range(40):
            length = chance.choice([chance.randint(HEADER_BYTES, len(data)), 8192 + chance.randint(-9, 30)])
            part = Walk(name, data[:length])
            assert part.is_complete or part.wal_bytes == length
            assert whole.holds(part.outline(None))


def test_native_walk_notices_each_flip_that_changes_a_record(twins):
    """Padding, and a page header's spare bytes and hint, are the only bytes that may change unnoticed."""
    name, chance, unnoticed = twins[0].names[-6], random.Random(2), 0
    data = bytearray(twins[0].file(name).read_bytes())
    outline = Walk(name, memoryview(data)).outline(None)
    for _ in range(400):
        offset, bit = chance.randrange(len(data)), 1 << chance.randrange(8)
        data[offset] ^= bit
        with suppress(FormatError):
            walk = Walk(name, memoryview(data))
            if walk.is_complete and walk.holds(outline):
                unnoticed += 1
                assert data[offset] == bit or offset % 8192 == 2, offset
        data[offset] ^= bit
    assert unnoticed < 60


@given(st.sampled_from([0, 1, 4, 5]), st.integers(0, 255), st.binary(max_size=120), st.sampled_from(list(VERSIONS)))
def test_any_record_gives_events_or_a_format_error(manager, info, data, major):
    with suppress(FormatError):
        assert len(events_of(WalRecord(0, 0, bytes(16) + bytes([info, manager]) + bytes(6) + data), major)) <= 2


@pytest.mark.parametrize("compression", ["zstd", "lz4"])
@given(content=st.binary(max_size=300), data=st.data())
def test_object_gives_its_content_back_and_no_change_to_it_goes_unnoticed(compression, content, data):
    frame = compress_checked(Method(compression, 1), content)
    note = Note(
        name="a", system_id=1, size=len(content), frame_bytes=len(frame), frame_digest=xxh3_128_hexdigest(frame)
    )
    stored = bytearray(encode_object(note, frame))
    assert b"".join(unpacked(*decode_object(bytes(stored)))) == content
    offset = data.draw(st.integers(0, len(stored) - 1))
    cut = bytes(stored[:offset])
    stored[offset] ^= data.draw(st.integers(1, 255))
    for damaged in (cut, bytes(stored)):
        with pytest.raises(FormatError):
            decode_object(damaged)
