"""A PathMap answers as a dict would, in a fraction of its memory."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bbpipe.pipeline import path_map
from bbpipe.pipeline.path_map import MAX_VALUE_BYTES, PathMap

PARTS = st.sampled_from([b"/", b"base", b"1", b"12", b"INCREMENTAL.", b"\0", b"\xff", b"n" * 255])
PATHS = st.lists(PARTS, max_size=4).map(b"".join)
STEPS = st.lists(st.tuples(PATHS, st.none() | st.binary(max_size=3)), max_size=40)
"""Each sets a path's value, or with None removes the path."""


class Colliding(bytes):
    """A path with the same hash as every other."""

    def __hash__(self):
        return -1


@pytest.mark.parametrize("path_type", [bytes, Colliding])
@given(steps=STEPS)
def test_map_answers_as_a_dict_does_even_if_all_hashes_collide(path_type, steps):
    packed, values, numbers, added = PathMap(), {}, {}, 0
    for path, value in steps:
        if value is None:
            assert packed.remove(path_type(path)) == values.pop(path, None)
            continue
        if path not in values:
            numbers[path], added = added, added + 1
        assert packed.put(path_type(path), value) == values.get(path)
        values[path] = value
    assert (sorted(packed.pairs()), len(packed), packed.added) == (sorted(values.items()), len(values), added)
    for path, _ in steps:
        assert (packed.get(path_type(path)), path_type(path) in packed) == (values.get(path), path in values)
    assert all(packed.number(path_type(path)) == numbers[path] for path in values)


@pytest.mark.parametrize("max_short_offset", [0xFFFFFFFF, 10_000])
def test_map_keeps_its_order_as_it_grows_and_loses_entries(max_short_offset, monkeypatch):
    monkeypatch.setattr(path_map, "_MAX_SHORT_OFFSET", max_short_offset)
    paths, packed = [b"base/%d/%d" % (number % 7, number) for number in range(5000)], PathMap()
    packed.update(zip(paths, paths, strict=True))
    for path in packed:
        if packed.number(path) % 2:
            del packed[path]
    assert list(packed.items()) == [(path, path) for path in paths[::2]]
    with pytest.raises(KeyError):
        packed.number(paths[1])


def test_value_that_is_too_long_changes_nothing():
    packed = PathMap()
    packed[b"a"] = longest = bytes(MAX_VALUE_BYTES)
    with pytest.raises(ValueError, match="too long"):
        packed[b"a"] = longest + b"x"
    assert packed == {b"a": longest}
