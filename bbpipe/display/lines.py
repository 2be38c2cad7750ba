"""Progress as lines: plain ones for a log, and JSON ones for a program."""

from typing import Any

import msgspec

from bbpipe.display.base import Display, write_stderr
from bbpipe.display.pace import Pace
from bbpipe.pipeline.errors import Problem
from bbpipe.runner.report import Progress, Report

PLAIN_SECONDS = 10
WAIT_SECONDS = 2
"""A new phase gets a line once it has lasted this long."""


class PlainLines(Display):
    def __init__(self, *, verbose: bool) -> None:
        super().__init__(verbose=verbose)
        self._pace = Pace(PLAIN_SECONDS)
        self._said_seconds = 0.0
        self._said_phase = ""

    def show_progress(self, progress: Progress) -> None:
        self._pace.add(progress)
        is_news = progress.phase != self._said_phase and progress.phase_seconds >= WAIT_SECONDS
        if is_news or progress.seconds - self._said_seconds >= PLAIN_SECONDS:
            self._said_seconds, self._said_phase = progress.seconds, progress.phase
            self.say(self._pace.describe())


class JsonLines(Display):
    def show_progress(self, progress: Progress) -> None:
        _emit("progress", progress)

    def show_problem(self, level: str, problem: Problem) -> None:
        _emit(level, problem)

    def show_report(self, report: Report) -> None:
        _emit("report", report)


def _emit(event: str, body: Any) -> None:
    write_stderr(msgspec.json.encode({"event": event, **msgspec.to_builtins(body)}).decode() + "\n")
