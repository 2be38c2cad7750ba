"""Rings of aligned slots in shared memory, each with one producer and one consumer.

A slot has a data area and a directive area. The producer owns it from `acquire` to `publish`, and the consumer
from `take` to `release`. An `Outbox` deals slots to its rings in strict rotation, and an `Inbox` collects them
in the same order. So where parallel stages sit between the two, each must publish one slot for every slot that it
takes, or the order is lost.
"""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from bbpipe.pipeline.context import TICK_SECONDS, Context
from bbpipe.pipeline.memory import Semaphore, anonymous_shared_memory, round_up, shared_memory

PAUSE_SECONDS = 0.05
"""An inbox that stays empty for this long counts as paused, and `Inbox.slots` calls `on_pause`."""

_PUBLISHED, _RELEASED, _RING_WORDS = range(3)
_DATA_BYTES, _DIRECTIVE_BYTES, _SLOT_WORDS = range(3)
_END = -1
_WORD_BYTES = 8


class Slot:
    __slots__ = ("_sizes", "area", "directive_area", "held", "ring")

    def __init__(self, ring: "Ring", sizes: memoryview, area: memoryview, directive_area: memoryview) -> None:
        self.ring = ring
        self._sizes = sizes
        self.area = area
        self.directive_area = directive_area
        self.held = False

    @property
    def data(self) -> memoryview:
        """The part of the data area that the producer filled."""
        return self.area[: self._sizes[_DATA_BYTES]]

    @property
    def directives(self) -> memoryview:
        return self.directive_area[: self._sizes[_DIRECTIVE_BYTES]]

    def describe(self, data_bytes: int, directives: bytes | bytearray | memoryview) -> None:
        """Say what the slot holds, before it is published."""
        self.directive_area[: len(directives)] = directives
        self._sizes[_DATA_BYTES] = data_bytes
        self._sizes[_DIRECTIVE_BYTES] = len(directives)

    def describe_end(self) -> None:
        self.describe(_END, b"")


class Ring:
    def __init__(
        self, name: str, slots: int, slot_bytes: int, directive_bytes: int = 0, *, in_shm: bool = True
    ) -> None:
        """A ring that is not `in_shm` takes no room in /dev/shm, and gets its memory only as it is used."""
        self.name = name
        self.slot_bytes = round_up(slot_bytes)
        header_bytes = round_up((_RING_WORDS + slots * _SLOT_WORDS) * _WORD_BYTES)
        directive_bytes = round_up(directive_bytes)
        self.memory_bytes = header_bytes + slots * (self.slot_bytes + directive_bytes)
        # The data areas come first, where they line up with huge pages.
        memory = (shared_memory if in_shm else anonymous_shared_memory)(self.memory_bytes)
        self.counts = memory[-header_bytes:].cast("q")
        self.slots = []
        for index in range(slots):
            area = memory[index * self.slot_bytes :][: self.slot_bytes]
            directive_area = memory[slots * self.slot_bytes + index * directive_bytes :][:directive_bytes]
            sizes = self.counts[_RING_WORDS + index * _SLOT_WORDS :][:_SLOT_WORDS]
            self.slots.append(Slot(self, sizes, area, directive_area))
        self.free = Semaphore(slots)
        self.filled = Semaphore(0)

    @property
    def fill(self) -> float:
        """The share of the slots that are published and not yet released."""
        released = self.counts[_RELEASED]
        return min(1.0, (self.counts[_PUBLISHED] - released) / len(self.slots))

    def publish_next(self) -> None:
        self.counts[_PUBLISHED] += 1
        self.filled.release()


class Outbox:
    """The producer's end of one or more rings."""

    def __init__(self, rings: Sequence[Ring], context: Context) -> None:
        self._rings = deque(rings)
        self._context = context
        self._slot: Slot | None = None

    def try_acquire(self, timeout_seconds: float = 0) -> Slot | None:
        """The next free slot, or None if none is free in time. Each call gives the same slot until it is published."""
        ring = self._rings[0]
        if self._slot is None and ring.free.acquire(timeout_seconds):
            self._slot = ring.slots[ring.counts[_PUBLISHED] % len(ring.slots)]
        return self._slot

    def acquire(self) -> Slot:
        self._context.check()
        slot = self.try_acquire()
        while slot is None:
            since = time.monotonic()
            slot = self.try_acquire(TICK_SECONDS)
            self._context.blocked(time.monotonic() - since)
        return slot

    def publish(self, data_bytes: int, directives: bytes | bytearray | memoryview = b"") -> None:
        slot = self._slot or self.acquire()
        slot.describe(data_bytes, directives)
        slot.ring.publish_next()
        self._slot = None
        self._rings.rotate(-1)

    def await_release(self) -> None:
        """Wait until the consumer has released the slot that was published last.

        This keeps the consumer of another ring from working on a later slot first.
        """
        ring = self._rings[-1]
        # Slots come back oldest first, so the last one is back just when all of them can be acquired.
        for _ in ring.slots:
            has_slot = False
            while not has_slot:
                with self._context.timed(self._context.blocked):
                    has_slot = ring.free.acquire(TICK_SECONDS)
        for _ in ring.slots:
            ring.free.release()

    def close(self) -> None:
        """Tell every consumer that nothing more will come. Only a stage that has succeeded does this."""
        for _ in range(len(self._rings)):
            self.publish(_END)


class Inbox:
    """The consumer's end of one or more rings."""

    def __init__(self, rings: Sequence[Ring], context: Context) -> None:
        self._rings = deque(rings)
        self._context = context
        self._taken = dict.fromkeys(rings, 0)
        self.ended = False

    def take(self, timeout_seconds: float = 0) -> Slot | None:
        """The next slot, or None if none came in time or the producer has closed (see `ended`)."""
        self._context.check()
        ring = self._rings[0]
        if self.ended or not self._wait(ring, timeout_seconds):
            return None
        slot = ring.slots[self._taken[ring] % len(ring.slots)]
        if slot._sizes[_DATA_BYTES] == _END:
            self.ended = True
            return None
        # Mark the slot as held before counting it as taken, since another thread may be in `release`.
        slot.held = True
        self._taken[ring] += 1
        self._rings.rotate(-1)
        return slot

    def release(self, slot: Slot) -> None:
        """Give a slot back, in any order. The producer gets it once all older ones are back too."""
        slot.held = False
        ring = slot.ring
        while (oldest := ring.counts[_RELEASED]) < self._taken[ring]:
            if ring.slots[oldest % len(ring.slots)].held:
                break
            ring.counts[_RELEASED] += 1
            ring.free.release()

    def slots(self, on_pause: Callable[[], None] | None = None) -> Iterator[Slot]:
        """Yield every slot in turn, and release each when the loop moves on."""
        while not self.ended:
            if slot := self.take(PAUSE_SECONDS):
                yield slot
                self.release(slot)
            elif on_pause and not self.ended:
                on_pause()

    def _wait(self, ring: Ring, timeout_seconds: float) -> bool:
        since = time.monotonic()
        arrived = ring.filled.acquire(timeout_seconds)
        if timeout_seconds:
            self._context.starved(time.monotonic() - since)
        return arrived
