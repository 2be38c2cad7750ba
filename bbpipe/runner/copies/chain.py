"""Copies one backup into a series, with the ancestors and the WAL that are needed to restore it from there."""

import os
import time

from msgspec.structs import replace

from bbpipe.pipeline.errors import RunError, UsageError
from bbpipe.pipeline.messages import Notice
from bbpipe.plan.holds import holding_all
from bbpipe.plan.stores import store_at
from bbpipe.repository.backup import Backup
from bbpipe.repository.cluster import Cluster
from bbpipe.repository.encryption.unencrypted import plain_backups
from bbpipe.repository.findings import Code, Finding
from bbpipe.repository.known_backup import KnownBackup
from bbpipe.repository.location import Location, absolute_location
from bbpipe.repository.place import Place
from bbpipe.repository.recovery.fitness import has_wal, lacks_wal
from bbpipe.repository.series import as_literal, place_of_series, with_time
from bbpipe.repository.stores.base import Store
from bbpipe.repository.wal.copy import ArchiveCopy
from bbpipe.repository.wal.index import Index
from bbpipe.repository.wal.names import HISTORY, timeline_of
from bbpipe.runner.copies.steps import Steps
from bbpipe.runner.report import Report


def copy_with_chain(steps: Steps) -> Report:
    """If the backup needs more than itself, a target without {time} becomes a place with a series in it."""
    if not (location := steps.choose_backup()):
        return steps.report()
    job, store = steps.job, store_at(location, steps.job)
    if not (stored := Backup.find(store, steps.keyring)):
        raise RunError(f"{location} has just been removed", "run again")
    backup, place = KnownBackup.of(stored), Place.around(store, steps.keyring)
    chain = place.with_neighbours(backup).chain(backup) if backup.parent else [backup]
    cluster = place.cluster_of_chain(chain)
    needs_wal = bool(cluster.archive) and lacks_wal(backup) and job.wal.method != "none"
    if len(chain) == 1 and not needs_wal:
        steps.copy_backup(backup, job.target)
    elif Location(job.target.path).is_stdio:
        raise UsageError(
            f"{location} needs {'its WAL' if needs_wal else 'its parent'}, for which one tar has no room",
            "copy the place to a folder or a remote store, or name that backup to have just it",
        )
    else:
        series = job.target.path if place_of_series(job.target.path) else os.path.join(job.target.path, "{time}")
        with holding_all(chain, "a copy", dry_run=steps.dry_run):
            _ChainCopy(steps, cluster, series).run(with_wal=needs_wal)
    return steps.report()


class _ChainCopy:
    def __init__(self, steps: Steps, cluster: Cluster, series: str) -> None:
        self._steps = steps
        self._cluster = cluster
        self._chain = cluster.named_chain
        self._series = series

    def run(self, *, with_wal: bool) -> None:
        """The backup itself comes last, so that it never lies there without what it needs."""
        steps, second = self._steps, self._second_place()
        ancestors = self._lacking_ancestors(second)
        steps.weigh(plain_backups((backup.stored for backup, _ in ancestors), steps.keyring))
        if with_wal and (wal := self._plan_wal(second)):
            steps.copy_wal(wal)
        plain_target = replace(steps.job.target, standby=False, recovery={})
        for backup, location in ancestors:
            if steps.is_ok:
                steps.tell(Notice("notice", f"copying {backup.location}, on which it builds, to {location}"))
                steps.copy_backup(backup, replace(plain_target, path=as_literal(location)))
        if steps.is_ok:
            report = steps.copy_backup(self._chain[-1], replace(steps.job.target, path=self._series))
            if report.ok and not steps.dry_run:
                self._require_whole()

    def _at(self, seconds: float) -> Store:
        return store_at(absolute_location(with_time(self._series, seconds)), self._steps.job)

    def _second_place(self) -> Place:
        folder = store_at(absolute_location(place_of_series(self._series) or "."), self._steps.job)
        return Place.around(self._at(0), series_folder=folder)

    def _sound_ids(self, second: Place) -> set[str | None]:
        """Only copies in the series count, since the others may be expired without it."""
        if not second.store.exists():
            return set()
        series, catalog = second.series_of(self._at(0)), second.catalog
        backups = (each for each in catalog.backups if second.series_of(each.stored.store) == series)
        return {each.id for each in backups if each.id and each.is_finished and not catalog.flaw(each)}

    def _lacking_ancestors(self, second: Place) -> list[tuple[KnownBackup, str]]:
        """Oldest first, each with its new location. That is named for its start, or for the last free second before."""
        present = self._sound_ids(second)
        taken = {each.location for each in second.catalog.backups if each.is_finished} if second.store.exists() else ()
        lacking, seconds = list[tuple[KnownBackup, str]](), time.time()
        for backup in reversed(self._chain[:-1]):
            if backup.id in present:
                break
            seconds = min(seconds - 1, backup.started_seconds)
            while self._at(seconds).location in taken:
                seconds -= 1
            lacking.insert(0, (backup, self._at(seconds).location))
        return lacking

    def _plan_wal(self, second: Place) -> ArchiveCopy | None:
        """Take the WAL up to the backup's end. It goes on from what the second place has, so that no gap arises."""
        backup, archive, index = self._chain[-1], self._cluster.archive, self._cluster.index
        assert archive
        if not (backup.start and backup.end and index and has_wal(self._cluster, backup)):
            message = f"{archive.store.location} lacks WAL that {backup.location} needs"
            self._steps.weigh([Finding(Code.WAL_GAP, message, if_accepted="copy the backup without its WAL")])
            return None
        there = second.archive_of(archive.system_id)
        if there and there.store.location == archive.store.location:
            return None
        era = index.era_of(backup.end)
        first, last = (
            era.name_at(backup.start.timeline, backup.start.lsn),
            era.name_at(backup.end.timeline, backup.end.lsn - 1),
        )
        if there and (newest := Index(there).newest()):
            first = min(first, newest.segment)
        timelines = index.history(backup.end.timeline).ends

        def is_wanted(name: str) -> bool:
            return timeline_of(name) in timelines and bool(HISTORY.fullmatch(name) or first <= name[:24] <= last)

        return self._steps.plan_wal(archive, there.place if there else second.store, is_wanted)

    def _require_whole(self) -> None:
        backup, second = self._chain[-1], self._second_place()
        if backup.id and backup.id not in self._sound_ids(second):
            message = f"the copy of {backup.location} has no whole chain in {second.location}"
            raise RunError(message, "if that place was being expired meanwhile, run again")
