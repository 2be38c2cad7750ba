"""The hashes of a backup's ranges, their table, and a server's answer to the hashes of pages."""

import random
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bbpipe.formats.ranges import ATOM_BYTES, PREFIX, Range, RangeHash, RangeTable, decode_table, encode_table, joined
from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.wal.reader import read_segment_header
from bbpipe.pipeline._native import array_hashes, differing_runs
from bbpipe.server.page_hashes import apply_difference

PAGE = 8192
COUNTS = st.integers(0, 1 << 40)
RANGES = st.builds(Range, st.integers(-1, 9), st.binary(), COUNTS, COUNTS, COUNTS, st.binary(max_size=16), COUNTS)


def digest(content, path=b"a", size=None, offset=0, step=1 << 30):
    hashed = RangeHash()
    hashed.begin_file(path, len(content) if size is None else size, offset)
    for start in range(0, len(content), step):
        hashed.update([memoryview(content)[start : start + step], memoryview(b"")])
    return hashed.take()


def test_hash_is_as_stored_backups_have_it():
    assert digest(bytes(range(256)) * 1000).hex() == "92334b33e8612f16c3b4e27785d43dd8"


def test_hash_depends_on_content_and_place_but_not_on_pieces():
    first, second = (random.Random(seed).randbytes(ATOM_BYTES) for seed in (1, 2))
    assert {digest(first + second, step=step) for step in (511, ATOM_BYTES, ATOM_BYTES + 1)} == {digest(first + second)}
    variants = [
        *map(digest, (first + second, second + first, first + first, second + second, b"")),
        digest(first + second, path=b"b"),
        digest(first + second, size=4 * ATOM_BYTES),
        digest(first + second, size=4 * ATOM_BYTES, offset=ATOM_BYTES),
        digest(b"", path=b"b"),
    ]
    assert len(set(variants)) == len(variants)


def test_joined_slices_have_the_hash_of_their_content():
    content, step = random.Random(0).randbytes(20 << 20), 2 << 20
    slices = [
        Range(0, b"a", 0, at, step, digest(content[at : at + step], size=len(content), offset=at), 7)
        for at in range(0, len(content), step)
    ]
    result = list(joined(slices, len(content)))
    assert [(each.offset >> 20, each.stored_bytes) for each in result] == [(0, 28), (8, 28), (16, 14)]
    for each in result:
        assert each.digest == digest(
            content[each.offset :][: each.content_bytes], size=len(content), offset=each.offset
        )


@given(st.lists(RANGES, max_size=5), st.binary(max_size=60))
def test_table_comes_back_and_rubbish_gives_only_its_own_error(ranges, rubbish):
    paths = encode_table({"base.tar": 5}, ranges)
    assert decode_table(paths) == RangeTable({"base.tar": 5}, ranges)
    for damaged in ([PREFIX + rubbish], [paths[0][:-8]], paths * 2):
        with pytest.raises(FormatError):
            decode_table(damaged)


def test_large_table_is_split_among_entries():
    ranges = [Range(0, b"a", 0, at, 1, random.Random(at).randbytes(16)) for at in range(9000)]
    paths = encode_table({}, ranges)
    assert (len(paths) > 2, max(map(len, paths)) < 100_000, decode_table(paths).ranges) == (True, True, ranges)


@given(st.binary(max_size=40), st.binary(max_size=40), st.integers(1, 9))
def test_differing_runs(wanted, held, unit):
    runs = differing_runs(wanted, held, unit)
    expected = [at for at in range(0, len(wanted), unit) if not held.startswith(wanted[at : at + unit], at)]
    assert [at for start, end in runs for at in range(start, end, unit)] == expected
    assert all(end <= len(wanted) for _, end in runs)


@given(st.integers(0, 3), st.integers(0, 4 * PAGE), st.lists(st.integers(0, 4), max_size=5), st.integers(-3, 3))
def test_difference_gives_no_byte_that_is_neither_own_nor_sent(own_pages, length, numbers, extra_bytes):
    sent = b"".join(number.to_bytes(2) + b"s" * max(0, min(PAGE, length - number * PAGE)) for number in numbers)
    answer = (length.to_bytes(4) + sent + bytes(3))[: len(sent) + 4 + extra_bytes]
    pages = range(-(-length // PAGE))
    is_sound = set(pages[own_pages:]) <= set(numbers) <= set(pages) and length <= 3 * PAGE
    result = None
    with suppress(FormatError):
        result = apply_difference(memoryview(b"o" * own_pages * PAGE), memoryview(answer), 3 * PAGE)
    expected = b"".join((b"s" if number in numbers else b"o") * PAGE for number in pages)[:length]
    if not extra_bytes:
        assert result == (expected if is_sound else None)
    assert result is None or 0 not in bytes(result)


@given(st.binary(max_size=50))
def test_segment_header_takes_any_bytes(data):
    header = read_segment_header(data)
    assert header is None or header.lsn % header.segment_bytes == 0


@given(st.integers(1, 19), st.integers(0, 40), st.integers(0, (1 << 63) - 1))
def test_parts_that_are_hashed_side_by_side_get_what_each_would_alone(parts, size, seed):
    pieces = [random.Random(seed + number).randbytes(size) for number in range(parts)]
    assert array_hashes(b"".join(pieces), parts, seed) == b"".join(array_hashes(piece, 1, seed) for piece in pieces)
