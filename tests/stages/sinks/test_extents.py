"""The extents sink lays files out so that writers, each on its own, can put them together again."""

import random
import threading

import pytest

from bbpipe.contracts.directives import (
    DIRECTIVE_BYTES,
    SMALL_FILE_BYTES,
    Cut,
    Directory,
    Extent,
    Milestone,
    Removal,
    decode_directives,
)
from bbpipe.contracts.sink import Discard, write_summed
from bbpipe.pgformats.archives import MAIN, UNKNOWN_SIZE, Entry
from bbpipe.pgformats.checksums import digest_of, new_checksum
from bbpipe.pgformats.tar import Kind
from bbpipe.pipeline.ring import Inbox, Ring
from bbpipe.stages.sinks.extents import ExtentSink

SLOT_BYTES = SMALL_FILE_BYTES
SIZES = [0, 1, 4095, 4096, 4097, SLOT_BYTES - 1, SLOT_BYTES, SLOT_BYTES + 1, 2 * SLOT_BYTES, 300_001]


@pytest.fixture
def rings():
    """With room for all that a test sends, so that nothing need take from them meanwhile."""
    return [Ring(f"ring-{number}", 64, SLOT_BYTES, DIRECTIVE_BYTES) for number in range(2)]


def published(rings, context):
    """Each record, with the bytes that a writer would take from its slot."""
    for slot in Inbox(rings, context).slots():
        for record in decode_directives(slot.directives):
            if not isinstance(record, Extent):
                yield record, b""
                continue
            if not record.is_small:
                assert (record.start % 4096, record.offset % 4096) == (0, 0)
                assert record.closes or record.length % 4096 == 0
            yield record, bytes(slot.area[record.start : record.start + record.length])


@pytest.mark.parametrize("algorithm", ["crc32c", "sha256"])
@pytest.mark.parametrize("copies", [True, False])
def test_checksum_is_the_same_whoever_computes_it(algorithm, copies, rings, context):
    content, checksum = memoryview(random.Random(0).randbytes(900_001)), new_checksum(algorithm)
    sink = ExtentSink(rings, context) if copies else Discard(context)
    sink.open(Entry(MAIN, Kind.FILE, b"file", len(content), 0o600))
    for start in range(0, len(content), 300_000):
        write_summed(sink, [content[start : start + 77], content[start + 77 : start + 300_000]], checksum)
        sink.pause()
    sink.close()
    sink.finish()
    assert checksum.digest() == digest_of(algorithm, content)
    assert not copies or b"".join(data for _, data in published(rings, context)) == content


def put_in_pieces(sink, path, content, size, rng):
    sink.open(Entry(MAIN, Kind.FILE, path, size, 0o600))
    rest = memoryview(content)
    while rest:
        count = rng.choice([1, 4096, 50_000, 200_000])
        sink.write([rest[: count // 2], rest[count // 2 : count]])
        rest = rest[count:]
        if rng.random() < 0.15:
            sink.pause()
    sink.close()


@pytest.mark.parametrize("seed", range(40))
def test_files_come_out_as_they_went_in_and_no_mark_overtakes_one(seed, rings, context):
    rng, sink = random.Random(seed), ExtentSink(rings, context)
    contents = {b"%d" % number: rng.randbytes(rng.choice(SIZES)) for number in range(12)}
    for number, (path, content) in enumerate(contents.items()):
        put_in_pieces(sink, path, content, UNKNOWN_SIZE if rng.random() < 0.3 else len(content), rng)
        if number % 3 == 2:
            sink.milestone(Milestone(context.name, number))
    sink.finish()

    growing, closed, marks = {}, {}, []
    for record, data in published(rings, context):
        if isinstance(record, Milestone):
            marks.append((record.token, len(closed)))
            continue
        assert record.opens == (record.path not in growing)
        assert record.offset == len(growing.get(record.path, b""))
        growing[record.path] = growing.get(record.path, b"") + data
        if record.closes:
            closed[record.path] = (growing[record.path], record.size)
    assert closed == {path: (content, len(content)) for path, content in contents.items()}
    assert marks == [(2, 3), (5, 6), (8, 9), (11, 12)]


def test_last_page_of_a_large_file_is_padded_with_zeros(rings, context):
    sink = ExtentSink(rings, context)
    rings[1].slots[0].area[:] = b"x" * SLOT_BYTES
    sink.open(Entry(MAIN, Kind.FILE, b"large", SLOT_BYTES + 1, 0o600))
    sink.write([memoryview(b"a" * (SLOT_BYTES + 1))])
    sink.close()
    assert bytes(rings[1].slots[0].area[:4097]) == b"a" + bytes(4095) + b"x"


def test_mark_inside_an_archive_comes_after_the_bytes_before_it(rings, context):
    sink = ExtentSink(rings, context)
    sink.open(Entry(MAIN, Kind.FILE, b"pg_wal.tar", UNKNOWN_SIZE, 0o600))
    for count in (100, SLOT_BYTES, 5000):
        sink.write([memoryview(bytes(count))])
        sink.milestone(Milestone(context.name, count))
    sink.close()
    sink.finish()
    passed_bytes, marks = 0, {}
    for record, data in published(rings, context):
        passed_bytes += len(data)
        if isinstance(record, Milestone):
            marks[record.token] = passed_bytes
    assert marks == {100: SLOT_BYTES, SLOT_BYTES: SLOT_BYTES + 5100, 5000: SLOT_BYTES + 5100}


def test_patch_has_an_extent_for_each_run_of_pages(rings, context):
    sink = ExtentSink(rings, context)
    sink.open(Entry(MAIN, Kind.FILE, b"table", 10 * 8192, 0o600, keep_bytes=8192))
    for block in (2, 7):
        sink.seek(block * 8192)
        sink.write([memoryview(bytes([block]) * 8192)])
    sink.close()
    sink.finish()
    extents = [
        (each.offset, each.keep_bytes, each.opens, each.closes, data) for each, data in published(rings, context)
    ]
    assert extents == [(2 * 8192, 8192, True, False, b"\2" * 8192), (7 * 8192, 8192, False, True, b"\7" * 8192)]


@pytest.mark.parametrize(
    ("change", "record"), [("remove", Removal(MAIN, b"table", False)), ("cut", Cut(MAIN, b"table", 8192))]
)
def test_no_other_writer_gets_a_file_until_its_removal_or_cut_is_done(change, record, rings, context):
    def give():
        sink = ExtentSink(rings, context)
        getattr(sink, change)(Entry(MAIN, Kind.FILE, b"table", 8192, 0))
        sink.open(Entry(MAIN, Kind.FILE, b"table", 2 * SLOT_BYTES, 0o600))
        sink.write([memoryview(bytes(2 * SLOT_BYTES))])
        sink.close()
        sink.finish()

    first, second = (Inbox([ring], context) for ring in rings)
    threading.Thread(target=give, daemon=True).start()
    slot = first.take(10)
    assert decode_directives(slot.directives)[0] == record
    assert second.take(0.3) is None
    first.release(slot)
    assert decode_directives(second.take(10).directives)[0].path == b"table"


def test_records_of_many_long_names_never_overflow_a_slot(rings, context):
    sink, paths = ExtentSink(rings, context), [b"%0200d" % number for number in range(2000)]
    for path in paths:
        sink.add(Entry(MAIN, Kind.DIRECTORY, path, 0, 0o700))
    sink.finish()
    assert [record for record, _ in published(rings, context)] == [Directory(MAIN, path, 0o700) for path in paths]
