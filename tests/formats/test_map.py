"""The format of a backup's map: what is encoded is what is read, in parts, and any damage is a FormatError."""

import random
from contextlib import suppress

import pytest
from msgspec.structs import replace

from bbpipe.formats.map import blocks
from bbpipe.formats.map.blocks import BlockReader, MapPointer, no_prefix, skippable_frame, stored_deflate_block
from bbpipe.formats.map.encoder import Row
from bbpipe.formats.map.hashes import PageHasher
from bbpipe.formats.map.reader import BackupMap
from bbpipe.formats.map.tables import encode_table, member_bytes
from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.incremental import IncrementalHeader, encode_header
from bbpipe.pgformats.relations import PAGE_BYTES
from bbpipe.pgformats.tar import Kind
from bbpipe.pipeline._native import array_hashes
from harness.maps import StoredMap, map_body


def random_rows(chance: random.Random, count: int) -> list[Row]:
    rows = []
    for number in range(count):
        path = b"base/%d/%d" % (number % 7, number)
        header = IncrementalHeader(9, sorted(chance.sample(range(99), number % 3)))
        choices = [
            Row(Kind.DIRECTORY.value, path, 0, 0o700),
            Row(Kind.LINK.value, path, 0, 0o777, b"/elsewhere"),
            Row(Kind.FILE.value, path, chance.randrange(5 * PAGE_BYTES), 0o600),
            Row(Kind.FILE.value, path, header.file_bytes, 0o640, encode_header(header)[: 12 + 4 * len(header.blocks)]),
        ]
        rows.append(chance.choice(choices))
    return rows


def random_frames(chance: random.Random, rows: list[Row], count: int) -> list[tuple[int, int]]:
    total = sum(member_bytes(row.size) for row in rows)
    cuts = sorted(chance.sample(range(1, total), count - 1))
    return [(chance.randint(1, 99), stop - start) for start, stop in zip([0, *cuts], [*cuts, total], strict=True)]


@pytest.mark.parametrize("prefix", [no_prefix, skippable_frame, stored_deflate_block])
def test_map_gives_back_its_members_frames_and_hashes(prefix: blocks.Prefix) -> None:
    chance = random.Random(len(prefix(0)))
    archives = {16384: random_rows(chance, 3), 0: random_rows(chance, 2500)}
    frames = {16384: [], 0: random_frames(chance, archives[0], 9000)}
    hashes = chance.randbytes(8 * sum(row.size // PAGE_BYTES for rows in archives.values() for row in rows))
    found = StoredMap(map_body(archives, frames, hashes), prefix).open()
    found.check()

    members = [member for number in archives for member in found.members(number)]
    rows = [Row(each.kind.value, each.path, each.size, each.mode, each.detail) for each in members]
    assert rows == archives[16384] + archives[0]
    assert b"".join(map(found.hashes, members)) == hashes
    for member in chance.sample(members, 100):
        assert found.find(member.archive, member.path) == member
        assert found.find(member.archive, member.path + b"x") is None
        assert found.hashes(member, 1, 3) == found.hashes(member)[8:24]
        if header := member.incremental_header():
            assert len(found.block_hashes(member)) == 8 * len(header.blocks)

    all_frames = list(found.frames(0))
    assert [(each.stored_bytes, each.tar_bytes) for each in all_frames] == frames[0]
    assert all_frames[-1].stored_offset == sum(stored for stored, _ in frames[0][:-1])
    edges = [each.tar_offset for each in all_frames[::1024]] + [each.header_offset for each in members[3::512]]
    for _ in range(50):
        start, stop = sorted(chance.sample([*{*edges, *(edge + 1 for edge in edges)}], 2))
        covering = [each for each in all_frames if start - each.tar_bytes < each.tar_offset < stop]
        assert list(found.frames(0, start, stop)) == covering
        touched = [each for each in members[3:] if start < each.end_offset and each.header_offset < stop]
        assert list(found.members(0, start, stop)) == touched
    assert [(each.stored_offset, each.stored_bytes) for each in found.frames(16384, 100, 600)] == [(100, 500)]


def test_lookup_reads_a_small_part_of_a_large_map() -> None:
    rows = [Row(Kind.FILE.value, b"base/5/%d" % number, 8 * PAGE_BYTES, 0o600) for number in range(50_000)]
    stored = StoredMap(map_body({0: rows}, {0: []}, bytes(8 * 8 * len(rows))))
    found = stored.open()
    member = found.find(0, b"base/5/31234")
    assert member
    assert len(found.hashes(member)) == 64
    assert stored.read_bytes < 8 * blocks.BLOCK_BYTES < len(stored.content) / 10


def test_body_of_any_size_is_read_through_its_levels(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 32)
    chance = random.Random(1)
    for size in (1, 31, 32, 33, 128, 129, 512, 513, 20_000):
        body = chance.randbytes(size)
        stored = StoredMap(body, skippable_frame)
        assert len(stored.content) == stored.pointer.stored_bytes
        reader = BlockReader(stored.read, stored.pointer)
        for _ in range(200):
            start, stop = sorted(chance.choices(range(size + 1), k=2))
            assert reader.read(start, stop - start) == body[start:stop]


def test_any_changed_or_missing_byte_is_noticed() -> None:
    chance = random.Random(2)
    rows = [Row(Kind.FILE.value, b"a", 9000 * PAGE_BYTES, 0o600)]
    stored = StoredMap(map_body({0: rows}, {0: []}, chance.randbytes(8 * 9000)))
    whole = stored.content
    for at in [0, *chance.sample(range(len(whole)), 30), *range(len(whole) - 200, len(whole))]:
        for stored.content in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            with pytest.raises(FormatError, match="map is damaged"):
                stored.open().check()


def test_nonsense_with_right_checksums_raises_only_format_errors() -> None:
    chance = random.Random(3)
    rows = random_rows(chance, 9)
    body = map_body({0: rows}, {0: random_frames(chance, rows, 3)}, None)
    for at in range(len(body)):
        with suppress(FormatError):
            StoredMap(body[:at] + bytes([body[at] ^ 1 << at % 8]) + body[at + 1 :]).open().check()
    stored = StoredMap(body)
    for field in ("offset", "body_bytes", "prefix_bytes"):
        for value in (1, 1 << 62):
            pointer: MapPointer = replace(stored.pointer, **{field: value})
            with pytest.raises(FormatError):
                BackupMap(stored.read, pointer)


@pytest.mark.parametrize("path", [b"../a", b"/a", b"a//b", b""])
def test_path_that_leads_elsewhere_is_refused(path: bytes) -> None:
    found = StoredMap(map_body({0: [Row(Kind.FILE.value, path, 1, 0o600)]}, {0: []}, None)).open()
    with pytest.raises(FormatError):
        list(found.members(0))


def test_table_that_unpacks_to_too_much_is_refused() -> None:
    root = encode_table(Row(b"", bytes(17 << 20), 0, 0))
    with pytest.raises(FormatError, match="cannot be decoded"):
        StoredMap(root + len(root).to_bytes(4, "little")).open()


def test_hashes_do_not_depend_on_how_pages_are_split() -> None:
    chance = random.Random(4)
    for _ in range(40):
        seed = chance.getrandbits(63)
        hasher, wanted, taken = PageHasher(seed), b"", b""
        for _ in range(4):
            content = memoryview(
                chance.randbytes(chance.choice([0, 1, 3, 17, 40]) * PAGE_BYTES + chance.choice([0, 9]))
            )
            for at in range(0, len(content) - PAGE_BYTES + 1, PAGE_BYTES):
                wanted += array_hashes(content[at : at + PAGE_BYTES], 1, seed)
            while content:
                first, second = sorted(chance.choices([0, 1, 5000, PAGE_BYTES, 99_999, 17 * PAGE_BYTES], k=2))
                hasher.update([content[:first], content[first:second]])
                content = content[second:]
                if chance.random() < 0.1:
                    taken += hasher.take()
            hasher.drop_partial_page()
        assert taken + hasher.take() == wanted
