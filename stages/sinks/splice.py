"""The sink that lays archives out as one stream of full slots, to which several lanes may add in turn."""

from collections.abc import Sequence

import msgspec

from bbpipe.contracts.directives import Extent, Milestone, encode_directives
from bbpipe.contracts.news import News, ObjectIsDue
from bbpipe.contracts.sink import FileSink
from bbpipe.pgformats.archives import MAIN, UNKNOWN_SIZE, Entry
from bbpipe.pipeline._native import gather
from bbpipe.pipeline.context import TICK_SECONDS, Context
from bbpipe.pipeline.joint_outbox import JointOutbox, Room
from bbpipe.pipeline.memory import round_up
from bbpipe.pipeline.ring import Ring
from bbpipe.pipeline.sharing import SharedValue


class _OpenArchive(msgspec.Struct):
    path: bytes = b""
    mode: int = 0
    offset: int = 0
    """Where in the archive the open slot starts."""


class Splice:
    """What the sinks of one stream share. Make it before the fork."""

    def __init__(self, rings: Sequence[Ring], *, has_several_lanes: bool) -> None:
        self.outbox = JointOutbox(rings)
        self.slot_bytes = rings[0].slot_bytes
        self.archive = SharedValue(_OpenArchive())
        self.has_several_lanes = has_several_lanes


class SpliceSink(FileSink):
    """Takes files of unknown size. Each slot holds one extent, and is full unless that ends its file or its object.

    So a slot can be written with direct I/O, or be a part of an upload, wherever the pieces in it came from. One lane
    may write on in a file that another has opened. Several lanes must call their sinks in turn, and so that a turn is
    short, `write` then only reserves room: the caller keeps its views until it has called `flush`, outside its turn.
    """

    def __init__(self, splice: Splice, context: Context) -> None:
        self._splice = splice
        self._outbox = splice.outbox
        self._context = context
        self._unfilled: list[tuple[Room, memoryview]] = []
        self._milestone: Milestone | None = None

    def open(self, entry: Entry) -> None:
        self._splice.archive.set(_OpenArchive(entry.path, entry.mode))

    def write(self, pieces: list[memoryview]) -> None:
        if self._splice.has_several_lanes:
            for piece in pieces:
                while piece:
                    room = self._reserve(len(piece))
                    self._unfilled.append((room, piece[: len(room.area)]))
                    piece = piece[len(room.area) :]
            return
        left_bytes = sum(map(len, pieces))
        while left_bytes:
            room = self._reserve(left_bytes)
            _, pieces = gather(room.area, 0, pieces)
            self._outbox.filled(room)
            left_bytes -= len(room.area)

    def flush(self) -> None:
        for room, piece in self._unfilled:
            gather(room.area, 0, [piece])
            self._outbox.filled(room)
        self._unfilled.clear()

    def close(self) -> None:
        self._open_slot()
        length = self._outbox.used_bytes
        padding = self._outbox.reserve(round_up(length) - length)
        padding.area[:] = bytes(len(padding.area))
        self._outbox.filled(padding)
        self._seal(length, closes=True)

    def milestone(self, milestone: Milestone) -> None:
        self._milestone = milestone

    def tell(self, news: News) -> None:
        if isinstance(news, ObjectIsDue):
            self._end_object_here()

    def finish(self) -> None:
        self.flush()
        for _ in self._outbox.rings:
            self._open_slot()
            self._outbox.seal(None)

    def add(self, entry: Entry) -> None:
        raise NotImplementedError

    def _end_object_here(self) -> None:
        self._open_slot()
        self._seal(self._outbox.used_bytes, closes=False)

    def _reserve(self, most_bytes: int) -> Room:
        self._open_slot()
        room = self._outbox.reserve(most_bytes)
        if self._outbox.used_bytes == self._splice.slot_bytes:
            self._seal(self._splice.slot_bytes, closes=False)
        return room

    def _open_slot(self) -> None:
        while not self._outbox.try_open(0):
            # The slot that is awaited may be one in which this lane has room to fill.
            self.flush()
            with self._context.timed(self._context.blocked):
                self._outbox.try_open(TICK_SECONDS)

    def _seal(self, length: int, *, closes: bool) -> None:
        archive = self._splice.archive.get()
        size = archive.offset + length if closes else UNKNOWN_SIZE
        opens = archive.offset == 0
        extent = Extent(MAIN, archive.path, archive.mode, size, None, archive.offset, 0, length, opens, closes)
        self._outbox.seal(encode_directives([extent, self._milestone] if self._milestone else [extent]))
        self._milestone = None
        archive.offset += length
        self._splice.archive.set(archive)
