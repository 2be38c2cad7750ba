"""The codecs' C loops agree with plain readings of the same bytes."""

import random
import tarfile

import pytest

from bbpipe.pgformats import tar, wire
from bbpipe.pgformats._native import take_copy_data, tar_fields, tar_modified_seconds


@pytest.mark.parametrize("is_typed", [False, True])
def test_native_framing_takes_data_up_to_any_other_message(is_typed):
    generator = random.Random(1)
    others = [wire.encode_message(b"N", b"dd"), b"d\xff\xff\xff\xffdd", b"d\0\0\0\3dd"]
    if is_typed:
        others.append(wire.encode_message(b"d", b"p12345678"))
    for _ in range(500):
        rest, *payloads = (generator.randbytes(generator.randint(1, 9)) for _ in range(generator.randint(1, 5)))
        data = rest + b"".join(wire.encode_message(b"d", b"d" * is_typed + payload) for payload in payloads)
        view, pieces = memoryview(b"?" + data + generator.choice(others)), []
        assert take_copy_data(view, 1, len(rest), is_typed, pieces) == (1 + len(data), 0)
        assert pieces == [rest, *payloads]

        cut, pieces = generator.randint(1, len(view)), []
        position, left_bytes = take_copy_data(view[:cut], 1, len(rest), is_typed, pieces)
        assert take_copy_data(view, position, left_bytes, is_typed, pieces) == (1 + len(data), 0)
        assert b"".join(pieces) == rest + b"".join(payloads)


@pytest.mark.parametrize(("position", "left_bytes"), [(-1, 0), (5, 0), (0, -1)])
def test_native_framing_refuses_a_position_outside_the_view(position, left_bytes):
    with pytest.raises(ValueError, match="outside"):
        take_copy_data(memoryview(b"dddd"), position, left_bytes, False, [])


def test_native_tar_fields_are_those_that_tarfile_wrote():
    generator = random.Random(2)
    for _ in range(300):
        is_gnu = generator.random() < 0.5
        folder = "" if is_gnu else "d" * generator.choice([1, 154, 155]) + "/"
        info = tarfile.TarInfo(folder + "n" * generator.choice([1, 99, 100]))
        info.size, info.mtime = (generator.getrandbits(generator.randint(1, 63 if is_gnu else 33)) for _ in range(2))
        info.mode, info.linkname = generator.getrandbits(12), "l" * generator.choice([0, 1, 100])
        header = info.tobuf(tarfile.GNU_FORMAT if is_gnu else tarfile.USTAR_FORMAT)
        assert tar_fields(header) == (b"0", info.name.encode(), info.linkname.encode(), info.size, info.mode)
        assert tar_modified_seconds(header) == info.mtime


@pytest.mark.parametrize(
    ("field", "size"),
    [(b"", 0), (b"  17 ", 15), (b"7" * 12, 8**12 - 1), (b"18", -1), (b"1 1", -1), (b"-1", -1), (b"\x80" * 12, -1)],
)
def test_native_tar_fields_take_only_a_proper_number(field, size):
    header = bytearray(tarfile.TarInfo("name").tobuf())
    header[124:136] = field.ljust(12, b"\0")
    assert tar_fields(tar.sealed(header))[3] == size


def test_native_tar_fields_refuse_a_block_of_another_size():
    with pytest.raises(ValueError, match="512"):
        tar_fields(bytes(511))
