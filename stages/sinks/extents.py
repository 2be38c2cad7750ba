"""The sink that lays files out in the slots of extents rings."""

from collections.abc import Sequence

from bbpipe.contracts.directives import (
    DIRECTIVE_BYTES,
    SMALL_FILE_BYTES,
    Cut,
    Directive,
    Directory,
    Extent,
    Milestone,
    Removal,
    Turn,
    TurnEnds,
    encode_directives,
)
from bbpipe.contracts.facts import delivered_token
from bbpipe.contracts.sink import FileSink, PiecesToSum
from bbpipe.pgformats.archives import UNKNOWN_SIZE, Entry
from bbpipe.pgformats.tar import Kind
from bbpipe.pipeline._native import gather, gather_crc32c
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.memory import ALIGNMENT_BYTES, round_up
from bbpipe.pipeline.ring import Outbox, Ring

_DIRECTIVE_OVERHEAD_BYTES = 64
_SPARE_BYTES = 256
"""Room in the directive area that is kept free for a milestone which comes while a file is open."""
_NO_AREA = memoryview(bytearray())


class ExtentSink(FileSink):
    """Copies each byte once, to where a direct write can take it. An entry's archive is its root."""

    def __init__(self, rings: Sequence[Ring], context: Context) -> None:
        self._context = context
        self._outbox = Outbox(rings, context)
        self._slot_bytes = rings[0].slot_bytes
        self._area = _NO_AREA
        self._used = 0
        self._directives: list[Directive] = []
        self._directive_bytes = 0
        self._extent: Extent | None = None
        self._ends_file = True
        self._milestones_in_file: list[tuple[int, Milestone]] = []
        """The milestones that wait for the bytes before them, each with its offset in the open file."""
        self._flushes = 0
        self._has_several_consumers = len(rings) > 1
        self._changed: set[tuple[int, bytes]] = set()
        """The files that the present slot removes or cuts, and to which a later slot may still write."""

    def add(self, entry: Entry) -> None:
        assert entry.kind is Kind.DIRECTORY, "links are the finisher's to make"
        self._append(Directory(entry.archive, entry.path, entry.mode), len(entry.path))

    def open(self, entry: Entry) -> None:
        size, part = entry.size, entry.part
        offset, length = (part.start, len(part)) if part else (0, size)
        self._ends_file = offset + length == size
        is_small = 0 <= size < SMALL_FILE_BYTES and entry.keep_bytes is None
        start = self._used if is_small else round_up(self._used)
        # A small file is written in one piece. A large one starts a slot, so that its writes are whole stripes.
        wanted_bytes = length if size >= 0 and entry.keep_bytes is None else ALIGNMENT_BYTES
        if start + wanted_bytes > self._slot_bytes:
            self._publish()
        self._begin(
            Extent(entry.archive, entry.path, entry.mode, size, entry.keep_bytes, offset, 0, opens=not offset),
            aligned=not is_small,
        )

    def write(self, pieces: list[memoryview]) -> None:
        if gather_crc32c is not None and type(pieces) is PiecesToSum:
            self._used, rest, crc = gather_crc32c(self._area, self._used, pieces, pieces.crc_before)
            while rest:
                self._go_on_in_next_slot()
                self._used, rest, crc = gather_crc32c(self._area, self._used, rest, crc)
            pieces.crc_after = crc
            return
        self._used, rest = gather(self._area, self._used, pieces)
        while rest:
            self._go_on_in_next_slot()
            self._used, rest = gather(self._area, self._used, rest)

    def seek(self, offset: int) -> None:
        extent = self._end_extent()
        if extent.length:
            self._begin(_continuation(extent, offset), aligned=True)
        else:
            extent.offset, self._extent = offset, extent

    def close(self) -> None:
        extent = self._end_extent()
        extent.closes = self._ends_file
        if self._changed:
            self._changed.discard((extent.root, extent.path))
        if extent.size == UNKNOWN_SIZE:
            extent.size = extent.offset + extent.length
        if not extent.is_small and (padded := round_up(self._used)) > self._used:
            self._area[self._used : padded] = bytes(padded - self._used)
            self._used = padded
        self._pass_milestones(extent.size)

    def remove(self, entry: Entry) -> None:
        self._change(Removal(entry.archive, entry.path, entry.kind is Kind.DIRECTORY))

    def cut(self, entry: Entry) -> None:
        self._change(Cut(entry.archive, entry.path, entry.size))

    def flush(self) -> None:
        context = self._context
        self._flushes += 1
        self.milestone(Milestone(context.name, self._flushes))
        context.wait_until(lambda: delivered_token(context.name, context) == self._flushes)

    def milestone(self, milestone: Milestone) -> None:
        if (extent := self._extent) and extent.size == UNKNOWN_SIZE:
            self._milestones_in_file.append((extent.offset + self._used - extent.start, milestone))
        elif extent:
            # The milestone covers only the files before the open one, so it goes ahead of that file's directive.
            self._directives.insert(-1, milestone)
            self._directive_bytes += _DIRECTIVE_OVERHEAD_BYTES
            self.pause()
        else:
            self._append(milestone, len(milestone.stage))
            self._publish()

    def turn(self, turn: Turn) -> None:
        self._append(turn, 0)
        if isinstance(turn, TurnEnds):
            self._publish()

    def pause(self) -> None:
        """Publish what can be written now. The open file's last partial page, or all of a small file, moves on.

        Those bytes start the next slot, since a direct write takes whole pages and a small file is written in one
        piece.
        """
        extent = self._extent
        if extent is None:
            self._publish()
            return
        held_bytes = self._used - extent.start
        is_small = 0 <= extent.size < SMALL_FILE_BYTES and extent.keep_bytes is None
        rest_bytes = held_bytes if is_small else held_bytes % ALIGNMENT_BYTES
        if rest_bytes == held_bytes and len(self._directives) == 1:
            return
        rest = bytes(self._area[self._used - rest_bytes : self._used])
        self._used -= rest_bytes
        if rest_bytes < held_bytes:
            self._go_on_in_next_slot()
        else:
            self._directives.pop()
            self._publish()
            self._begin(extent, aligned=True)
        self.write([memoryview(rest)])

    def finish(self) -> None:
        self._publish()
        self._outbox.close()

    def _change(self, directive: Removal | Cut) -> None:
        self._append(directive, len(directive.path))
        if self._has_several_consumers:
            self._changed.add((directive.root, directive.path))

    def _begin(self, extent: Extent, *, aligned: bool) -> None:
        if aligned and round_up(self._used) == self._slot_bytes:
            self._publish()
        self._append(extent, len(extent.path))
        self._area = self._area or self._outbox.acquire().area
        extent.start = self._used = round_up(self._used) if aligned else self._used
        self._extent = extent

    def _end_extent(self) -> Extent:
        extent, self._extent = self._extent, None
        assert extent is not None
        extent.length = self._used - extent.start
        return extent

    def _go_on_in_next_slot(self) -> None:
        extent = self._end_extent()
        self._pass_milestones(extent.offset + extent.length)
        self._publish()
        self._begin(_continuation(extent, extent.offset + extent.length), aligned=True)

    def _pass_milestones(self, offset: int) -> None:
        """Append the milestones that came inside a file of unknown size, up to this offset in that file."""
        while self._milestones_in_file and self._milestones_in_file[0][0] <= offset:
            _, milestone = self._milestones_in_file.pop(0)
            self._append(milestone, len(milestone.stage))

    def _append(self, directive: Directive, name_bytes: int) -> None:
        if self._directive_bytes + name_bytes + _DIRECTIVE_OVERHEAD_BYTES > DIRECTIVE_BYTES - _SPARE_BYTES:
            self._publish()
        self._directives.append(directive)
        self._directive_bytes += name_bytes + _DIRECTIVE_OVERHEAD_BYTES

    def _publish(self) -> None:
        if self._directives:
            self._outbox.publish(self._used, encode_directives(self._directives))
            self._area, self._used, self._directives, self._directive_bytes = _NO_AREA, 0, [], 0
        if self._changed:
            # Another writer would otherwise put the file's next extent into the old file, or ahead of the cut.
            self._outbox.await_release()
            self._changed.clear()


def _continuation(extent: Extent, offset: int) -> Extent:
    return Extent(extent.root, extent.path, extent.mode, extent.size, extent.keep_bytes, offset, 0)
