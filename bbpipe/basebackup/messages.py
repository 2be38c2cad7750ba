"""Reports a run in the words of pg_basebackup, because scripts match on them."""

import os
from collections.abc import Iterable

from bbpipe.basebackup.arguments import Arguments, Refusal
from bbpipe.contracts.directives import Roots
from bbpipe.contracts.facts import ArchiveStarted, BackupEnded, BackupStarted, ClusterInfo, Phase, Step, WalHeld
from bbpipe.display.base import printable, write_stderr
from bbpipe.display.pace import describe_wait
from bbpipe.pgformats.lsn import format_lsn
from bbpipe.pgformats.versions import Since
from bbpipe.pipeline.errors import EXIT_DAMAGED, Cause, Problem
from bbpipe.pipeline.messages import Failure, Notice, Posted
from bbpipe.runner.events import Event
from bbpipe.runner.report import Progress, Report

WAIT_SECONDS, WAIT_REPEAT_SECONDS = 3, 60
_NAME_COLUMNS = 35
FLAGS = {
    "wal.method": "-X",
    "wal.slot": "-S",
    "wal.dir": "--waldir",
    "target.tablespaces": "-T",
    "target.compression": "-Z client-METHOD",
    "source.checkpoint": "-c",
    "source.max_rate": "--max-rate",
    "source.label": "-l",
    "source.dsn": "the connection options",
    "set wal.slot and wal.create_slot": "use -C -S NAME",
    "set wal.create_slot = true": "add -C",
    "without wal.create_slot": "without -C",
    "~/.pgpass, PGPASSWORD or source.password": "~/.pgpass or PGPASSWORD",
}
"""pg_basebackup's words for bbpipe's settings. See `spell`."""


class Messages:
    def __init__(self, name: str, arguments: Arguments, *, holds_login_errors: bool = False) -> None:
        self._name = name
        self._arguments = arguments
        self._holds_login_errors = holds_login_errors
        self._directory = arguments.get("pgdata", "")
        self._directory_existed = os.path.isdir(self._directory)
        self._started: BackupStarted | None = None
        self._slot: str | None = None
        self._archives = self._lsn_digits = 0
        self._latest: Progress | None = None
        self._shown_second = -1
        self._next_wait_seconds = WAIT_SECONDS
        self._has_written = self._ended = False
        self.needs_password = self.has_kept = False

    def refuse(self, refusal: Refusal) -> None:
        if str(refusal):
            self._say(str(refusal) if refusal.is_bare else f"error: {refusal}")
        if refusal.suggests_help:
            self._say(f'hint: Try "{self._name} --help" for more information.')

    def show_problems(self, level: str, problems: Iterable[Problem]) -> None:
        for problem in problems:
            self._say(f"{level}: {problem.message}")
            if problem.hint:
                self._say(f"hint: {problem.hint}")

    def observe(self, event: Event) -> None:
        match event:
            case Posted():
                self._on_fact(event)
            case Progress():
                self._latest = event
                self._show_wait(event)
                if self._started and not self._ended and int(event.seconds) != self._shown_second:
                    self._shown_second = int(event.seconds)
                    self._show_progress(event.bytes, finished=False)
            case Notice("server", text):
                write_stderr(f"{printable(text)}\n")
            case Notice("kept"):
                self.has_kept = True
            case Notice("warning" | "notice", text, hint):
                self.show_problems("warning", [Problem(text, hint)])
            case Failure():
                self._on_failure(event)

    def show_report(self, report: Report) -> None:
        if report.bottleneck == "rate limit" and report.seconds > 60:
            self._say("hint: --max-rate was the bottleneck; it may be set above 1024M")
        if report.ok:
            if "pgdata" in self._arguments and "no-manifest" not in self._arguments and self._directory != "-":
                self._tell("renaming backup_manifest.tmp to backup_manifest")
            self._tell("base backup completed")
        elif self._has_written and "no-clean" in self._arguments:
            self._say(f'data directory "{self._directory}" not removed at user\'s request')
        elif self._has_written and not (report.exit_code == EXIT_DAMAGED and os.path.exists(self._directory)):
            what = "contents of data directory" if self._directory_existed else "data directory"
            self._say(f'removing {what} "{self._directory}"')

    def _on_failure(self, failure: Failure) -> None:
        problems = failure.problems
        self.needs_password = self._holds_login_errors and failure.cause is Cause.NO_PASSWORD
        if failure.cause is Cause.DAMAGED_PAGES:
            problems = [Problem("checksum error occurred", problems[0].hint)]
        if not self.needs_password:
            self.show_problems("error", problems)

    def _on_fact(self, posted: Posted) -> None:
        arguments = self._arguments
        if cluster := posted.read(ClusterInfo):
            self._lsn_digits = 8 if cluster.major >= Since.PADDED_LSNS else 0
        elif held := posted.read(WalHeld):
            self._slot = held.slot
        elif posted.read(Roots):
            self._has_written = True
        elif posted.read(ArchiveStarted):
            self._archives += 1
        elif (phase := posted.read(Phase)) and phase.step in (Step.CHECKPOINT, Step.SPREAD_CHECKPOINT):
            self._tell("initiating base backup, waiting for checkpoint to complete")
            if "progress" in arguments and "verbose" not in arguments:
                write_stderr("waiting for checkpoint" + _line_end(finished=False))
        elif phase and phase.step is Step.SYNCING and "no-sync" not in arguments:
            self._tell("syncing data to disk ...")
        elif started := posted.read(BackupStarted):
            self._on_start(started)
        elif ended := posted.read(BackupEnded):
            self._ended = True
            self._show_progress(self._latest.bytes if self._latest else 0, finished=True)
            if arguments.wal_method != "none":
                self._tell(f"write-ahead log end point: {format_lsn(ended.lsn, self._lsn_digits)}")
            if arguments.wal_method == "stream":
                self._tell("waiting for background process to finish streaming ...")

    def _on_start(self, started: BackupStarted) -> None:
        self._started, arguments = started, self._arguments
        self._tell("checkpoint completed")
        if arguments.wal_method != "none":
            lsn = format_lsn(started.lsn, self._lsn_digits)
            self._tell(f"write-ahead log start point: {lsn} on timeline {started.timeline}")
        if arguments.wal_method == "stream":
            self._tell("starting background WAL receiver")
        if self._slot and ("slot" not in arguments or "create-slot" in arguments):
            kind = "replication slot" if "slot" in arguments else "temporary replication slot"
            self._tell(f'created {kind} "{self._slot}"')

    def _show_wait(self, progress: Progress) -> None:
        if progress.phase_hint and progress.phase_seconds >= self._next_wait_seconds:
            self._next_wait_seconds += WAIT_REPEAT_SECONDS
            self._say(f"hint: {describe_wait(progress)}")

    def _show_progress(self, done_bytes: int, *, finished: bool) -> None:
        if "progress" not in self._arguments or not self._started:
            return
        count, done = len(self._started.tablespaces) + 1, done_bytes // 1024
        total = max(done, (self._started.total_bytes or 0) // 1024)
        done, spaces_done = (total, count) if finished else (done, max(0, self._archives - 1))
        line = f"{done:>{len(str(total))}}/{total} kB ({done * 100 // max(1, total)}%), "
        line += f"{spaces_done}/{count} {'tablespace' if count == 1 else 'tablespaces'}"
        if "verbose" in self._arguments:
            path = self._directory
            name = path if len(path) <= _NAME_COLUMNS else f"...{path[3 - _NAME_COLUMNS :]}"
            line += " " * (_NAME_COLUMNS + 6) if finished else f" ({printable(name):<{_NAME_COLUMNS}})"
        write_stderr(line + _line_end(finished=finished))

    def _tell(self, text: str) -> None:
        """Print a message that is shown only with --verbose."""
        if "verbose" in self._arguments:
            self._say(text)

    def _say(self, text: str) -> None:
        write_stderr(f"{self._name}: {printable(text)}\n")


def _line_end(*, finished: bool) -> str:
    return "\r" if not finished and os.isatty(2) else "\n"
