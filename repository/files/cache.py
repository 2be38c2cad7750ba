"""A cache of bounded size, through which threads share what any of them loads."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Generic, TypeVar

ENTRY_BYTES = 256
"""About what an entry takes beside its value, so that many small ones are bounded too."""

Value = TypeVar("Value")


class Cache(Generic[Value]):
    """Keeps the values that were used last. No two threads load the same value at once, and no failure is kept."""

    def __init__(self, most_bytes: int, measure: Callable[[Value], int]) -> None:
        self.held_bytes = 0
        self._most_bytes = most_bytes
        self._measure = measure
        self._values: OrderedDict[Hashable, Value] = OrderedDict()
        self._loading: set[Hashable] = set()
        self._changed = threading.Condition()

    def get(self, key: Hashable, load: Callable[[], Value]) -> Value:
        return self.get_all([key], lambda run: [load()])[0]

    def get_all(self, keys: Sequence[Hashable], load: Callable[[range], Iterable[Value]]) -> list[Value]:
        """The value for each key. `load` gives those for a run of neighbours, by their positions among the keys."""
        found: dict[int, Value] = {}
        while claimed := self._claim(keys, found):
            try:
                for run in _runs(claimed):
                    for position, value in zip(run, load(run), strict=True):
                        found[position] = value
                        self.put(keys[position], value)
            finally:
                with self._changed:
                    self._loading.difference_update(keys[position] for position in claimed)
                    self._changed.notify_all()
        return [found[position] for position in range(len(keys))]

    def put(self, key: Hashable, value: Value) -> None:
        if (size := ENTRY_BYTES + self._measure(value)) > self._most_bytes:
            return
        with self._changed:
            self._drop(key)
            self._values[key] = value
            self.held_bytes += size
            while self.held_bytes > self._most_bytes:
                self._drop(next(iter(self._values)))

    def clear(self) -> None:
        with self._changed:
            self._values.clear()
            self.held_bytes = 0

    def _claim(self, keys: Sequence[Hashable], found: dict[int, Value]) -> list[int]:
        """Add what is held to `found`, and give the positions that this thread is to load, if any are left.

        A thread waits for others only while it has no claim, so no two wait for each other.
        """
        with self._changed:
            while True:
                claimed = []
                for position, key in enumerate(keys):
                    if position in found:
                        continue
                    if key in self._values:
                        self._values.move_to_end(key)
                        found[position] = self._values[key]
                    elif key not in self._loading:
                        self._loading.add(key)
                        claimed.append(position)
                if claimed or len(found) == len(keys):
                    return claimed
                self._changed.wait()

    def _drop(self, key: Hashable) -> None:
        if key in self._values:
            self.held_bytes -= ENTRY_BYTES + self._measure(self._values.pop(key))


def _runs(positions: list[int]) -> Iterator[range]:
    start = positions[0]
    for position, following in zip(positions, [*positions[1:], -1], strict=True):
        if following != position + 1:
            yield range(start, position + 1)
            start = following
