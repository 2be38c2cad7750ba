"""The stage that compresses a lane's share of the archives, on several threads, and puts it in its place."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import NamedTuple

from bbpipe.contracts.directives import Directive, Extent, Milestone, TurnBegins, TurnEnds, decode_directives
from bbpipe.formats.compression import Frame, make_frame
from bbpipe.formats.frames import Method
from bbpipe.pgformats.archives import MANIFEST_NAME
from bbpipe.pipeline.context import TICK_SECONDS, Context
from bbpipe.pipeline.ring import Inbox, Ring, Slot
from bbpipe.pipeline.stage import Stage
from bbpipe.stages.sinks.chain import Chain
from bbpipe.stages.transforms.framing import Framer, Framing

TURN_SECONDS = 0.005
"""A wait for the lane's turn cannot also wait for the ring, so it is kept short."""


class _WaitingFrame(NamedTuple):
    """A slot that cannot be released until its frames are made and passed on."""

    slot: Slot
    directives: list[Directive]
    frames: Future[list[Frame]]


@dataclass(kw_only=True)
class Compress(Stage):
    """Takes what `Pack` made. Each extent becomes one frame, or without a method, goes on as it is.

    A lane that is alone takes no turns. Of several lanes, the one that gets the last turn never passes it on, and
    finishes the archives.
    """

    ring: Ring
    method: Method | None
    threads: int
    framing: Framing
    lane: int
    """Which of the framing's lanes this is, counted from 0."""
    sink: Chain

    def run(self, context: Context) -> None:
        self._context = context
        self._inbox = Inbox([self.ring], context)
        # The compression libraries release the GIL.
        self._pool = ThreadPoolExecutor(self.threads, "compress")
        self._held: deque[_WaitingFrame] = deque()
        self._framer = Framer(self.framing, self.lane, self.method, self.sink.build(context), context)
        while not self._inbox.ended or self._held:
            self._take_slots()
            if not self._held:
                self._framer.pause()
            elif wait([self._held[0].frames], TICK_SECONDS).done:
                slot, directives, frames = self._held[0]
                self._give(directives, frames.result())
                context.meter.add_bytes(len(slot.data))
                self._inbox.release(slot)
                self._held.popleft()
        self._framer.finish()

    def _take_slots(self) -> None:
        while slot := self._inbox.take(0 if self._held else TICK_SECONDS):
            directives = decode_directives(slot.directives)
            self._held.append(_WaitingFrame(slot, directives, self._start_frames(slot, directives)))

    def _start_frames(self, slot: Slot, directives: list[Directive]) -> Future[list[Frame]]:
        def frames() -> list[Frame]:
            return [
                make_frame(None if each.path == MANIFEST_NAME else self.method, slot.area[each.start :][: each.length])
                for each in directives
                if isinstance(each, Extent)
            ]

        if self.method:
            return self._pool.submit(frames)
        ready: Future[list[Frame]] = Future()
        ready.set_result(frames())
        return ready

    def _give(self, directives: list[Directive], frames: list[Frame]) -> None:
        framer, unused = self._framer, iter(frames)
        for directive in directives:
            match directive:
                case Extent():
                    framer.take(directive, next(unused))
                case Milestone():
                    framer.milestone(directive)
                case TurnBegins():
                    self._await_turn(directive)
                case TurnEnds():
                    framer.end_turn()
        framer.let_go()

    def _await_turn(self, turn: TurnBegins) -> None:
        while True:
            with self._context.timed(self._context.starved):
                if self._framer.try_turn(turn, TURN_SECONDS):
                    return
            self._take_slots()
