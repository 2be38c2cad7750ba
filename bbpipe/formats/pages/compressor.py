"""Makes `pages` frames. It decides when to guess shapes anew, how zstd treats each column, and when not to regroup."""

import mmap
import threading
from collections.abc import Iterator
from typing import NamedTuple

from bbpipe.formats.pages.frames import MAX_CONTENT_BYTES, MAX_FORM_BYTES, SPARE_BYTES, encode_frame
from bbpipe.formats.pages.shapes import Shapes, guess_shapes
from bbpipe.formats.zstd import zstd
from bbpipe.pgformats._native import regroup, ungroups_to
from bbpipe.pipeline.errors import RunError

MIN_REGROUPED_BYTES = 64 << 10
REVIEW_FRAMES = 32
"""Shapes are guessed anew, and plain zstd is tried, at least once in so many frames."""
UNSHAPED_CHANGE = 0.03
"""Shapes are guessed anew if the share of the bytes that they leave over has moved by this much."""
TRIAL_BYTES = 128 << 10
"""A trial foretells what plain zstd would give, from two slices of this size."""
CLEAR_GAIN, WORTHY_GAIN = 0.9, 0.97
"""Above the first share of what is foretold, a regrouped frame must face a plain one. Above the second, it loses."""
SIZE_CHANGE = 0.08
"""The last verdict stands while frames differ from that one by less than this share of its plain size."""

MIN_PIECE_BYTES = 700
"""Smaller sections share a zstd frame."""
MIN_ENTROPY_BITS = 0.9
"""zstd's Huffman codes take at least a bit for each byte, so a column with less needs the search for repeats."""
RANDOM_BITS = 7.3
"""The sample of a random column shows about 7.4 bits."""
REPEAT_BYTES, MAX_PERIOD_BYTES = 48, 2048

_NO_SEARCH = {zstd.CompressionParameter.compression_level.value: -100_000}
_WITH_HUFFMAN_CODES = {1002: 1}
"""ZSTD_c_literalCompressionMode, which has no name in Python. Without it, negative levels have no Huffman codes."""
_OTHER_BYTES, _RESTS = 3, 5
"""The numbers of the sections that hold what no shape has taken."""

Sections = list[tuple[int, float]]


class _Verdict(NamedTuple):
    """What regrouping and plain zstd made of one frame, as shares of its content."""

    regrouped: float
    plain: float

    @property
    def is_for_plain(self) -> bool:
        return self.regrouped > WORTHY_GAIN * self.plain

    def holds_for(self, share: float) -> bool:
        """Whether a frame that the winner has stored in this share is likely to be of the same data."""
        if self.is_for_plain:
            return abs(share - self.plain) < SIZE_CHANGE * self.plain
        return abs(share - self.regrouped) < SIZE_CHANGE * self.plain and share < self.plain


class _OfThread(threading.local):
    def __init__(self) -> None:
        self.compressors: dict[int, Compressor] = {}


_of_thread = _OfThread()


def compress_pages(data: memoryview, level: int) -> bytes:
    """One or more frames. What a thread has learnt from earlier data affects only their size."""
    if level not in _of_thread.compressors:
        _of_thread.compressors[level] = Compressor(level)
    frame_of = _of_thread.compressors[level].frame_of
    return b"".join(frame_of(data[at : at + MAX_CONTENT_BYTES]) for at in range(0, len(data), MAX_CONTENT_BYTES))


class Compressor:
    """Makes the frames of one thread. `level` is zstd's, for all but the columns."""

    def __init__(self, level: int) -> None:
        self._searching = zstd.ZstdCompressor(level)
        self._huffman = zstd.ZstdCompressor(options=_NO_SEARCH | _WITH_HUFFMAN_CODES)
        self._storing = zstd.ZstdCompressor(options=_NO_SEARCH)
        # Only what is used of these takes memory, which is about a frame's size for each.
        self._pool = mmap.mmap(-1, MAX_FORM_BYTES, mmap.MAP_PRIVATE)
        self._form = mmap.mmap(-1, MAX_FORM_BYTES + SPARE_BYTES, mmap.MAP_PRIVATE)
        self._shapes: Shapes | None = None
        self._unshaped_share = 0.0
        self._verdict = _Verdict(0, 0)
        self._shapes_age = self._verdict_age = 0

    def frame_of(self, data: memoryview) -> bytes:
        if len(data) < MIN_REGROUPED_BYTES:
            return self._plain(data)
        self._verdict_age += 1
        plain = self._plain(data) if self._verdict.is_for_plain else None
        if plain and self._verdict_stands(plain, data):
            return plain
        if not (sections := self._regroup(data)):
            return plain or self._plain(data)
        frame = encode_frame(len(data), list(self._pieces(sections)), is_regrouped=True)
        if plain or not self._verdict_stands(frame, data):
            plain = self._judge(frame, plain, data)
            if plain and self._verdict.is_for_plain:
                return plain
        if not ungroups_to(self._form, sections[-1][0], data):
            raise RunError(
                "some pages were not the same after they had been regrouped and put back",
                "suspect this host's memory; if it happens again, compress with zstd instead, and report it",
            )
        return frame

    def _plain(self, data: memoryview) -> bytes:
        return encode_frame(len(data), [_packed(self._searching, data)], is_regrouped=False)

    def _regroup(self, data: memoryview) -> Sections:
        """Put the regrouped form into its buffer. There are no sections if the data has no use for that."""
        self._shapes_age += 1
        if self._shapes and self._shapes_age < REVIEW_FRAMES:
            sections = regroup(data, *self._shapes, self._pool, self._form)
            if sections and abs(_unshaped_bytes(sections) / len(data) - self._unshaped_share) < UNSHAPED_CHANGE:
                return sections
        self._shapes, self._shapes_age = guess_shapes(data), 0
        sections = regroup(data, *self._shapes, self._pool, self._form) if self._shapes else []
        self._unshaped_share = _unshaped_bytes(sections) / len(data) if sections else 1
        return sections

    def _pieces(self, sections: Sections) -> Iterator[bytes]:
        """Compress each section by itself, so that it gets a Huffman table of its own."""
        form, start = memoryview(self._form), 0
        next_ends = [end for end, _ in sections[1:]]
        for (end, bits), next_end in zip(sections, [*next_ends, 2 * MAX_FORM_BYTES], strict=True):
            if end == start or max(end - start, next_end - end) < MIN_PIECE_BYTES:
                continue
            section, compressor = form[start:end], self._searching
            # The short repeats that a search finds by chance cost more than Huffman codes for the same bytes.
            if bits > MIN_ENTROPY_BITS and not _is_periodic(section):
                compressor = self._huffman if bits < RANDOM_BITS else self._storing
            yield _packed(compressor, section)
            start = end

    def _verdict_stands(self, frame: bytes, data: memoryview) -> bool:
        return self._verdict_age < REVIEW_FRAMES and self._verdict.holds_for(len(frame) / len(data))

    def _judge(self, frame: bytes, plain: bytes | None, data: memoryview) -> bytes | None:
        """Settle a new verdict. Give the plain frame, unless a trial has shown that there is no need to make it."""
        share = len(frame) / len(data)
        if not plain:
            slices = [data[len(data) * eighths // 8 :][:TRIAL_BYTES] for eighths in (1, 5)]
            plain_share = sum(len(_packed(self._searching, each)) for each in slices) / sum(map(len, slices))
            plain = self._plain(data) if share > CLEAR_GAIN * plain_share else None
        self._verdict, self._verdict_age = _Verdict(share, len(plain) / len(data) if plain else plain_share), 0
        return plain


def _packed(compressor: zstd.ZstdCompressor, data: memoryview) -> bytes:
    return compressor.compress(data, compressor.FLUSH_FRAME)


def _is_periodic(column: memoryview) -> bool:
    ending = bytes(column[-MAX_PERIOD_BYTES:])
    return ending[-REPEAT_BYTES:] in ending[:-1]


def _unshaped_bytes(sections: Sections) -> int:
    return sum(sections[number][0] - sections[number - 1][0] for number in (_OTHER_BYTES, _RESTS))
