"""Copies what a second place lacks of a place: its WAL, and then each backup as a job of its own."""

import os
import time
from collections.abc import Callable, Iterator
from functools import partial

from msgspec import to_builtins
from msgspec.structs import replace

from bbpipe.config import Job
from bbpipe.config.load import convert_job
from bbpipe.pipeline.errors import (
    EXIT_SIGNAL_BASE,
    BbpipeError,
    DamageError,
    RunError,
    UsageError,
    as_expected,
    encodable,
)
from bbpipe.pipeline.messages import Failure, Notice
from bbpipe.plan.intake import archive_to_write
from bbpipe.plan.keys import keyring_of
from bbpipe.plan.settle import settle
from bbpipe.plan.stores import store_at
from bbpipe.repository.backup import Backup
from bbpipe.repository.catalog import Catalog
from bbpipe.repository.location import Location
from bbpipe.repository.member import Member
from bbpipe.repository.stores.base import Store
from bbpipe.repository.wal.archive import WalArchive
from bbpipe.repository.wal.copy import ArchiveCopy
from bbpipe.runner.client import Observer
from bbpipe.runner.report import Report, joined_reports
from bbpipe.runner.retry import follow


def copy_if_place(job: Job, observe: Observer, *, dry_run: bool, forward_signals: bool) -> Report | None:
    """Return None, having done nothing, if the job asks for a copy of just one backup."""
    if len(job.source.path) != 1 or job.source.at or "{time}" in job.target.path:
        return None
    try:
        job = convert_job(to_builtins(job))
        settled = settle(job, time.time())
        origin, destination = Location(settled.source.path[0]), Location(settled.target.path)
        if origin.is_single_tar or destination.is_stdio or destination.text.startswith(f"{origin.text}/"):
            return None
        source = store_at(origin.text, job)
        if job.target.standby or job.target.recovery or not source.exists() or Backup.find(source):
            return None
        run = partial(follow, observe=observe, dry_run=dry_run, forward_signals=forward_signals)
        return _PlaceCopy(job, source, store_at(destination.text, job), observe, dry_run=dry_run).run(run)
    except Exception as cause:
        return _failed(as_expected(cause, "copy", lambda text: observe(Notice("debug", text))), observe, dry_run)


class _PlaceCopy:
    def __init__(self, job: Job, source: Store, target: Store, observe: Observer, *, dry_run: bool) -> None:
        self._job = job
        self._source = source
        self._target = target
        self._observe = observe
        self._dry_run = dry_run
        self._keyring = keyring_of(job, reads=True)
        self._reports: list[Report] = []
        self._copied_backups: list[str] = []
        self._wal_files = 0
        if target.location == source.location or (target.exists() and Backup.find(target)):
            raise UsageError(f"{target.location} is no second place", "name a folder or prefix that holds only copies")

    def run(self, run_job: Callable[[Job], Report]) -> Report:
        """The backups are listed before the WAL and copied after it, so that each finds its WAL there."""
        began, catalog = time.monotonic(), Catalog.of(self._source, keyring=self._keyring)
        if not (catalog.members or catalog.wal_places):
            raise RunError(f"{self._source.location} holds no backup and no WAL", "check it with `bbpipe list`")
        for problem in catalog.unseen:
            self._fail(RunError(problem.message, problem.hint))
        for archive in self._archives(catalog):
            self._copy_wal(archive)
        self._copy_backups(catalog, run_job)
        return replace(
            joined_reports([Report(ok=True, exit_code=0, dry_run=self._dry_run), *self._reports]),
            seconds=round(time.monotonic() - began, 3),
            path=encodable(self._target.location),
            copied_backups=self._copied_backups,
            copied_wal_files=self._wal_files,
            plan=[choice for report in self._reports for choice in report.plan],
        )

    def _archives(self, catalog: Catalog) -> Iterator[WalArchive]:
        """Those in the place, and any further up from which its backups would be recovered."""
        inside = [archive for place in catalog.wal_places for archive in WalArchive.all_in(place, self._keyring)]
        yield from inside
        for system_id in {each.system_id for each in catalog.members} - {each.system_id for each in inside}:
            if system_id and (above := WalArchive.nearest(self._source, system_id, self._keyring)):
                yield above

    def _copy_wal(self, source: WalArchive) -> None:
        target = archive_to_write(store_at(self._counterpart(source.place), self._job), source.system_id, self._keyring)
        copy = ArchiveCopy(source, target, self._job.archive.parallel)
        try:
            copy.run(dry_run=self._dry_run)
        except BbpipeError as error:
            self._fail(error)
        self._wal_files += copy.files
        choice = encodable(f"WAL: {copy.files:,} file(s) from {source.store.location}")
        self._reports.append(
            Report(
                ok=True, exit_code=0, dry_run=self._dry_run, bytes=copy.bytes, received_bytes=copy.bytes, plan=[choice]
            )
        )

    def _copy_backups(self, catalog: Catalog, run_job: Callable[[Job], Report]) -> None:
        there = Catalog.of(self._target).members if self._target.exists() else []
        ids = {each.id for each in there if each.is_finished and each.id and not (each.trouble or each.is_restored)}
        # A lifecycle rule may have moved a copy to where its identity cannot be read.
        archived = {each.location for each in there if any(item.is_archived for item in each.backup.items.values())}
        failed: set[Member | None] = set()
        for member in catalog.members:
            location = self._counterpart(member.backup.store)
            if not member.is_finished or member.backup.has_run or member.is_restored:
                continue
            if member.id in ids or location in archived:
                continue
            if flaw := catalog.flaw(member):
                self._fail(DamageError(f"{member.location} is not copied: {flaw}", "mend it or remove it"))
            elif catalog.parent_of(member) in failed:
                self._fail(RunError(f"{member.location} is not copied, since its parent was not", "run again"))
            else:
                self._observe(Notice("notice", f"copying {member.location} to {location}"))
                self._reports.append(run_job(self._job_for(member, location)))
            if self._reports[-1].exit_code > EXIT_SIGNAL_BASE:
                return
            if self._reports[-1].ok:
                self._copied_backups.append(encodable(location))
                ids |= {member.id} if member.id else set()
            else:
                failed.add(member)

    def _job_for(self, member: Member, location: str) -> Job:
        """Unless the job sets a compression, each backup keeps its own."""
        job = self._job
        own = next((each.compression for each in member.backup.archives.values() if each.compression), None)
        target = replace(
            job.target, path=location.replace("{time}", "{{time}}"), compression=job.target.compression or own
        )
        return replace(job, source=replace(job.source, path=[member.location]), target=target)

    def _counterpart(self, folder: Store) -> str:
        """Where a folder of the first place lies in the second. One that is further up goes to its top."""
        inner = folder.location.removeprefix(top := f"{self._source.location.rstrip('/')}/")
        return os.path.join(self._target.location, inner) if folder.location.startswith(top) else self._target.location

    def _fail(self, error: BbpipeError) -> None:
        """The rest is copied all the same."""
        self._reports.append(_failed(error, self._observe, self._dry_run))


def _failed(error: BbpipeError, observe: Observer, dry_run: bool) -> Report:
    observe(Failure.of(error))
    return Report(ok=False, exit_code=error.exit_code, dry_run=dry_run, errors=error.problems)
