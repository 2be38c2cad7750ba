"""Follows the writers that share one producer."""

import os
from collections import deque

import msgspec

from bbpipe.contracts.directives import Directive, Extent, Roots
from bbpipe.pgformats.archives import UNKNOWN_SIZE
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import os_failure
from bbpipe.pipeline.memory import ALIGNMENT_BYTES
from bbpipe.pipeline.ring import Inbox, Ring

_decode_receipts = msgspec.msgpack.Decoder(list[list[Directive]]).decode


class Lane:
    """Puts the writers' receipts back into the order in which the producer dealt out its slots."""

    def __init__(self, rings: list[Ring], roots: Roots, context: Context) -> None:
        self._roots = roots
        self._writers = [(ring, Inbox([ring], context), deque[list[Directive]]()) for ring in rings]
        self._turns = deque(slots for _, _, slots in self._writers)
        """The slots that each writer has done ahead of their turn. The writer whose turn it is comes first."""
        self._grown = False

    @property
    def ended(self) -> bool:
        return all(inbox.ended for _, inbox, _ in self._writers)

    @property
    def awaits_writer(self) -> bool:
        """Whether some slots are done, but an earlier one is not."""
        return any(self._turns)

    def collect(self) -> list[Directive]:
        """The directives of the newly written slots, up to the first gap. Each file that they close gets its size."""
        for ring, inbox, slots in self._writers:
            while ring.fill and (slot := inbox.take()):
                slots += _decode_receipts(slot.directives)
                inbox.release(slot)
        directives, turns = [], self._turns
        while turns[0]:
            directives += turns[0].popleft()
            turns.rotate(-1)
        assert not (self.awaits_writer and self.ended), "a writer has left out a slot"
        for directive in directives:
            if type(directive) is Extent:
                if directive.size == UNKNOWN_SIZE:
                    self._grown = True
                elif directive.closes and not directive.is_small:
                    self._settle_size(directive)
        return directives

    def _settle_size(self, extent: Extent) -> None:
        """Cut off the padding of the last write, and whatever was preallocated beyond it."""
        if self._grown or extent.size % ALIGNMENT_BYTES or extent.keep_bytes is not None:
            self._grown = False
            path = os.path.join(self._roots.paths[extent.root], extent.path)
            try:
                if os.stat(path).st_size != extent.size:
                    os.truncate(path, extent.size)
            except OSError as error:
                raise os_failure("set the size of", path, error) from None
