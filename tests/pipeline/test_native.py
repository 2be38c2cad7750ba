"""The C copy does what a plain one would."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bbpipe.pipeline._native import gather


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
