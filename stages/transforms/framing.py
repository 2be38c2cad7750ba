"""Strings frames together into archives, and ends each with its terminator and index, whichever lanes made them."""

import os
import struct

import msgspec

from bbpipe.contracts.directives import Extent, Milestone, TurnBegins
from bbpipe.contracts.sink import FileSink
from bbpipe.formats.compression import compress_frame, crc32, crc32_combine
from bbpipe.formats.frames import GZIP_HEADER, SPAN_BYTES, SUFFIXES, Method, Span, encode_ending
from bbpipe.formats.ranges import Range
from bbpipe.pgformats.archives import MAIN, MANIFEST_NAME, UNKNOWN_SIZE, Entry
from bbpipe.pgformats.tar import TERMINATOR, Kind
from bbpipe.pipeline._native import memory_file
from bbpipe.pipeline.sharing import Baton
from bbpipe.stages.deferred.range_log import RangeLog

_SPAN = struct.Struct("=QQ")


class Frame(msgspec.Struct, frozen=True):
    stored: memoryview
    tar_bytes: int
    crc32: int
    """The checksum of the bytes before compression, which only gzip needs."""


def make_frame(method: Method | None, data: memoryview) -> Frame:
    if not (method and data):
        return Frame(data, len(data), 0)
    checksum = crc32(data) if method.compression == "gzip" else 0
    return Frame(memoryview(compress_frame(method, data)), len(data), checksum)


class _Archive(msgspec.Struct, array_like=True):
    """How far the open archive has come."""

    name: bytes = b""
    crc32: int = 0
    ended_spans: int = 0
    span_stored_bytes: int = 0
    span_tar_bytes: int = 0
    range_stored_bytes: int = 0


class Framing:
    """What the lanes that make one stream of archives share. Make it before the fork."""

    def __init__(self, lanes: int, ranges: RangeLog | None = None) -> None:
        self.ranges = ranges
        self.is_shared = lanes > 1
        self.baton = Baton(lanes, _Archive())
        self.spans_fd = memory_file()


class Framer:
    """Adds one lane's frames to the archives, during that lane's turns."""

    def __init__(self, framing: Framing, lane: int, method: Method | None, sink: FileSink) -> None:
        self._framing = framing
        self._lane = lane
        self._method = method
        self._sink = sink
        self._archive = _Archive()
        self._has_turn = not framing.is_shared
        self._new_turn: TurnBegins | None = None
        """The present turn, until its first extent has come."""

    def try_turn(self, turn: TurnBegins, timeout_seconds: float) -> bool:
        if archive := self._framing.baton.take(self._lane, turn.number, timeout_seconds):
            self._archive, self._has_turn, self._new_turn = archive, True, turn
        return self._has_turn

    def end_turn(self) -> None:
        self._framing.baton.pass_on(self._archive)
        self._has_turn = False

    def take(self, extent: Extent, frame: Frame) -> None:
        assert self._has_turn
        turn, self._new_turn = self._new_turn, None
        if extent.path != self._archive.name:
            self._end_archive()
            self._begin_archive(extent)
        elif turn:
            if not turn.continues_file and self._archive.span_tar_bytes >= SPAN_BYTES:
                self._end_span()
        elif extent.opens:
            self._end_span()
        self._add(frame)

    def end_range(self, ended: Range) -> None:
        assert self._framing.ranges
        self._framing.ranges.add(ended, self._archive.range_stored_bytes)
        self._archive.range_stored_bytes = 0

    def milestone(self, milestone: Milestone) -> None:
        self._sink.milestone(milestone)

    def pause(self) -> None:
        if not self._framing.is_shared:
            self._sink.pause()

    def let_go(self) -> None:
        """Return once no frame that was taken is needed any more."""
        if self._framing.is_shared:
            self._sink.flush()

    def finish(self) -> None:
        if self._has_turn:
            self._end_archive()
            self._sink.finish()

    def _add(self, frame: Frame) -> None:
        archive = self._archive
        self._sink.write([frame.stored])
        archive.span_stored_bytes += len(frame.stored)
        archive.range_stored_bytes += len(frame.stored)
        archive.span_tar_bytes += frame.tar_bytes
        if self._method and self._method.compression == "gzip":
            archive.crc32 = crc32_combine(archive.crc32, frame.crc32, frame.tar_bytes)

    def _end_span(self) -> None:
        archive = self._archive
        if self._method and archive.span_tar_bytes:
            sizes = _SPAN.pack(archive.span_stored_bytes, archive.span_tar_bytes)
            os.pwrite(self._framing.spans_fd, sizes, archive.ended_spans * _SPAN.size)
            archive.ended_spans += 1
            archive.span_stored_bytes = archive.span_tar_bytes = 0

    def _begin_archive(self, extent: Extent) -> None:
        self._archive = _Archive(extent.path)
        compression = self._method.compression if self._method and extent.path != MANIFEST_NAME else None
        suffix = SUFFIXES[compression].encode() if compression else b""
        self._sink.open(Entry(MAIN, Kind.FILE, extent.path + suffix, UNKNOWN_SIZE, extent.mode))
        if compression == "gzip":
            self._sink.write([memoryview(GZIP_HEADER)])

    def _end_archive(self) -> None:
        archive = self._archive
        if not archive.name:
            return
        if archive.name != MANIFEST_NAME:
            self._add(make_frame(self._method, memoryview(TERMINATOR)))
            if self._method:
                self._end_span()
                sizes = os.pread(self._framing.spans_fd, archive.ended_spans * _SPAN.size, 0)
                spans = [Span(0, *each) for each in _SPAN.iter_unpack(sizes)]
                self._sink.write([memoryview(encode_ending(self._method.compression, spans, archive.crc32))])
        self._sink.close()
