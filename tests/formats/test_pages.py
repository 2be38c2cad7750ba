"""The `pages` compression gives back any input, refuses damage, and agrees with the program that stands alone."""

import hashlib
import io
import mmap
import subprocess
import tracemalloc
from pathlib import Path
from random import Random

import pytest

from bbpipe.formats import zstd_frames
from bbpipe.formats.compression import Decompressor
from bbpipe.formats.pages import compressor, frames, unpack
from bbpipe.formats.pages.compressor import Compressor
from bbpipe.formats.pages.shapes import Field, _shape_of, encode_shapes, guess_shapes
from bbpipe.formats.zstd import zstd
from bbpipe.pgformats._native import regroup, ungroup, ungroups_to
from bbpipe.pgformats.errors import FormatError
from bbpipe.pipeline.errors import RunError
from harness.pages import PAGE_BYTES, damaged, made_up_relation
from harness.streams import flip_bit

FRAME_BYTES = 2 << 20
POOL, FORM = mmap.mmap(-1, 4 << 20), mmap.mmap(-1, 4 << 20)
STORED = Path(__file__).with_name("version-1.pages")


def compressed(data):
    frame_of = Compressor(1).frame_of
    return b"".join(frame_of(memoryview(data)[at : at + FRAME_BYTES]) for at in range(0, len(data), FRAME_BYTES))


def decompressed(stream, step=1 << 30):
    decompressor = Decompressor("pages")
    pieces = [memoryview(stream)[at : at + step] for at in range(0, len(stream), step)]
    content = b"".join(output for piece in pieces for output in decompressor.feed(piece))
    decompressor.finish()
    return content


def form_of(data, shapes):
    return FORM[: regroup(data, *shapes, POOL, FORM)[-1][0]]


def ungrouped(form, content_bytes):
    return ungroup(bytearray(form + bytes(frames.SPARE_BYTES)), len(form), content_bytes)


def any_input(random):
    """Relations between other bytes, as in a tar. They are often damaged, and cut anywhere."""
    pieces = []
    for _ in range(random.randint(1, 3)):
        pieces += random.randbytes(random.choice([0, 512, 1536])), made_up_relation(random, random.randint(2, 6))
    data = b"".join(pieces)
    return damaged(random, data)[: len(data) - random.randrange(999)] if random.random() < 0.7 else data


def any_shapes(random):
    def fields():
        choices = [random.choice([1, 1, 2, 4, 8]), random.randint(1, 24), random.random() < 0.5, random.random() < 0.5]
        return [Field(*choices), *fields()][:8] if random.random() < 0.7 else []

    heads = [(1, [Field(1, 24)]), (0, [Field(1, 8)]), (2, [Field(1, 16)]), (3, [Field(1, 32)]), (0, [])]
    shapes = [(random.randrange(2), flags, [*head, *fields()]) for flags, head in random.choices(heads, k=6)]
    return encode_shapes([*shapes, (1, 0, [])])


@pytest.mark.parametrize("seed", range(4))
def test_any_input_comes_back_with_any_shapes(seed):
    random = Random(seed)
    for _ in range(15):
        data = any_input(random)
        for shapes in filter(None, [guess_shapes(memoryview(data)), any_shapes(random)]):
            form = form_of(data, shapes)
            assert ungrouped(form, len(data)) == data
            assert unpack.Form(io.BytesIO(form).read).content() == data


def test_shapes_that_are_guessed_from_any_tuples_are_valid():
    random = Random(0)
    for _ in range(300):
        model = bytes(random.choices(b"\0\0\0\1\2\3\5\7\x12\x1f\xffa", k=random.choice([1, 9, 30, 90, 700])))
        ends = [len(model), random.randint(1, len(model))]
        tuples = [model[: random.choice(ends)] + random.choice([b"", model[:3], b"\0"]) for _ in range(8)]
        signature = random.randrange(999) << 8 | random.randint(2, 4)
        assert regroup(b"", *encode_shapes([(signature, *_shape_of(signature, tuples))]), POOL, FORM)


def test_made_up_pages_are_taken_apart():
    """Otherwise the other tests here would pass with nothing regrouped."""
    data = b"".join(made_up_relation(Random(seed), 3) for seed in range(30))
    sections = regroup(data, *guess_shapes(memoryview(data)), POOL, FORM)
    assert sections[3][0] == sections[2][0]


def test_stream_of_any_input_comes_back_however_it_is_split():
    random = Random(0)
    inputs = [b"", b"x", bytes(FRAME_BYTES + 1), random.randbytes(99_999), *(any_input(random) for _ in range(12))]
    skippable = bytes.fromhex("5b2a4d18 03000000") + b"map"
    stream = skippable.join(map(compressed, inputs))
    for step in (7, 4099, len(stream)):
        assert decompressed(stream, step) == b"".join(inputs)


def test_damaged_form_is_refused_or_gives_other_bytes():
    random, refused = Random(0), 0
    for _ in range(8):
        data = any_input(random)
        form = form_of(data, guess_shapes(memoryview(data)) or any_shapes(random))
        for _ in range(300):
            changed = bytearray(form)
            changed[random.randrange(min(len(form), random.choice([40, 700, len(form)])))] = random.randrange(256)
            content = ungrouped(changed, len(data))
            refused += content is None
            assert ungroups_to(changed + bytes(frames.SPARE_BYTES), len(form), data) == (content == data)
        assert ungrouped(form[:-1], len(data)) is None
        assert ungrouped(form, len(data) + 1) is None
    assert refused > 100


def test_any_flipped_bit_or_cut_is_damage():
    stream, random = STORED.read_bytes(), Random(0)
    first_frame = stream[: 8 + int.from_bytes(stream[4:8], "little")]
    for at in [*range(24), *random.sample(range(len(first_frame)), 200), len(first_frame) - 1]:
        for changed in (flip_bit(first_frame, at, random.randrange(8)), first_frame[: at or 1]):
            with pytest.raises(FormatError, match="pages data is"):
                decompressed(changed)


@pytest.mark.parametrize("is_regrouped", [False, True])
def test_frame_that_unpacks_to_gigabytes_is_refused_in_bounded_memory(is_regrouped):
    frame = frames.encode_frame(9, [zstd.compress(bytes(5 << 20))] * 2000, is_regrouped=is_regrouped)
    tracemalloc.start()
    with pytest.raises(FormatError, match="too large"):
        decompressed(frame)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 3 * frames.MAX_FORM_BYTES


def test_zstd_that_cannot_be_reached_directly_gives_the_same_and_says_so(monkeypatch, capfd):
    contents = [Random(size).randbytes(size) * 3 for size in (0, 900, 70_000)]
    pieces, content = [memoryview(zstd.compress(each)) for each in contents], b"".join(contents)
    for library in (zstd_frames._LIBRARY, None):
        monkeypatch.setattr(zstd_frames, "_LIBRARY", library)
        decompressor = zstd_frames.FramesDecompressor(1 << 20, 0)
        assert ("cannot be reached" in capfd.readouterr().err) == (library is None)
        for wrong in ([*pieces, pieces[2][:-1]], pieces * 6):
            with pytest.raises(zstd.ZstdError):
                decompressor.decompress(wrong)
        size = decompressor.decompress(pieces)
        assert decompressor.output[:size] == content


def test_later_version_is_named(monkeypatch):
    monkeypatch.setattr(frames, "VERSION", 2)
    stream = compressed(b"x")
    monkeypatch.undo()
    with pytest.raises(FormatError, match="version 2, which only a later release"):
        decompressed(stream)


def test_frame_that_does_not_come_back_is_never_given(monkeypatch):
    def with_a_flipped_bit(*arguments):
        sections = regroup(*arguments)
        arguments[-1][sections[-1][0] - 1] ^= 1
        return sections

    data = decompressed(STORED.read_bytes())
    monkeypatch.setattr(compressor, "regroup", with_a_flipped_bit)
    with pytest.raises(RunError, match="not the same"):
        compressed(data)


def test_pages_that_would_outgrow_the_pool_are_not_regrouped():
    data = made_up_relation(Random(1), 40)
    assert regroup(data, *guess_shapes(memoryview(data)), memoryview(POOL)[:100_000], FORM) == []


def unpacked(*arguments, stdin=b""):
    """By a Python that has none of bbpipe's packages."""
    return subprocess.run(["python3", "-IS", unpack.__file__, *arguments], input=stdin, capture_output=True)


def test_version_1_still_opens_with_and_without_bbpipe(tmp_path):
    stream = STORED.read_bytes()
    content = decompressed(stream)
    assert hashlib.sha256(content).hexdigest() == "4c88608cb8578094413b8696e4d3cbe0b283e919a2fdb86100909ed499875d74"
    (first := tmp_path / "first").write_bytes(stream[:999])
    (second := tmp_path / "second").write_bytes(stream[999:])
    for result in (unpacked(stdin=stream), unpacked(first, second)):
        assert result.returncode == 0
        assert result.stdout == content


@pytest.mark.parametrize("damage", ["bit", "cut", "last frame", "empty", "zstd"])
def test_program_refuses_a_damaged_archive(damage):
    stream = STORED.read_bytes()
    first_frame = stream[: 8 + int.from_bytes(stream[4:8], "little")]
    inputs = {"bit": flip_bit(stream, 999), "cut": stream[:-1], "last frame": first_frame, "zstd": zstd.compress(b"x")}
    result = unpacked(stdin=inputs.get(damage, b""))
    assert result.returncode == 3
    assert result.stderr.startswith(b"bbpipe-unpack: error: the input is damaged")


TABLES = {
    # The most that each may take of what zstd:1 does.
    "SELECT i, (random() * 9)::int, now() + i * interval '1 s' FROM generate_series(1, 30000) i": 0.2,
    """SELECT i, (ARRAY['paid', 'shipped', 'lost'])[1 + i * 7 % 3], round(random()::numeric * 500, 2), md5(i::text),
       jsonb_build_object('zip', (random() * 99999)::int, 'gift', i % 9 = 0) FROM generate_series(1, 9000) i""": 0.7,
    "SELECT i, nullif(i % 3, 0), CASE WHEN i % 5 > 0 THEN 'x' || i % 100 END FROM generate_series(1, 30000) i": 0.5,
    "SELECT i, md5((random() * 99)::int::text)::uuid FROM generate_series(1, 30000) i": 1.02,
    "SELECT i, repeat(md5(i::text), i % 99), sha256(i::text::bytea) FROM generate_series(1, 2000) i": 1.02,
    "SELECT i, m FROM generate_series(1, 30) i, (SELECT md5(j::text) FROM generate_series(1, 999) j) t (m)": 1.02,
}


def test_real_tables_and_indexes_shrink_and_come_back_fresh_and_aged(new_cluster):
    cluster = new_cluster()

    def check(name, share):
        cluster.sql("CHECKPOINT")
        data = (cluster.datadir / cluster.value(f"SELECT pg_relation_filepath('{name}')")).read_bytes()
        assert len(data) > 20 * PAGE_BYTES
        stream = compressed(data)
        assert decompressed(stream) == data
        assert len(stream) < share * len(zstd.compress(data, 1)), name

    for number, (query, share) in enumerate(TABLES.items()):
        cluster.sql(f"CREATE TABLE pages_{number} (a, b) AS {query}")
        check(f"pages_{number}", share)
    for method, key, share in [
        ("btree", "a", 0.1),
        ("btree", "b", 0.8),
        ("hash", "a", 0.8),
        ("gist", "point(a, b)", 1.02),
    ]:
        cluster.sql(f"CREATE INDEX pages_{method}_{key[0]} ON pages_0 USING {method} (({key}))")
        check(f"pages_{method}_{key[0]}", share)
    for _ in range(3):
        cluster.sql("UPDATE pages_1 SET b = 'late' WHERE random() < 0.15")
        cluster.sql("VACUUM pages_1")
    check("pages_1", 0.8)
