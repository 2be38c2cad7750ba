"""The producer's end of rings that several processes fill together."""

from collections.abc import Sequence

import msgspec

from bbpipe.pipeline.memory import SharedLock, anonymous_shared_memory
from bbpipe.pipeline.ring import Ring, Slot

_SEALED, _OPENED, _PUBLISHED, _USED_BYTES, _WORDS = range(5)
"""The shared words: how many slots were sealed, opened and published so far, and how full the open slot is."""


class Room(msgspec.Struct, gc=False):
    """A part of a slot that one process has reserved."""

    slot_number: int
    area: memoryview


class JointOutbox:
    """Deals slots to the rings in rotation, as an `Outbox` does. Make it before the fork.

    The processes take turns to open slots, reserve room in them and seal them, which touches no data. Each fills its
    room afterwards, side by side with the others. A slot is published once it is sealed and all its room is filled,
    and never ahead of an earlier one.
    """

    def __init__(self, rings: Sequence[Ring]) -> None:
        self.rings = rings
        self._lock = SharedLock()
        self._words = anonymous_shared_memory(8 * _WORDS).cast("q")
        self._holds = anonymous_shared_memory(8 * len(rings) * len(rings[0].slots)).cast("q")
        """For each slot, the number of its rooms that are not filled yet, plus one until the slot is sealed."""

    @property
    def used_bytes(self) -> int:
        """How much of the open slot is reserved."""
        return self._words[_USED_BYTES]

    def try_open(self, timeout_seconds: float) -> bool:
        """Open a slot, unless one is open already. Return False if none became free in time."""
        number = self._words[_SEALED]
        if self._words[_OPENED] == number:
            if not self._slot(number).ring.free.acquire(timeout_seconds):
                return False
            with self._lock:
                self._holds[number % len(self._holds)] = 1
                self._words[_OPENED] += 1
        return True

    def reserve(self, most_bytes: int) -> Room:
        """Take `most_bytes` of the open slot, or all that it has left."""
        number, used_bytes = self._words[_SEALED], self._words[_USED_BYTES]
        area = self._slot(number).area[used_bytes : used_bytes + most_bytes]
        self._words[_USED_BYTES] += len(area)
        with self._lock:
            self._holds[number % len(self._holds)] += 1
        return Room(number, area)

    def filled(self, room: Room) -> None:
        self._let_go(room.slot_number)

    def seal(self, directives: bytes | None) -> None:
        """End the open slot. Without directives, it tells its consumer that nothing more will come."""
        number = self._words[_SEALED]
        if directives is None:
            self._slot(number).describe_end()
        else:
            self._slot(number).describe(self.used_bytes, directives)
        self._words[_SEALED], self._words[_USED_BYTES] = number + 1, 0
        self._let_go(number)

    def _let_go(self, number: int) -> None:
        words, holds = self._words, self._holds
        with self._lock:
            holds[number % len(holds)] -= 1
            while (oldest := words[_PUBLISHED]) < words[_OPENED] and not holds[oldest % len(holds)]:
                self._slot(oldest).ring.publish_next()
                words[_PUBLISHED] += 1

    def _slot(self, number: int) -> Slot:
        lap, index = divmod(number, len(self.rings))
        slots = self.rings[index].slots
        return slots[lap % len(slots)]
