"""The stage that writes files from ring memory."""

from collections import deque
from dataclasses import dataclass
from typing import Literal

import msgspec

from bbpipe.contracts.directives import Cut, Directory, Extent, Milestone, Removal, Roots, decode_directives
from bbpipe.pipeline.context import TICK_SECONDS, Context
from bbpipe.pipeline.engines import Engine, EngineChoice, Transfer, open_engine
from bbpipe.pipeline.ledger import Ledger
from bbpipe.pipeline.memory import round_up
from bbpipe.pipeline.ring import Inbox, Ring, Slot
from bbpipe.pipeline.stage import Stage
from bbpipe.stages.targets.write.receipts import GATHER_SECONDS, Receipts
from bbpipe.stages.targets.write.tree import OpenFile, Tree

REAP_SECONDS = 0.002
"""A wait for completions cannot also wait for the ring, so it is kept short."""


class _Held(msgspec.Struct):
    """A slot that cannot be released until its writes are complete."""

    slot: Slot
    writes: int = 1
    """The slot's writes in flight, and one more until all have been started."""
    cached_bytes: int = 0
    has_milestone: bool = False


@dataclass(kw_only=True)
class Write(Stage):
    """Takes slots of extents, and holds each until its writes are complete. Its directives then go to `done`."""

    ring: Ring
    done: Ring
    ledger: Ledger
    engine: EngineChoice
    direct: Literal["auto", "on", "off"]
    queue_depth: int

    def prepare(self, context: Context) -> None:
        self._engine: Engine[tuple[_Held, OpenFile]] = open_engine(self.engine, self.queue_depth, context.notice)

    def run(self, context: Context) -> None:
        self._context = context
        self._inbox, self._receipts = Inbox([self.ring], context), Receipts(self.done, self.ring.slot_bytes, context)
        self._held: deque[_Held] = deque()
        self._tree = Tree(context.wait(Roots), self.ledger, self.direct, self._engine.name, context, self._idle)
        try:
            while not self._inbox.ended or self._held:
                if slot := self._inbox.take(self._patience_seconds()):
                    self._start(slot)
                    self._reap(0)
                elif self._held:
                    self._idle()
                else:
                    self._receipts.pass_on()
        except Exception as error:
            context.fail(error)
            return
        finally:
            self._engine.abandon()
        self._receipts.close()

    def _patience_seconds(self) -> float:
        if self._held:
            return 0
        return TICK_SECONDS if self._receipts.is_empty else GATHER_SECONDS

    def _start(self, slot: Slot) -> None:
        held = _Held(slot)
        self._held.append(held)
        area, tree, count = slot.area, self._tree, 0
        for directive in decode_directives(slot.directives):
            if type(directive) is Extent:
                count += directive.length
                if directive.is_small:
                    tree.put_small(directive, area[directive.start : directive.start + directive.length])
                    held.cached_bytes += directive.length
                else:
                    self._start_write(directive, held)
            elif type(directive) is Directory:
                tree.make_directory(directive)
            elif type(directive) is Removal:
                tree.remove(directive)
            elif type(directive) is Cut:
                tree.cut(directive)
            elif type(directive) is Milestone:
                held.has_milestone = True
        held.writes -= 1
        self._context.meter.add_bytes(count)

    def _start_write(self, extent: Extent, held: _Held) -> None:
        while self._engine.pending >= self._engine.depth:
            self._wait(for_disk=True)
        file = self._tree.file_for(extent)
        if extent.length:
            view = held.slot.area[extent.start : extent.start + round_up(extent.length)]
            self._engine.start(Transfer(True, file.fd, view, extent.offset, (held, file)))
            held.writes += 1
            file.users += 1
            if self._tree.is_buffered(file):
                held.cached_bytes += extent.length
        if extent.closes:
            self._tree.leave_file()

    def _idle(self) -> None:
        self._wait(for_disk=self._inbox.ended or 2 * len(self._held) > len(self.ring.slots))

    def _wait(self, *, for_disk: bool) -> None:
        account = self._context.blocked if for_disk else self._context.starved
        with self._context.timed(account):
            self._reap(REAP_SECONDS)

    def _reap(self, timeout_seconds: float) -> None:
        """Take the writes that are complete, and release the slots that are done, in their order."""
        ready = self._held and not self._held[0].writes
        for transfer in self._engine.reap(0 if ready and not self._engine.pending else timeout_seconds):
            held, file = transfer.tag
            self._tree.end_write(file, transfer.error)
            held.writes -= 1
        while self._held and not (held := self._held[0]).writes:
            patience_seconds = 0 if self._engine.pending else timeout_seconds
            if not self._receipts.add(held.slot.directives, held.cached_bytes, held.has_milestone, patience_seconds):
                break
            self._inbox.release(self._held.popleft().slot)
        self._receipts.pass_on()
