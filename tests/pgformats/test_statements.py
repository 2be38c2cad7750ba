"""The codecs behind the sql source, and the checksums of files that are read in ranges."""

from functools import reduce
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bbpipe.pgformats.checksums import crc32c_share, digest_of, joined_shares
from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.incremental import IncrementalHeader, blocks_between, encode_header
from bbpipe.pgformats.statements import MessageBuffer, split_row
from bbpipe.pgformats.wire import encode_row

ROWS = st.lists(st.lists(st.none() | st.binary(max_size=60), max_size=3), max_size=12)


def rows_in(stream, steps):
    buffer, rows = MessageBuffer(memoryview(bytearray(300)), 40), []
    while stream:
        room = buffer.room()
        count = min(len(room), len(stream), steps[len(stream) % len(steps)])
        assert count
        room[:count], stream = stream[:count], stream[count:]
        buffer.received(count)
        while message := buffer.take():
            rows.append([value if value is None else bytes(value) for value in split_row(message[1])])
    return rows


@given(ROWS, st.lists(st.integers(1, 100), min_size=1))
def test_rows_come_whole_however_they_are_split(rows, steps):
    assert rows_in(b"".join(map(encode_row, rows)), steps) == rows


@given(ROWS.filter(bool), st.integers(0), st.integers(1, 255))
def test_damaged_rows_give_a_format_error_or_as_many_rows_at_most(rows, place, bits):
    stream = bytearray(b"".join(map(encode_row, rows)))
    stream[place % len(stream)] ^= bits
    try:
        found = rows_in(bytes(stream), [50])
    except FormatError:
        return
    assert len(found) <= len(rows)


def test_message_that_cannot_fit_is_refused_at_its_header():
    with pytest.raises(FormatError, match="impossible length"):
        rows_in(encode_row([bytes(260)])[:5], [5])


@given(st.binary(min_size=1, max_size=3000), st.lists(st.integers(0, 3000)), st.randoms())
def test_shares_of_ranges_make_the_files_crc32c_in_any_order(content, cuts, random):
    bounds = sorted({0, len(content), *(cut for cut in cuts if cut < len(content))})
    shares = [crc32c_share(digest_of("crc32c", content[a:b]), len(content) - b) for a, b in pairwise(bounds)]
    random.shuffle(shares)
    assert reduce(joined_shares, shares) == digest_of("crc32c", content)


def test_share_of_a_range_far_from_the_end():
    zeros = bytes(40 << 20)
    shares = crc32c_share(digest_of("crc32c", b"start"), len(zeros)), crc32c_share(digest_of("crc32c", zeros), 0)
    assert joined_shares(*shares) == digest_of("crc32c", b"start" + zeros)


@given(st.sets(st.integers(0, 131071), max_size=50) | st.just(range(5000)), st.integers(1, 9))
def test_ranges_of_an_incremental_file_have_each_block_once(blocks, pages):
    header, step = IncrementalHeader(131072, sorted(blocks)), pages * 8192
    encoded, size = encode_header(header), header.file_bytes
    found = [block for at in range(0, size, step) for block in blocks_between(encoded, at, min(at + step, size))]
    assert found == header.blocks
