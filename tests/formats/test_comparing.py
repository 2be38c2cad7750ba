"""Comparing pages: by their bytes, by their hashes, and through a server's answer to those."""

import random
from contextlib import suppress

from hypothesis import given
from hypothesis import strategies as st

from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.wal.reader import read_segment_header
from bbpipe.pipeline._native import array_hashes, differing_runs
from bbpipe.server.page_hashes import apply_difference

PAGE = 8192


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


@given(st.integers(1, 35), st.integers(0, 600), st.integers(0, (1 << 63) - 1))
def test_parts_that_are_hashed_side_by_side_get_what_each_would_alone(parts, size, seed):
    pieces = [random.Random(seed + number).randbytes(size) for number in range(parts)]
    assert array_hashes(b"".join(pieces), parts, seed) == b"".join(array_hashes(piece, 1, seed) for piece in pieces)
