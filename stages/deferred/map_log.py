"""Gathers what a tar backup's map will say, in temporary files, until the base archive ends."""

import heapq
import os
import struct
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, groupby
from typing import NamedTuple

import msgspec

from bbpipe.formats.map.blocks import MapPointer
from bbpipe.formats.map.encoder import Row, TableEncoder
from bbpipe.formats.map.tables import HASH_BYTES
from bbpipe.pgformats.archives import MAIN
from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.incremental import decode_unpadded_header
from bbpipe.pgformats.tar import Kind
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.memory import anonymous_shared_memory
from bbpipe.pipeline.messages import Fact
from bbpipe.stages.deferred.spool import MEMORY_BYTES, large_files_folder

NO_MAP = "this backup has no map, so restoring it will take longer"

_HEAD = struct.Struct("=QqII")
"""Precedes each stretch in a lane's file: its turn, its archive, and the sizes of its members and of its hashes."""
_FRAME = struct.Struct("=II")
_END_OF_ARCHIVE = (0, 0)


class Mapped(Fact, frozen=True):
    """The base archive ends with a map. The target stores the pointer in the backup's record."""

    pointer: MapPointer
    archives: list[int]
    """The archives that it covers, which are those up to the base archive."""
    seed: int | None


class MemberRun(msgspec.Struct, array_like=True):
    """The members that begin in one stretch of an archive."""

    rest_of_detail: bytes = b""
    """More of the incremental file's header that the last member before the stretch has begun."""
    rows: list[Row] = []


class MapBody(NamedTuple):
    size: int
    pieces: Iterable[bytes]
    archives: list[int]
    seed: int | None


class _Stretch(NamedTuple):
    """Where a stretch lies in a lane's file."""

    turn: int
    archive: int
    fd: int
    position: int
    members_bytes: int
    hashes_bytes: int


_decode_run = msgspec.msgpack.Decoder(MemberRun).decode


class MapLog:
    """Make it before the fork, which raises OSError if there is no room.

    Each lane adds its stretches to a file of its own, before it passes on their end. Their turns put them in order. If
    a file cannot be written, the backup goes on, and gets no map.
    """

    def __init__(self, lanes: int, seed: int | None) -> None:
        """Without a seed, the map has no hashes."""
        self.seed = seed
        self._files = [tempfile.TemporaryFile("a+b", 0, dir=large_files_folder()) for _ in range(lanes + 2)]  # noqa: SIM115
        self._frames_fd, self._tables_fd, *self._lane_fds = (file.fileno() for file in self._files)
        self._has_failed = anonymous_shared_memory(1)

    def add_stretch(self, lane: int, turn: int, archive: int, run: MemberRun, hashes: bytes, context: Context) -> None:
        members = msgspec.msgpack.encode(run)
        self._add(
            self._lane_fds[lane], _HEAD.pack(turn, archive, len(members), len(hashes)) + members + hashes, context
        )

    def add_frame(self, stored_bytes: int, tar_bytes: int, context: Context) -> None:
        """Lanes call this and `end_frames` in their turns."""
        self._add(self._frames_fd, _FRAME.pack(stored_bytes, tar_bytes), context)

    def end_frames(self, context: Context) -> None:
        self.add_frame(*_END_OF_ARCHIVE, context)

    def body(self, first_frame_offset: int, context: Context) -> MapBody | None:
        """Make the tables, once the base archive has all its members. Give None if there is to be no map."""
        if self._has_failed[0]:
            return None
        hashes = sum(stretch.hashes_bytes for stretch in self._stretches()) // HASH_BYTES
        encoder = TableEncoder(self.seed, hashes, lambda table: self._add(self._tables_fd, table, context))
        frames = chain.from_iterable(map(_FRAME.iter_unpack, _content(self._frames_fd)))
        for archive, stretches in groupby(self._stretches(), lambda stretch: stretch.archive):
            own_frames = iter(lambda: next(frames, _END_OF_ARCHIVE), _END_OF_ARCHIVE)
            encoder.add_archive(archive, map(_checked, _rows(stretches)), own_frames, first_frame_offset)
        encoder.finish()
        if self._has_failed[0]:
            self._free_space()
            return None
        return MapBody(encoder.body_bytes, self.pieces(), [archive.number for archive in encoder.archives], self.seed)

    def pieces(self) -> Iterator[bytes]:
        """The body, in any process, once `body` has made it."""
        return chain(map(_hashes, self._stretches()), _content(self._tables_fd))

    def _stretches(self) -> Iterator[_Stretch]:
        """The stretches in their order, up to the end of the base archive."""
        is_base = False
        for stretch in heapq.merge(*map(_stretches_in, self._lane_fds), key=lambda stretch: stretch.turn):
            if is_base and stretch.archive != MAIN:
                return
            is_base = stretch.archive == MAIN
            yield stretch

    def _add(self, fd: int, data: bytes, context: Context) -> None:
        try:
            while data and not self._has_failed[0]:
                data = data[os.write(fd, data) :]
        except OSError as error:
            self._has_failed[0] = True
            warn_of_no_room(error, context.warn)
            # The tables are being made from the other files.
            if fd != self._tables_fd:
                self._free_space()

    def _free_space(self) -> None:
        """The manifest may have to wait in the same folder."""
        for file in self._files:
            with suppress(OSError):
                file.truncate(0)


def warn_of_no_room(error: OSError, warn: Callable[[str, str], None]) -> None:
    hint = "set TMPDIR to a folder with room for a thousandth of the cluster; `bbpipe copy` gives a backup a map"
    warn(f"cannot write to {large_files_folder()} ({error.strerror}); {NO_MAP}", hint)


def _stretches_in(fd: int) -> Iterator[_Stretch]:
    position = 0
    while len(head := os.pread(fd, _HEAD.size, position)) == _HEAD.size:
        turn, archive, members_bytes, hashes_bytes = _HEAD.unpack(head)
        yield _Stretch(turn, archive, fd, position + _HEAD.size, members_bytes, hashes_bytes)
        position += _HEAD.size + members_bytes + hashes_bytes


def _hashes(stretch: _Stretch) -> bytes:
    return os.pread(stretch.fd, stretch.hashes_bytes, stretch.position + stretch.members_bytes)


def _rows(stretches: Iterable[_Stretch]) -> Iterator[Row]:
    last: list[Row] = []
    for stretch in stretches:
        run = _decode_run(os.pread(stretch.fd, stretch.members_bytes, stretch.position))
        if run.rest_of_detail:
            last[0].detail += run.rest_of_detail
        rows = last + run.rows
        yield from rows[:-1]
        last = rows[-1:]
    yield from last


def _checked(row: Row) -> Row:
    """A file that only has the name of an incremental file is mapped as any other."""
    if row.detail and row.kind == Kind.FILE.value:
        try:
            decode_unpadded_header(row.detail, row.size)
        except FormatError:
            row.detail = b""
    return row


def _content(fd: int) -> Iterator[bytes]:
    for position in range(0, os.fstat(fd).st_size, MEMORY_BYTES):
        yield os.pread(fd, MEMORY_BYTES, position)
