"""The steps of a copy that takes several runs, and their joint report."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property

from msgspec.structs import replace

from bbpipe.config import Job, Target
from bbpipe.pipeline.errors import EXIT_SIGNAL_BASE, BbpipeError, Problem, RunError, encodable
from bbpipe.pipeline.messages import Failure, Notice
from bbpipe.plan.intake import archive_to_write
from bbpipe.plan.keys import keyring_of
from bbpipe.repository.encryption.keyring import Keyring
from bbpipe.repository.findings import Asker, Finding, weigh
from bbpipe.repository.known_backup import KnownBackup
from bbpipe.repository.marker import mark_as_copy
from bbpipe.repository.stores.base import Store
from bbpipe.repository.wal.archive import WalArchive
from bbpipe.repository.wal.copy import ArchiveCopy
from bbpipe.runner.client import Observer
from bbpipe.runner.events import Event
from bbpipe.runner.report import Report, joined_reports
from bbpipe.runner.retry import follow


class Steps:
    def __init__(self, job: Job, observe: Observer, *, dry_run: bool, forward_signals: bool) -> None:
        self.job = job
        self.dry_run = dry_run
        self.copied_backups: list[str] = []
        self._observe = observe
        self._forward_signals = forward_signals
        self._began = time.monotonic()
        self._reports: list[Report] = []
        self._wal_files = 0
        self._warnings: list[Problem] = []
        self._findings: list[Problem] = []
        self._told: set[tuple[str, str | None]] = set()

    @cached_property
    def keyring(self) -> Keyring:
        return keyring_of(self.job, reads=True)

    @property
    def is_ok(self) -> bool:
        return all(each.ok for each in self._reports)

    @property
    def is_stopped(self) -> bool:
        return any(each.exit_code > EXIT_SIGNAL_BASE for each in self._reports)

    def choose_backup(self) -> str | None:
        """Ask a dry run which backup the job would copy. None if the job is refused, which the report then says."""

        def observe(event: Event) -> None:
            if isinstance(event, Notice | Failure):
                self.tell(event)

        report = follow(self.job, observe, dry_run=True, forward_signals=self._forward_signals)
        self._warnings += report.warnings
        self._findings += report.findings
        if not report.ok:
            self._reports.append(replace(report, dry_run=self.dry_run))
        return report.backup if report.ok else None

    def copy_backup(self, backup: KnownBackup, target: Target) -> Report:
        job = replace(self.job, source=replace(self.job.source, path=[backup.location], at=None), target=target)
        self._reports.append(
            report := follow(job, self.tell, dry_run=self.dry_run, forward_signals=self._forward_signals)
        )
        if report.ok and report.path:
            self.copied_backups.append(report.path)
        return report

    def plan_wal(self, source: WalArchive, place: Store, is_wanted: Callable[[str], bool]) -> ArchiveCopy | None:
        """Raise if the copy is refused. If the archives cannot be compared, that is a failure, and this gives None."""
        target = archive_to_write(place, source.system_id, self.keyring, self.job.source.accept)
        copy = ArchiveCopy(source, target, self.job.archive.parallel, is_wanted)
        try:
            findings = copy.check()
        except BbpipeError as error:
            self.fail(error)
            return None
        self.weigh(findings)
        for warning in copy.warnings:
            self.warn(warning)
        return copy

    def copy_wal(self, copy: ArchiveCopy) -> None:
        try:
            copy.run(dry_run=self.dry_run)
            if not self.dry_run and copy.target.place.exists():
                with self.marking():
                    mark_as_copy(copy.target.place, copy.source.place)
        except BbpipeError as error:
            self.fail(error)
        self._wal_files += copy.files
        choice = encodable(f"WAL: {copy.files:,} file(s) from {copy.source.store.location}")
        report = Report(ok=True, exit_code=0, dry_run=self.dry_run, bytes=copy.bytes, received_bytes=copy.bytes)
        self._reports.append(replace(report, plan=[choice]))

    @contextmanager
    def marking(self) -> Iterator[None]:
        """A place works without its marker, so one that the store refuses fails no copy."""
        try:
            yield
        except RunError as error:
            self.tell(Notice("notice", f"the second place's marker is not written: {error.message}"))

    def weigh(self, findings: Iterable[Finding], asker: Asker = Asker.COPY) -> None:
        weighed = weigh(findings, asker, self.job.source.accept)
        weighed.raise_refusals()
        self._findings += weighed.notices
        for notice in weighed.notices:
            self.tell(Notice("notice", notice.message, notice.hint))
        try:
            RunError.raise_for(weighed.alarms)
        except RunError as error:
            self.fail(error)

    def tell(self, event: Event) -> None:
        """Pass an event on, unless it is a notice that an earlier step has given."""
        if isinstance(event, Notice):
            if (event.text, event.hint) in self._told:
                return
            self._told.add((event.text, event.hint))
        self._observe(event)

    def warn(self, warning: Problem) -> None:
        self.tell(Notice("warning", warning.message, warning.hint))
        self._warnings.append(warning)

    def fail(self, error: BbpipeError) -> None:
        """The caller may go on with the rest all the same."""
        self._observe(Failure.of(error))
        self._findings += [each for each in error.problems if each.code]
        self._reports.append(Report(ok=False, exit_code=error.exit_code, dry_run=self.dry_run, errors=error.problems))

    def report(self) -> Report:
        own = Report(ok=True, exit_code=0, dry_run=self.dry_run, warnings=self._warnings, findings=self._findings)
        joined = joined_reports([own, *self._reports])
        return replace(
            joined,
            seconds=round(time.monotonic() - self._began, 3),
            copied_backups=self.copied_backups,
            copied_wal_files=self._wal_files,
            plan=[choice for report in self._reports for choice in report.plan],
            warnings=list(dict.fromkeys(joined.warnings)),
        )
