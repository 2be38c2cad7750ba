"""Counters in shared memory. Each stage adds to its own, and the supervisor reads them without any message."""

import time

import msgspec

from bbpipe.pipeline.memory import shared_memory

_BYTES, _SOURCE_BYTES, _PAYLOAD_BYTES, _STARVED, _BLOCKED, _STARTED, _STOPPED, _WORDS = range(8)


class StageSample(msgspec.Struct, frozen=True):
    """A stage's totals so far. It is starved while it waits for input, and blocked while it waits for output."""

    name: str
    bytes: int
    busy_seconds: float
    starved_seconds: float
    blocked_seconds: float


class RingSample(msgspec.Struct, frozen=True):
    name: str
    fill: float


class Sample(msgspec.Struct, frozen=True):
    clock_seconds: float
    """When the sample was taken, on the host's monotonic clock."""
    source_bytes: int
    payload_bytes: int
    stages: list[StageSample]
    rings: list[RingSample]


class Meter:
    def __init__(self) -> None:
        self._words = shared_memory(_WORDS * 8).cast("d")

    def start(self) -> None:
        self._words[_STARVED] = self._words[_BLOCKED] = 0
        self._words[_STARTED] = time.monotonic()

    def stop(self) -> None:
        self._words[_STOPPED] = self._words[_STOPPED] or time.monotonic()

    def add_bytes(self, count: int) -> None:
        """Count bytes that passed through this stage."""
        self._words[_BYTES] += count

    def add_source_bytes(self, count: int) -> None:
        """Count bytes read from the job's source. All stages' counts are summed, so only one may count a given byte."""
        self._words[_SOURCE_BYTES] += count

    def add_payload_bytes(self, count: int) -> None:
        """Count bytes of the files that the job copies or checks. Only one stage may count a given byte."""
        self._words[_PAYLOAD_BYTES] += count

    def add_starved(self, seconds: float) -> None:
        self._words[_STARVED] += seconds

    def add_blocked(self, seconds: float) -> None:
        self._words[_BLOCKED] += seconds

    @property
    def source_bytes(self) -> int:
        return int(self._words[_SOURCE_BYTES])

    @property
    def payload_bytes(self) -> int:
        return int(self._words[_PAYLOAD_BYTES])

    def sample(self, name: str) -> StageSample:
        words = self._words
        if not words[_STARTED]:
            return StageSample(name, 0, 0.0, 0.0, 0.0)
        starved, blocked = words[_STARVED], words[_BLOCKED]
        elapsed = (words[_STOPPED] or time.monotonic()) - words[_STARTED]
        return StageSample(name, int(words[_BYTES]), max(0.0, elapsed - starved - blocked), starved, blocked)
