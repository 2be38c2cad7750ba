"""Copies what a second place lacks of a place: its WAL, and then each backup as a job of its own."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from msgspec import to_builtins
from msgspec.structs import replace

from bbpipe.config import Job
from bbpipe.config.load import convert_job
from bbpipe.pipeline.errors import (
    EXIT_SIGNAL_BASE,
    BbpipeError,
    DamageError,
    Problem,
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
from bbpipe.repository.place import Place
from bbpipe.repository.recovery.fitness import has_wal
from bbpipe.repository.recovery.windows import gaps_of, window_starts
from bbpipe.repository.series import as_literal
from bbpipe.repository.stores.base import ClosedError, Store
from bbpipe.repository.wal.archive import WalArchive
from bbpipe.repository.wal.copy import COPY_AGAIN_HINT, ArchiveCopy, other_keys_warning
from bbpipe.runner.client import Observer
from bbpipe.runner.report import Report, joined_reports
from bbpipe.runner.retry import follow

_GAP_HINT = "the first place lacks it too; `bbpipe list` shows what can be recovered"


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
        self._warnings: list[Problem] = []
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
        if not self._dry_run and all(each.ok for each in self._reports):
            self._warn_of_missing_wal()
        own = Report(ok=True, exit_code=0, dry_run=self._dry_run, warnings=self._warnings)
        return replace(
            joined_reports([own, *self._reports]),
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
        for warning in copy.warnings:
            self._warn(warning)
        self._wal_files += copy.files
        choice = encodable(f"WAL: {copy.files:,} file(s) from {source.store.location}")
        self._reports.append(
            Report(
                ok=True, exit_code=0, dry_run=self._dry_run, bytes=copy.bytes, received_bytes=copy.bytes, plan=[choice]
            )
        )

    def _copy_backups(self, catalog: Catalog, run_job: Callable[[Job], Report]) -> None:
        failed: set[Member | None] = set()
        for member, location in self._lacking(catalog):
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
            else:
                failed.add(member)

    def _lacking(self, catalog: Catalog) -> Iterator[tuple[Member, str]]:
        """Each backup that is to be copied, and where to. A restore finds a parent only in its child's folder."""
        there = {each.location: each for each in self._second_catalog().members if each.is_finished}
        sound: dict[tuple[str, str | None], Member] = {
            (os.path.dirname(each.location), each.id): each
            for each in there.values()
            if each.id and not (each.trouble or each.is_restored)
        }
        parents = {_nearest_parent(catalog, each) for each in catalog.members}
        with_other_keys = []
        for member in catalog.members:
            if not member.is_finished or member.backup.has_run or (member.is_restored and member not in parents):
                continue
            location = self._counterpart(member.backup.store)
            if copy := sound.get((os.path.dirname(location), member.id)):
                if self._keyring.encrypts and not self._keyring.has_recipients(copy.recipients):
                    with_other_keys.append(copy.location)
            elif not ((copy := there.get(location)) and copy.trouble):
                yield member, location
            # A lifecycle rule may have moved a copy to where it cannot be read.
            elif not any(item.is_archived for item in copy.backup.items.values()):
                self._fail(DamageError(f"{location} is there already, but {copy.trouble}", COPY_AGAIN_HINT))
        if with_other_keys:
            self._warn(other_keys_warning(f"{with_other_keys[0]}, as one of {len(with_other_keys)} backup(s),"))

    def _warn_of_missing_wal(self) -> None:
        """The first place may have lost it, or expired it before it was copied."""
        for cluster in Place(self._target).clusters if self._target.exists() else []:
            with suppress(DamageError, ClosedError):
                if not (index := cluster.index):
                    continue
                for gap in gaps_of(index, window_starts(cluster)):
                    if gap.follows_backup:
                        self._warn(Problem(f"{index.archive.store.location} lacks {gap}", _GAP_HINT))
                for each in window_starts(cluster):
                    if not has_wal(cluster, each):
                        self._warn(Problem(f"{each.location} lacks WAL that it needs", _GAP_HINT))

    def _second_catalog(self) -> Catalog:
        return Catalog.of(self._target) if self._target.exists() else Catalog([])

    def _job_for(self, member: Member, location: str) -> Job:
        """Unless the job sets a compression, each backup keeps its own."""
        job = self._job
        own = next((each.compression for each in member.backup.archives.values() if each.compression), None)
        target = replace(job.target, path=as_literal(location), compression=job.target.compression or own)
        return replace(job, source=replace(job.source, path=[member.location]), target=target)

    def _counterpart(self, folder: Store) -> str:
        """Where a folder of the first place lies in the second. One that is further up goes to its top."""
        inner = folder.location.removeprefix(top := f"{self._source.location.rstrip('/')}/")
        return os.path.join(self._target.location, inner) if folder.location.startswith(top) else self._target.location

    def _warn(self, warning: Problem) -> None:
        self._observe(Notice("warning", warning.message, warning.hint))
        self._warnings.append(warning)

    def _fail(self, error: BbpipeError) -> None:
        """The rest is copied all the same."""
        self._reports.append(_failed(error, self._observe, self._dry_run))


def _nearest_parent(catalog: Catalog, child: Member) -> Member | None:
    """A restored directory is copied only as a parent, for which it must serve if its folder has no other."""
    folder = os.path.dirname(child.location)
    beside = [each for each in catalog.possible_parents(child) if os.path.dirname(each.location) == folder]
    return min(beside, key=lambda each: each.is_restored, default=catalog.parent_of(child))


def _failed(error: BbpipeError, observe: Observer, dry_run: bool) -> Report:
    observe(Failure.of(error))
    return Report(ok=False, exit_code=error.exit_code, dry_run=dry_run, errors=error.problems)
