"""Strings frames together into archives, whichever lanes made them, and ends each archive."""

import msgspec

from bbpipe.contracts.directives import Extent, Milestone, TurnBegins
from bbpipe.contracts.sink import FileSink
from bbpipe.formats.compression import Frame, crc32_combine
from bbpipe.formats.frames import GZIP_HEADER, SUFFIXES, Method, gzip_trailer
from bbpipe.pgformats.archives import MAIN, MANIFEST_NAME, UNKNOWN_SIZE, WAL, Entry, archive_name
from bbpipe.pgformats.tar import Kind
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.sharing import Baton
from bbpipe.stages.deferred.ending import ending
from bbpipe.stages.deferred.map_log import MapLog

_UNMAPPED = (MANIFEST_NAME, archive_name(WAL))


class _Archive(msgspec.Struct, array_like=True):
    """How far the open archive has come."""

    name: bytes = b""
    crc32: int = 0
    stored_bytes: int = 0
    tar_bytes: int = 0


class Framing:
    """What the lanes that make one stream of archives share. Make it before the fork."""

    def __init__(self, lanes: int, map_log: MapLog | None = None) -> None:
        self.map_log = map_log
        self.is_shared = lanes > 1
        self.baton = Baton(lanes, _Archive())


class Framer:
    """Adds one lane's frames to the archives, during that lane's turns."""

    def __init__(self, framing: Framing, lane: int, method: Method | None, sink: FileSink, context: Context) -> None:
        self._context = context
        self._framing = framing
        self._lane = lane
        self._method = method
        self._sink = sink
        self._archive = _Archive()
        self._has_turn = not framing.is_shared

    def try_turn(self, turn: TurnBegins, timeout_seconds: float) -> bool:
        if archive := self._framing.baton.take(self._lane, turn.number, timeout_seconds):
            self._archive, self._has_turn = archive, True
        return self._has_turn

    def end_turn(self) -> None:
        self._framing.baton.pass_on(self._archive)
        self._has_turn = False

    def take(self, extent: Extent, frame: Frame) -> None:
        assert self._has_turn
        if extent.path != self._archive.name:
            self._end_archive()
            self._begin_archive(extent)
        self._add(frame)
        if frame.tar_bytes and (log := self._frame_log):
            log.add_frame(len(frame.stored), frame.tar_bytes, self._context)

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

    @property
    def _is_gzip(self) -> bool:
        return bool(self._method and self._method.compression == "gzip")

    @property
    def _frame_log(self) -> MapLog | None:
        """The log, if the map is to list the open archive's frames."""
        return self._framing.map_log if self._method and self._archive.name not in _UNMAPPED else None

    def _add(self, frame: Frame) -> None:
        archive = self._archive
        self._sink.write([frame.stored])
        archive.stored_bytes += len(frame.stored)
        archive.tar_bytes += frame.tar_bytes
        if self._is_gzip and frame.tar_bytes:
            archive.crc32 = crc32_combine(archive.crc32, frame.crc32, frame.tar_bytes)

    def _begin_archive(self, extent: Extent) -> None:
        self._archive = _Archive(extent.path)
        compression = self._method.compression if self._method and extent.path != MANIFEST_NAME else None
        suffix = SUFFIXES[compression].encode() if compression else b""
        self._sink.open(Entry(MAIN, Kind.FILE, extent.path + suffix, UNKNOWN_SIZE, extent.mode))
        if compression == "gzip":
            self._add(Frame(memoryview(GZIP_HEADER), 0, 0))

    def _end_archive(self) -> None:
        archive = self._archive
        if not archive.name:
            return
        if archive.name != MANIFEST_NAME:
            if log := self._frame_log:
                log.end_frames(self._context)
            log = self._framing.map_log if archive.name == archive_name(MAIN) else None
            for frame in ending(self._method, archive.stored_bytes, log, self._context):
                self._add(frame)
                self.let_go()
            if self._is_gzip:
                self._sink.write([memoryview(gzip_trailer(archive.crc32, archive.tar_bytes))])
        self._sink.close()
