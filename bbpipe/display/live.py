"""The display for a terminal: a progress bar, and a row for each stage.

It redraws itself with a few escape sequences rather than with a widget library. Loading such a library and laying out
its widgets costs more CPU than a clone's writer spends on a gigabyte.
"""

import os

from bbpipe.display.base import Display, printable, write_stderr
from bbpipe.display.pace import Pace
from bbpipe.pipeline.quantities import format_rate
from bbpipe.runner.report import Progress

WINDOW_SECONDS = 3
_UP_AND_CLEAR = "\x1b[{}F\x1b[J"


class LiveDisplay(Display):
    def __init__(self, *, verbose: bool) -> None:
        super().__init__(verbose=verbose)
        self._pace = Pace(WINDOW_SECONDS)
        self._drawn_lines = 0

    def show_progress(self, progress: Progress) -> None:
        self._pace.add(progress)
        columns, rows = _terminal_size()
        share = self._pace.share_done
        bar = "" if share is None else f"{_gauge(share, 16)}  "
        headline = printable(bar + self._pace.describe())
        lines = [headline[start : start + columns - 1] for start in range(0, len(headline), columns - 1)]
        if progress.bytes:
            lines.append(f"  {'stage':<14}{'rate':>10}  {'busy':<17}input ring")
            fills = {ring.name: ring.fill for ring in progress.rings}
            # The finish stage is fed by one "-done" ring for each writer. Show the fullest of them.
            fills["finish"] = max((fill for name, fill in fills.items() if name.endswith("-done")), default=0)
            for name, rate, busy_share in self._pace.stages():
                ring = _gauge(fills[name], 10) if name in fills else ""
                lines.append(f"  {name:<14}{format_rate(rate):>10}  {_gauge(busy_share, 10)}  {ring}")
        self._draw([line[: columns - 1] for line in lines[: rows - 1]])

    def say(self, text: str) -> None:
        self._draw([])
        super().say(text)

    def close(self) -> None:
        self._draw([])

    def _draw(self, lines: list[str]) -> None:
        erase = _UP_AND_CLEAR.format(self._drawn_lines) if self._drawn_lines else ""
        write_stderr(erase + "".join(f"{line}\n" for line in lines))
        self._drawn_lines = len(lines)


def _gauge(share: float, width: int) -> str:
    filled = round(share * width)
    return "█" * filled + "░" * (width - filled) + f" {share:4.0%}"


def _terminal_size() -> tuple[int, int]:
    try:
        columns, rows = os.get_terminal_size(2)
    except OSError:
        columns = rows = 0
    return max(20, columns or 80), max(2, rows or 24)
