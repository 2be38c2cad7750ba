"""Guesses from a sample of tuples where their fields lie. It needs no catalog, and a wrong guess costs only size."""

import operator
import struct
from collections import defaultdict
from collections.abc import Sequence
from itertools import cycle
from typing import NamedTuple

from bbpipe.pgformats._native import sample_tuples
from bbpipe.pgformats.relations import PAGE_BYTES

# These are as in pgformats/native/regrouped.h and regroup.c.
_MAX_FIELDS, _MAX_FIELDS_WIDTH, _TAIL_STREAMS = 64, 254, 6
_IS_NUMBERED, _ENDS_IN_TIDS = 1, 2
_ANY_HEAP_TUPLE, _ANY_TUPLE, _OF_HEAP, _OF_INDEX, _OF_POSTING_LIST = range(5)

_HEAP_HEADER_BYTES, _HEAP_HEADER_LENGTH_AT, _INDEX_HEADER_BYTES = 24, 22, 8
_TOAST_POINTER, _TOAST_POINTER_BYTES = b"\x01\x12", 18
_MAX_SHORT_VARLENA_BYTES = 127

SAMPLED_PAGES, TUPLES_OF_A_PAGE = 48, 4
MAX_SIGNATURES = 6
MIN_TUPLES, MAX_TUPLES = 8, 48
"""A signature gets a shape of its own if the sample has that many of its tuples. More add nothing to the guess."""
SHORT_FIELD_BYTES = 12
"""A varlena up to this length, such as a numeric, goes into columns whole. A longer one may be text."""


class Field(NamedTuple):
    alignment: int
    width: int
    """How many of its first bytes go into columns."""
    is_varlena: bool = False
    has_tail: bool = False
    """Whether some of the sample's values are longer than that."""


class Shapes(NamedTuple):
    """The arguments of `regroup` that say which tuples to take apart, and how."""

    encoded: bytes
    signatures: bytes


def guess_shapes(data: memoryview) -> Shapes | None:
    """None if the data has hardly any tuples."""
    groups = defaultdict[int, list[bytes]](list)
    for signature, each in sample_tuples(data, len(data) // PAGE_BYTES // SAMPLED_PAGES, TUPLES_OF_A_PAGE):
        groups[signature].append(each)
    by_size = sorted(groups, key=lambda signature: -sum(map(len, groups[signature])))
    common = [signature for signature in by_size if len(groups[signature]) >= MIN_TUPLES][:MAX_SIGNATURES]
    if sum(map(len, groups.values())) < MIN_TUPLES:
        return None
    shapes = [(signature, *_shape_of(signature, groups[signature])) for signature in common]
    shapes.append((_ANY_HEAP_TUPLE, _IS_NUMBERED, [Field(1, _HEAP_HEADER_BYTES)]))
    shapes += [(_ANY_TUPLE, 0, [Field(1, _INDEX_HEADER_BYTES)]), (_ANY_TUPLE, 0, [])]
    return encode_shapes(shapes)


def encode_shapes(shapes: Sequence[tuple[int, int, Sequence[Field]]]) -> Shapes:
    """Each shape is its signature, its flags and its fields. A tuple goes to the first that it has and fits."""
    encoded = bytearray([len(shapes)])
    for _, flags, fields in shapes:
        encoded += bytes([flags, len(fields)])
        # Each long field has a stream of its own, as far as they go. The last is for those that are rarely long.
        streams = cycle(range(1, _TAIL_STREAMS))
        for field in fields:
            stream = next(streams) if field.has_tail else _TAIL_STREAMS if field.is_varlena else 0
            encoded += bytes([field.alignment, field.width, stream])
    return Shapes(bytes(encoded), struct.pack(f"={len(shapes)}Q", *(signature for signature, _, _ in shapes)))


def _shape_of(signature: int, tuples: list[bytes]) -> tuple[int, list[Field]]:
    """The flags and the fields."""
    pairs = range(0, len(tuples), 2 * max(1, len(tuples) // MAX_TUPLES))
    tuples = [each for start in pairs for each in tuples[start : start + 2]]
    shortest, kind = min(map(len, tuples)), signature & 0xFF
    if kind == _OF_POSTING_LIST:
        key_bytes = min(signature >> 8, shortest, _MAX_FIELDS_WIDTH)
        return _ENDS_IN_TIDS, [Field(1, key_bytes)] if key_bytes else []
    if kind == _OF_HEAP and shortest >= _HEAP_HEADER_BYTES:
        header_bytes = max(_HEAP_HEADER_BYTES, tuples[0][_HEAP_HEADER_LENGTH_AT])
        return _IS_NUMBERED, _fields_of(tuples, min(header_bytes, shortest, _MAX_FIELDS_WIDTH))
    return 0, _fields_of(tuples, min(_INDEX_HEADER_BYTES, shortest))


def _fields_of(tuples: list[bytes], header_bytes: int) -> list[Field]:
    """Walk along all the tuples at once. What is not padding or a varlena in all of them has a fixed length."""
    fields, starts = list[Field](), [0] * len(tuples)
    alignment, width, room = 1, header_bytes, _MAX_FIELDS_WIDTH
    left = set(map(len, tuples))
    has_one_length = len(left) == 1
    while width < min(*left, room) and len(fields) < _MAX_FIELDS - 2:
        next_alignment = _padding_at(tuples, starts, width) if fields else 1
        values = _varlenas_at(tuples, starts, width) if next_alignment == 1 else []
        contents = [each[value] for each, value in zip(tuples, values, strict=False)]
        # One odd byte that is the same in all tuples is no proof of a varlena, and tuples of one length need none.
        is_shown = not has_one_length and (len(set(map(len, contents))) > 1 or (not width and alignment == 1))
        if next_alignment == 1 and not (values and (is_shown or _is_long_text(contents))):
            width += 1
            continue
        if width:
            fields.append(Field(alignment, width))
            alignment, room = 1, room - width
        if values:
            head_bytes = min(_head_bytes(contents), room)
            fields.append(Field(alignment, head_bytes, True, head_bytes < max(map(len, contents))))
            starts, room = [value.stop for value in values], room - head_bytes
        else:
            starts = [_aligned(start + width, next_alignment) for start in starts]
        alignment, width = next_alignment, 0
        left = set(map(operator.sub, map(len, tuples), starts))
    if len(left) > 1 and width > (known_bytes := SHORT_FIELD_BYTES if fields else header_bytes):
        # The walk has missed a varlena, so this may be text.
        unknown = [each[start + known_bytes : start + width] for each, start in zip(tuples, starts, strict=True)]
        width = known_bytes + _head_bytes(unknown)
    return [*fields, Field(alignment, width)] if width else fields


def _aligned(offset: int, alignment: int) -> int:
    return -(-offset // alignment) * alignment


def _padding_at(tuples: list[bytes], starts: list[int], width: int) -> int:
    """The largest alignment to which zeros lead from there in every tuple, if it brings them into step. Otherwise 1."""
    best = 1
    if not any(each[start + width] for each, start in zip(tuples, starts, strict=True)):
        return best
    for alignment in (2, 4, 8):
        counts = set()
        for each, start in zip(tuples, starts, strict=True):
            counts.add(count := -(start + width) % alignment)
            if not each.startswith(bytes(count), start + width):
                return best
        if len(counts) > 1:
            best = alignment
    return best


def _varlenas_at(tuples: list[bytes], starts: list[int], width: int) -> list[slice]:
    """Where the varlena lies that each tuple has there, if each seems to have one."""
    values = []
    for each, start in zip(tuples, starts, strict=True):
        start += width
        if each[start] == _TOAST_POINTER[0]:
            size = _TOAST_POINTER_BYTES if each.startswith(_TOAST_POINTER, start) else 0
        elif each[start] & 1:
            size = each[start] >> 1
        elif any(each[start : _aligned(start, 4)]):
            return []
        else:
            start = _aligned(start, 4)
            header = int.from_bytes(each[start : start + 4], "little")
            # PostgreSQL gives a value the long header only if it is long or compressed.
            is_plausible = header & 3 == 2 or (not header & 3 and header >> 2 > _MAX_SHORT_VARLENA_BYTES)
            size = header >> 2 if is_plausible and header >> 2 >= 4 else 0
        if not size or start + size > len(each):
            return []
        values.append(slice(start, start + size))
    return values


def _is_long_text(values: list[bytes]) -> bool:
    return max(map(len, values)) > SHORT_FIELD_BYTES and min(b"".join(value[4:] for value in values)) >= ord("\t")


def _head_bytes(values: list[bytes]) -> int:
    """How many of a varlena's first bytes are better in columns. zstd finds more in text that stays in one piece."""
    longest = max(map(len, values))
    if longest <= SHORT_FIELD_BYTES:
        return longest
    best = best_score = score = 0
    for width, column in enumerate(zip(*(value.ljust(longest, b"\0") for value in values), strict=True)):
        if width and column.count(0) > len(column) * 0.9 and width >= min(map(len, values)):
            break
        is_regular = (
            len(set(column)) <= len(column) / 8 or sum(map(operator.eq, column, column[1:])) > len(column) * 0.4
        )
        score += 1 if is_regular or not width else -1
        if score > best_score:
            best, best_score = width + 1, score
        elif score < best_score - SHORT_FIELD_BYTES or width == _MAX_FIELDS_WIDTH:
            break
    return best
