"""The filter that packs files into tar archives, which it gives onward as files of unknown size."""

import os
import time

from msgspec.structs import replace

from bbpipe.contracts.directives import Turn, TurnEnds
from bbpipe.contracts.facts import BackupStarted
from bbpipe.contracts.sink import FileSink, Filter
from bbpipe.formats.map.tables import member_bytes
from bbpipe.pgformats.archives import MAIN, MANIFEST, STORED, UNKNOWN_SIZE, Entry, archive_name
from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.relations import PAGE_BYTES, is_incremental
from bbpipe.pgformats.tar import TERMINATOR, Kind, make_header, padding_bytes, resized_header
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import RunError
from bbpipe.stages.deferred.ending import ending
from bbpipe.stages.deferred.map_log import MapLog

LARGE_FILE_BYTES = 4 << 20
"""A file of this size has frames of its own, so that they start at its pages."""
PATCH_FRAME_BYTES = 256 << 10
"""Incremental files have small frames, since a chain's reader holds one of each backup, and needs few of its pages."""

_PADDING = memoryview(TERMINATOR)


class Pack(Filter):
    """Gives each file a tar header and padding, and writes it into the archive that its entry names.

    If it `is_framed`, a `Compress` stage follows, which ends each archive. Closing the archive then ends only a frame,
    as is done at the end of each turn. Otherwise the tar is stored as it is, and the map in `map_log` is added here.
    """

    def __init__(self, onward: FileSink, context: Context, *, is_framed: bool, map_log: MapLog | None = None) -> None:
        super().__init__(onward, context)
        self._is_framed = is_framed
        self._map_log = map_log
        self._archive: int | None = None
        self._tar_bytes = self._mode = 0
        self._member: Entry | None = None
        self._patch_offset: int | None = None
        """How far the open file has come, if it is an incremental one that is cut into frames."""
        self._unframed_bytes = 0
        """How much of such files has come since a frame was last ended for them."""

    def add(self, entry: Entry) -> None:
        self._put_header(entry)

    def open(self, entry: Entry) -> None:
        if entry.archive in (MANIFEST, STORED):
            self._end_archive()
            self.onward.open(replace(entry, archive=MAIN, size=UNKNOWN_SIZE))
            return
        if entry.part and entry.part.start:
            self._enter(entry.archive)
        else:
            self._put_header(entry)
        self._member = entry
        if self._is_framed and is_incremental(entry.manifest_path):
            self._patch_offset = entry.part.start if entry.part else 0

    def write(self, pieces: list[memoryview]) -> None:
        if self._patch_offset is None:
            self.onward.write(pieces)
            return
        for view in pieces:
            while view:
                if self._unframed_bytes >= PATCH_FRAME_BYTES and not self._patch_offset % PAGE_BYTES:
                    self._end_frame()
                count = max(0, PATCH_FRAME_BYTES - self._unframed_bytes)
                count = min(len(view), count + -(self._patch_offset + count) % PAGE_BYTES)
                self.onward.write([view[:count]])
                view = view[count:]
                self._patch_offset += count
                self._unframed_bytes += count

    def close(self) -> None:
        member, self._member, self._patch_offset = self._member, None, None
        if not member:
            self.onward.close()
        elif not member.part or member.part.stop == member.size:
            self.onward.write([_PADDING[: padding_bytes(member.size)]])

    def turn(self, turn: Turn) -> None:
        if isinstance(turn, TurnEnds):
            self._end_archive()
        self.onward.turn(turn)

    def pause(self) -> None:
        # Small frames compress badly.
        if not self._is_framed:
            self.onward.pause()

    def finish(self) -> None:
        self._end_archive()
        self.onward.finish()

    def _put_header(self, entry: Entry) -> None:
        self._enter(entry.archive)
        self.onward.write([memoryview(entry.header or _header_for(entry))])
        self._tar_bytes += member_bytes(entry.size)
        if self._is_framed and entry.size >= LARGE_FILE_BYTES and not entry.part:
            self.onward.close()
            self.onward.pause()
            self._open_archive(entry.archive)

    def _end_frame(self) -> None:
        assert self._archive is not None
        self.onward.close()
        self._open_archive(self._archive)

    def _enter(self, archive: int) -> None:
        if archive != self._archive:
            self._end_archive()
            self._open_archive(archive)

    def _open_archive(self, archive: int) -> None:
        self._mode = self._mode or self.context.wait(BackupStarted).directory_mode & 0o666
        self.onward.open(Entry(MAIN, Kind.FILE, archive_name(archive), UNKNOWN_SIZE, self._mode))
        self._archive, self._tar_bytes, self._unframed_bytes = archive, 0, 0

    def _end_archive(self) -> None:
        if self._archive is not None:
            if not self._is_framed:
                log = self._map_log if self._archive == MAIN else None
                for frame in ending(None, self._tar_bytes, log, self.context):
                    self.onward.write([frame.stored])
            self.onward.close()
            self._archive = None


def _header_for(entry: Entry) -> bytes:
    owner = {"uid": os.geteuid(), "gid": os.getegid(), "mtime": max(0, int(entry.modified_seconds or time.time()))}
    try:
        return make_header(entry.kind, entry.path, entry.size, entry.mode, link_target=entry.link_target, **owner)
    except FormatError as error:
        raise RunError(str(error), "rename it, or use a directory target") from None


def resized(entry: Entry, size: int) -> Entry:
    return replace(entry, size=size, header=entry.header and resized_header(entry.header, size))
