"""The record, WAL records, WAL summaries and the merging of those, each against an independent account."""

import contextlib
import io
import re
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bbpipe.pgformats.checksums import digest_of
from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.incremental import IncrementalHeader
from bbpipe.pgformats.lsn import WalPoint, WalRange, format_lsn, parse_lsn
from bbpipe.pgformats.manifest import ManifestDecoder, ManifestEncoder, ManifestFile
from bbpipe.pgformats.relations import SEGMENT_BLOCKS, RelationFile, RelationFork
from bbpipe.pgformats.summary import parse_summary_name, summary_rows
from bbpipe.pgformats.wal import History
from bbpipe.pgformats.wal.reader import read_records
from bbpipe.pgformats.wal.records import WalRecord
from bbpipe.repository.record import BackupRecord, ParentLink, add_record, find_record
from bbpipe.server.changed_blocks import Changes
from bbpipe.server.lineage.wal_sources import wal_in_directory
from harness.lives import QUIET, fill
from harness.streams import flip_bit
from harness.waiting import wait_until

TABLE = RelationFork(1663, 5, 16384, 0)


def manifest():
    encoder = ManifestEncoder(7)
    return encoder.add(ManifestFile(b"backup_label", 1, "none", b"")) + encoder.finish([WalRange(1, 40, 80)])


def record(label="", parts=None):
    return BackupRecord(
        id="a",
        system_id=2**64 - 1,
        major=18,
        has_page_checksums=True,
        label=label,
        start=WalPoint(1, 40),
        end=WalPoint(1, 80),
        started_seconds=5,
        ended_seconds=6,
        client_seconds=5,
        parent=ParentLink("b", WalPoint(1, 8), WalPoint(1, 16)),
        parts=parts or {},
    )


def with_record(data, new, parts):
    file = io.BytesIO(data)
    assert add_record(file, new, parts)
    return file.getvalue()


@given(st.text(st.characters(codec="utf-8")) | st.just('\n],\n"WAL-Ranges"'), st.integers(0, 2**50))
def test_record_reads_back_and_leaves_the_manifest_valid(label, size):
    once = with_record(manifest(), record(label), {"base.tar": 1})
    twice = with_record(once, None, parts := {"base.tar.gz": size})
    decoder = ManifestDecoder()
    assert [file.path[:7] for file in decoder.feed(twice)] == [b"backup_", b"pg_wal/"]
    assert decoder.finish().wal_ranges == (WalRange(1, 40, 80),)
    assert (find_record(manifest()), find_record(twice)) == (None, record(label, parts))


@given(st.data())
def test_flipped_bit_never_gives_another_record_and_is_never_blessed(data):
    whole = with_record(manifest(), record(), {})
    damaged = flip_bit(whole, data.draw(st.integers(0, len(whole) - 1)), data.draw(st.integers(0, 7)))
    with contextlib.suppress(FormatError):
        assert find_record(damaged) in (None, record())
    with contextlib.suppress(FormatError):
        assert not add_record(io.BytesIO(damaged), record(), {})


def test_record_of_version_1_stays_readable():
    body = (
        b'{"id":"a","system_id":18446744073709551615,"major":18,"has_page_checksums":true,"label":"",'
        b'"start":{"timeline":1,"lsn":40},"end":{"timeline":1,"lsn":80},"started_seconds":5,"ended_seconds":6,'
        b'"client_seconds":5,"follows_seconds":4.5,"parent":{"id":"b","start":{"timeline":1,"lsn":8},"end":null},'
        b'"doubt":null,"is_restored":false,"parts":{"base.tar":9},"witness":{"postmaster":"1.5",'
        b'"summaries":[[1,8,40,"ab"]],"summarizer_lsn":70,"marks":[[48,80,"cd"]],"blocks":[[1663,5,9,0]],'
        b'"is_unbroken":true}}'
    )
    path = b"pg_wal/bbpipe-record-1:%b:%b" % (digest_of("crc32c", body).hex().encode(), body.replace(b'"', b'\\"'))
    found = find_record(b',\n{ "Path": "%b", "Size": 0 }\n],\n"WAL-Ranges": [' % path)
    witness = found.witness
    assert (found.parent.id, found.parts, found.follows_seconds, witness.postmaster) == (
        "b",
        {"base.tar": 9},
        4.5,
        "1.5",
    )
    assert (witness.summaries[0].digest, witness.samples[0].end_lsn, witness.blocks[0].filenode) == ("ab", 80, 9)


EDGE = st.integers(SEGMENT_BLOCKS - 12, SEGMENT_BLOCKS + 12)


@given(st.lists(st.tuples(st.sampled_from(["write", "write", "truncate"]), EDGE), max_size=20), st.integers(0, 1))
def test_changes_give_the_file_that_the_history_gives(steps, segment):
    """Each block is named by the step that wrote it. The table grows with zeros, unlogged, after a truncation."""
    changes, first, file = Changes(), segment * SEGMENT_BLOCKS, RelationFile(TABLE, segment, True)
    near = [block for block in range(SEGMENT_BLOCKS - 12, SEGMENT_BLOCKS + 13) if block // SEGMENT_BLOCKS == segment]
    truth = dict.fromkeys(near, "old")
    for number, (step, block) in enumerate(steps):
        if step == "write":
            changes.change(TABLE, block // SEGMENT_BLOCKS, [block % SEGMENT_BLOCKS])
            truth |= {block: number} if block in truth else {}
        else:
            changes.truncate(TABLE, block)
            truth |= {each: "zeros" for each in near if each >= block}
    count = near[-1] - first + 1
    written, zeros = (
        [block - first for block in near if isinstance(truth[block], int)],
        [block - first for block in near if truth[block] == "zeros"],
    )
    to_read = changes.to_read(file, count)
    assert to_read is None or to_read.blocks == sorted(written + zeros)
    assert changes.may_ask_server(file) == all(
        step == "write" or block >= first + SEGMENT_BLOCKS for step, block in steps
    )
    if changes.surviving_blocks(file):
        sent = IncrementalHeader(count, written)
        assert (changes.is_complete(file, sent), changes.zero_blocks(file, sent)) == (True, zeros)
    for lost in written[:-1]:
        assert not changes.is_complete(file, IncrementalHeader(count, [block for block in written if block != lost]))


NUMBERS = st.sampled_from([1, 11])
FILES = st.builds(
    RelationFile,
    st.builds(RelationFork, NUMBERS, NUMBERS, NUMBERS, st.integers(0, 1)),
    st.sampled_from([0, 1, 11]),
    st.just(True),
)


@given(st.lists(st.tuples(FILES, st.lists(st.integers(0, SEGMENT_BLOCKS - 1), max_size=3)), max_size=12))
def test_changes_of_one_file_never_count_for_another(steps):
    changes, changed = Changes(), {file: set() for file, _ in steps}
    for file, blocks in steps:
        changes.change(file.relation, file.segment, blocks)
        changed[file].update(blocks)
    for file, blocks in changed.items():
        assert changes.is_complete(file, IncrementalHeader(SEGMENT_BLOCKS, sorted(blocks)))
        for lost in blocks:
            assert not changes.is_complete(file, IncrementalHeader(SEGMENT_BLOCKS, sorted(blocks - {lost})))


@pytest.mark.pg(17)
def test_wal_records_and_summaries_read_as_postgresql_reads_them(new_cluster):
    source = new_cluster(settings={**QUIET, "wal_compression": "pglz", "wal_keep_size": "1GB"})
    source.sql("CHECKPOINT")
    start = parse_lsn(source.value("SELECT pg_current_wal_insert_lsn()::text"))
    fill(source, rows=2000)
    source.sql("SELECT pg_switch_wal()")
    source.sql("CREATE TABLE wide WITH (fillfactor = 10) AS SELECT repeat('x', 900) FROM generate_series(1, 4200)")
    source.sql("CHECKPOINT")
    source.sql("BEGIN; SAVEPOINT a; UPDATE t SET id = 0 WHERE id % 50 = 0; CREATE INDEX ON t (id); COMMIT")
    end = parse_lsn(source.value("SELECT pg_current_wal_flush_lsn()::text"))
    low = start - start % 8192
    data = wal_in_directory(bytes(source.datadir / "pg_wal"), History.parse(1, b""), 16 << 20)(WalRange(1, low, end))
    ours = [
        (each.lsn, [(relation.filenode, block) for relation, block in each.blocks()])
        for each in read_records(data, low)
        if each.lsn >= start
    ]
    dump = source.run("pg_waldump", "-p", source.datadir, "-s", format_lsn(start), "-e", format_lsn(end)).stdout
    assert ours == [
        (
            parse_lsn(re.search(r"lsn: (\S+),", line)[1]),
            [(int(node), int(block)) for node, block in re.findall(r"rel \d+/\d+/(\d+) (?:fork \w+ )?blk (\d+)", line)],
        )
        for line in dump.splitlines()
    ]
    assert len(list(read_records(flip_bit(data, start - low + 25), low))) < len(list(read_records(data, low)))

    redo = "SELECT summarized_lsn >= redo_lsn FROM pg_get_wal_summarizer_state(), pg_control_checkpoint()"
    wait_until(lambda: source.value(redo), "the summarizer")
    sizes = []
    for path in (source.datadir / "pg_wal/summaries").glob("0*.summary"):
        span = parse_summary_name(path.name.encode())
        bounds = [span.timeline, format_lsn(span.start_lsn), format_lsn(span.end_lsn)]
        rows = [
            (each.filenode, each.tablespace, each.database, each.fork, *rest)
            for each, *rest in summary_rows(path.read_bytes())
        ]
        assert rows == source.sql("SELECT * FROM pg_wal_summary_contents(%s, %s, %s)", bounds)
        sizes.append(len(rows))
    assert max(sizes) > 4200


@given(st.binary(max_size=200))
def test_noise_gives_only_format_errors(noise):
    page = struct.pack("<HHIQI4x", 0xD118, noise[0] & 3 if noise else 0, 1, 8192, len(noise) % 40) + noise
    assert list(read_records(page, 8192)) == []
    with contextlib.suppress(FormatError):
        WalRecord(0, 0, bytes(24) + noise).blocks()
    summary = struct.pack("<I", 0x652B137B) + noise
    with contextlib.suppress(FormatError):
        list(summary_rows(summary + digest_of("crc32c", summary)))
    with pytest.raises(FormatError):
        find_record(b',\n{ "Path": "pg_wal/bbpipe-record-1:%b\n],\n"WAL-Ranges"' % noise)


@given(st.lists(st.integers(1, 50), max_size=6))
def test_history_that_goes_backwards_keeps_only_the_true_ancestors(lsns):
    """PostgreSQL takes a point to be on the newest timeline that began by then."""
    text = "".join(f"{number}\t0/{lsn:X}\treason\n" for number, lsn in enumerate(lsns, 1))
    history = History.parse(len(lsns) + 1, text.encode())
    assert list(history.ends.values()) == sorted(history.ends.values())
    for lsn in range(60):
        ranges = enumerate(zip([0, *lsns], [*lsns, 99], strict=True), 1)
        assert history.timeline_at(lsn) == max(number for number, (low, high) in ranges if low <= lsn < high)
