"""The C loops that copy and receive do what plain ones would."""

import errno
import random
import socket

import pytest
from fastcrc import crc32
from hypothesis import given
from hypothesis import strategies as st

from bbpipe.pipeline._native import gather, gather_cached_crc32c, gather_crc32c, socket_fill


@given(
    st.lists(st.sampled_from([0, 1, 63, 64, 16383, 16384, 40001]), max_size=5),
    st.integers(0, 70000),
    st.integers(0, 99),
)
def test_native_gather_fills_the_area_and_gives_back_the_rest(sizes, room, start):
    pieces = [
        memoryview(bytes((index + number) % 251 for index in range(251)) * (size // 251 + 1))[:size]
        for number, size in enumerate(sizes)
    ]
    area = memoryview(bytearray(start + room))
    used, rest = gather(area, start, pieces)
    assert bytes(area[start:used]) + b"".join(rest) == b"".join(pieces)
    assert used == start + min(room, sum(sizes))
    assert not any(area[:start])


def test_native_gather_refuses_a_position_outside_the_area():
    with pytest.raises(ValueError, match="outside"):
        gather(memoryview(bytearray(4)), 5, [])


@pytest.mark.skipif(not gather_crc32c, reason="this CPU lacks the instruction")
@pytest.mark.parametrize("gather_and_sum", [gather_crc32c, gather_cached_crc32c], ids=["streamed", "cached"])
def test_native_gather_with_a_crc_sums_just_what_it_copies(gather_and_sum):
    generator = random.Random(3)
    source = memoryview(generator.randbytes(50_000))
    for _ in range(1000):
        sizes = generator.choices([0, 1, 7, 8, 63, 64, 4095, 4096, 4097, 4160, 32768, 40001], k=generator.randint(0, 4))
        pieces = [source[generator.randrange(9000) :][:size] for size in sizes]
        start, before = generator.randrange(200), generator.randbytes(generator.randrange(9))
        area = memoryview(bytearray(start + generator.randrange(90_000) + 64))
        used, rest, crc = gather_and_sum(area[:-64], start, pieces, crc32.iscsi(before))
        assert used == min(len(area) - 64, start + sum(sizes))
        assert bytes(area[start:used]) + b"".join(rest) == b"".join(pieces)
        assert crc == crc32.iscsi(before + area[start:used])
        assert bytes(area[:start]) + area[used:] == bytes(len(area) - used + start)


def test_native_fill_gives_each_byte_once_and_then_the_close():
    generator, sent, received = random.Random(4), b"", b""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        for _ in range(200):
            theirs.sendall(data := generator.randbytes(generator.randrange(200)))
            sent += data
            view = memoryview(bytearray(generator.randrange(300)))
            count, _, error = socket_fill(ours.fileno(), view, 0, 60)
            assert (count, error) == (min(len(view), len(sent) - len(received)), 0)
            received += view[:count]
        theirs.sendall(b"last words")
        theirs.close()
        count, _, error = socket_fill(ours.fileno(), view := memoryview(bytearray(len(sent))), 0, 60)
    assert (received + view[:count], error) == (sent + b"last words", -1)


def test_native_fill_reports_a_failed_read():
    with socket.socket() as unconnected:
        assert socket_fill(unconnected.fileno(), memoryview(bytearray(1)), 0, 60)[::2] == (0, errno.ENOTCONN)
