"""Computes current rates and the time left from the progress events of the last few seconds."""

from collections import deque
from collections.abc import Iterator

from bbpipe.contracts.facts import Step
from bbpipe.pipeline.quantities import format_bytes, format_rate, format_seconds
from bbpipe.runner.report import Progress


def describe_wait(progress: Progress) -> str:
    hint = f" ({progress.phase_hint})" if progress.phase_hint else ""
    return f"{progress.phase}, {format_seconds(progress.phase_seconds)} so far{hint}"


class Pace:
    def __init__(self, window_seconds: float) -> None:
        self._window_seconds = window_seconds
        self._window: deque[Progress] = deque()

    def add(self, progress: Progress) -> None:
        window = self._window
        window.append(progress)
        # Drop the events that are too old for the window, and those from before any data came.
        while len(window) > 2 and (not window[1].bytes or progress.seconds - window[1].seconds >= self._window_seconds):
            window.popleft()

    @property
    def share_done(self) -> float | None:
        """The share of the data that is copied. It stops at 0.99, because the total is only an estimate."""
        now = self._window[-1]
        return min(0.99, now.bytes / now.total_bytes) if now.total_bytes else None

    def describe(self) -> str:
        then, now = self._window[0], self._window[-1]
        if now.phase != Step.COPYING:
            return describe_wait(now)
        rate = (now.bytes - then.bytes) / self._seconds
        text = format_bytes(now.bytes)
        if now.total_bytes:
            text += f" of about {format_bytes(max(now.bytes, now.total_bytes))}"
        text += f", {format_rate(rate)}"
        if now.total_bytes and rate and now.total_bytes > now.bytes:
            text += f", {format_seconds((now.total_bytes - now.bytes) / rate)} left"
        return text

    def stages(self) -> Iterator[tuple[str, float, float]]:
        """Each stage's name, its bytes per second, and the share of the time for which it is busy."""
        for before, after in zip(self._window[0].stages, self._window[-1].stages, strict=True):
            busy_share = min(1.0, max(0.0, (after.busy_seconds - before.busy_seconds) / self._seconds))
            yield after.name, (after.bytes - before.bytes) / self._seconds, busy_share

    @property
    def _seconds(self) -> float:
        return max(1e-3, self._window[-1].seconds - self._window[0].seconds)
