"""Makes up pages as PostgreSQL lays them out, with every kind of line pointer, field and hole."""

import struct
from collections.abc import Callable
from random import Random

PAGE_BYTES = 8192
_WORDS = [b"paid", b"shipped", b"delivered", b"returned", b"a gift for somebody"]


def made_up_relation(random: Random, pages: int) -> bytes:
    """A heap or an index, fresh or aged."""
    is_heap, is_aged = random.random() < 0.6, random.random() < 0.5
    new_tuple = _heap_tuples(random) if is_heap else _index_tuples(random)
    return b"".join(_page(random, new_tuple, 0 if is_heap else 16, is_aged=is_aged) for _ in range(pages))


def _heap_tuples(random: Random) -> Callable[[int], bytes]:
    kinds = random.choices(["serial", "int2", "int8", "word", "text", "toasted"], k=random.randint(0, 9))
    null_share = random.choice([0, 0, 0.1])

    def new_tuple(number: int) -> bytes:
        present = [kind for kind in kinds if random.random() >= null_share]
        nulls = len(present) < len(kinds)
        header = struct.pack("<III3HHHBB", random.choice([700, 701]), 0, 0, 0, 5, number, len(kinds), nulls, 24, nulls)
        content = bytearray(header)
        for kind in present:
            alignment, value = _value(random, kind, number)
            content += bytes(-len(content) % alignment) + value
        return bytes(content)

    return new_tuple


def _value(random: Random, kind: str, number: int) -> tuple[int, bytes]:
    """Its alignment and its bytes."""
    if kind == "serial":
        return 4, number.to_bytes(4, "little")
    if kind in ("int2", "int8"):
        return int(kind[3]), random.randrange(999).to_bytes(int(kind[3]), "little")
    if kind == "toasted" and random.random() < 0.3:
        return 1, b"\x01\x12" + random.randbytes(16)
    text = b" ".join(random.choices(_WORDS, k=1 if kind == "word" else random.randrange(20)))
    if len(text) < 127:
        return 1, bytes([2 * len(text) + 3]) + text
    return 4, (len(text) + 4 << 2).to_bytes(4, "little") + text


def _index_tuples(random: Random) -> Callable[[int], bytes]:
    key_bytes, posting_share = random.choice([0, 8, 16]), random.choice([0, 0.5])

    def new_tuple(number: int) -> bytes:
        key = (3 * number).to_bytes(8, "little").ljust(16, b"k")[:key_bytes]
        if random.random() >= posting_share:
            return struct.pack("<4H", 0, random.randrange(999), number, 8 + key_bytes) + key
        count = random.randint(2, 30)
        tids = b"".join(struct.pack("<3H", 0, 7 * each, random.randrange(99)) for each in range(count))
        tids += bytes(-len(tids) % 8)
        return struct.pack("<4H", 0, 8 + key_bytes, 0x2000 | count, 0x2000 | 8 + key_bytes + len(tids)) + key + tids

    return new_tuple


def _page(random: Random, new_tuple: Callable[[int], bytes], special_bytes: int, *, is_aged: bool) -> bytes:
    tuples, room = list[bytes](), random.choice([0, 900, 5000, 8100, 8100])
    while (room := room - 11 - len(each := new_tuple(len(tuples) + 1))) > 0:
        tuples.append(b"" if is_aged and random.random() < 0.2 else each)
    order = list(range(len(tuples)))
    if is_aged:
        order.sort(key=lambda index: random.choice([0, 0, 1, random.random()]))
    page = bytearray(random.randbytes(PAGE_BYTES) if is_aged else PAGE_BYTES)
    lower, upper = 24 + 4 * len(tuples), PAGE_BYTES - special_bytes
    for index in order:
        pointer = random.choice([0, 3 << 15, 2 << 15 | random.randint(1, 200)])
        if content := tuples[index]:
            upper -= len(content) + -len(content) % 8
            page[upper : upper + len(content)] = content
            pointer = upper | 1 << 15 | len(content) << 17
        struct.pack_into("<I", page, 24 + 4 * index, pointer)
    for _ in range(4 * is_aged):
        end = random.randint(lower, upper) // 8 * 8
        start, distance = random.randint(min(lower, end), end), random.randrange(0, PAGE_BYTES - end + 1, 8)
        page[start:end] = page[start + distance : end + distance] if random.random() < 0.8 else bytes(end - start)
    special = PAGE_BYTES - special_bytes
    struct.pack_into("<QHHHHHHI", page, 0, random.getrandbits(40), 0, 0, lower, upper, special, 0x2004, 0)
    return bytes(page)


def damaged(random: Random, data: bytes) -> bytes:
    """With a few changes of the kinds that disks, and reads beside a writer, make."""
    result = bytearray(data)
    for _ in range(random.randint(1, 12) if data else 0):
        page = random.randrange(0, len(data), PAGE_BYTES)
        at = min(len(data) - 1, page + random.randrange(random.choice([24, 200, PAGE_BYTES])))
        count = len(result[at : at + random.choice([1, 1, 2, 512, 4096])])
        other = random.randint(0, len(data) - count)
        changes = [bytes(count), b"\xff" * count, random.randbytes(count), data[other : other + count]]
        result[at : at + count] = random.choice([*changes, bytes(byte ^ 8 for byte in result[at : at + count])])
    return bytes(result)
