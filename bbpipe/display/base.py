"""The base of all displays, which shows notices, errors and the final summary, but no progress."""

import os
import re
import shlex
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import cache

from bbpipe.pipeline.errors import Problem
from bbpipe.pipeline.messages import Failure, Notice
from bbpipe.pipeline.quantities import format_bytes, format_rate, format_seconds
from bbpipe.runner.events import Event, Spawned
from bbpipe.runner.report import Progress, Report

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Escape control characters, so that a name from a server or an archive cannot send commands to the terminal."""
    return _CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def settings_text(settings: Mapping[str, str]) -> str:
    return shlex.join(f"--set={name}={value}" for name, value in settings.items())


def write_stderr(text: str) -> None:
    """Write to stderr and ignore any failure, since a closed terminal or pipe is no reason to fail a copy."""
    with suppress(OSError), open(2, "wb", closefd=False) as stderr:
        stderr.write(text.encode(errors="backslashreplace"))


@cache
def _needs_timestamps() -> bool:
    """A person at a terminal knows the time, and systemd's journal notes it by itself."""
    with suppress(OSError):
        status = os.fstat(2)
        return not (os.isatty(2) or os.environ.get("JOURNAL_STREAM") == f"{status.st_dev}:{status.st_ino}")
    return False


class Display:
    def __init__(self, *, verbose: bool, quiet: bool = False) -> None:
        """A `quiet` display shows only warnings and errors."""
        self._verbose = verbose
        self._quiet = quiet

    def observe(self, event: Event) -> None:
        match event:
            case Progress():
                self.show_progress(event)
            case Failure():
                for problem in event.problems:
                    self.show_problem("error", problem)
            case Notice("notice") if self._quiet:
                pass
            case Notice(level) if level != "debug" or self._verbose:
                self.show_problem(level, Problem(event.text, event.hint))
            case Spawned(pids) if self._verbose:
                for name, pid in pids.items():
                    self.show_problem("debug", Problem(f"stage {name} has pid {pid}"))

    def show_progress(self, progress: Progress) -> None:
        pass

    def show_problem(self, level: str, problem: Problem) -> None:
        self.say(f"{level}: {problem.message}")
        if problem.hint:
            self.say(f"hint: {problem.hint}")
        for choice in problem.choices:
            self.say(f"to {choice.outcome}: {choice.command or settings_text(choice.settings)}")

    def say(self, text: str) -> None:
        stamp = time.strftime("%Y-%m-%dT%H:%M:%SZ ", time.gmtime()) if _needs_timestamps() else ""
        write_stderr(f"{stamp}bbpipe: {printable(text)}\n")

    def close(self) -> None:
        pass

    def show_report(self, report: Report) -> None:
        if self._quiet:
            return
        if report.dry_run or self._verbose:
            for choice in report.plan:
                self.say(f"plan: {choice}")
        if report.not_merged and not report.path:
            self.say(f"nothing to merge: {report.not_merged}")
        elif report.dry_run and report.ok:
            self.say("no check has failed, and nothing was changed")
        elif report.ok or (report.damaged_pages is not None and not report.backup):
            for line in summary(report):
                self.say(line)


def summary(report: Report) -> list[str]:
    sync = f", of which the final sync took {format_seconds(report.sync_seconds)}" if report.sync_seconds else ""
    rate = format_rate(report.bytes / max(report.seconds, 1e-3))
    details = []
    if report.copied_backups is not None:
        details.append(f"{len(report.copied_backups):,} backup(s) and {report.copied_wal_files:,} WAL file(s) copied")
    if report.parent:
        details.append(f"incremental from {report.parent}")
    if report.connections is None:
        details.append(report.priority or f"{report.verified_files:,} files verified")
    else:
        checks = f", checked by {' and '.join(report.checked_by)}" if report.checked_by else ""
        details.append(f"{report.connections} data connection(s){checks}")
    if report.kept_files:
        details.append(f"{report.kept_files:,} kept from before")
        details.append(
            f"{format_bytes(report.received_bytes)} received, {format_bytes(report.written_bytes or 0)} written"
        )
    if report.transport:
        connection = report.transport
        if report.transport == "mptcp":
            connection += f" with {report.subflows} {'subflow' if report.subflows == 1 else 'subflows'}"
        details.append(f"{connection} and TLS" if report.tls else connection)
    if report.io_engine:
        details.append(f"{report.io_engine} with {'direct' if report.direct_io else 'buffered'} I/O")
    lines = [
        f"done: {format_bytes(report.bytes)} in {format_seconds(report.seconds)} ({rate}){sync}",
        "; ".join(details),
    ]
    if report.path:
        lines.append(f"written to {'stdout' if report.path == '-' else report.path}")
    if report.merged not in (None, report.path):
        lines.append(f"its chain is merged into {report.merged}")
    if report.bottleneck_hint:
        lines.append(f"bottleneck: {report.bottleneck} ({report.bottleneck_hint})")
    return lines
