"""Copies what a second place lacks of a place: its WAL, and then each backup as a job of its own."""

import os
from collections.abc import Iterator
from contextlib import suppress

from msgspec.structs import replace

from bbpipe.config import Target
from bbpipe.pipeline.errors import DamageError, RunError, UsageError, encodable
from bbpipe.pipeline.messages import Notice
from bbpipe.plan.holds import holding_all
from bbpipe.plan.stores import store_at
from bbpipe.repository.backup import Backup
from bbpipe.repository.catalog import Catalog
from bbpipe.repository.encryption.unencrypted import plain_backups
from bbpipe.repository.findings import Asker, Code, Finding
from bbpipe.repository.known_backup import KnownBackup
from bbpipe.repository.marker import mark
from bbpipe.repository.place import Place
from bbpipe.repository.recovery.expired import without_only_parents
from bbpipe.repository.recovery.fitness import has_wal
from bbpipe.repository.recovery.windows import gaps_of, window_starts
from bbpipe.repository.series import as_literal
from bbpipe.repository.stores.base import ClosedError, Store
from bbpipe.repository.survey import PLACE_DEPTH
from bbpipe.repository.wal.archive import WalArchive
from bbpipe.repository.wal.copy import COPY_AGAIN_HINT, ArchiveCopy, other_keys_warning, plain_copy_finding
from bbpipe.repository.wal.index import Index
from bbpipe.runner.copies.steps import Steps
from bbpipe.runner.report import Report

_GAP_HINT = (
    "all else is copied, and the first place lacks that too; "
    f"`bbpipe list` shows what can be recovered, and --accept {Code.WAL_GAP} lets the copy pass"
)


class PlaceCopy:
    def __init__(self, steps: Steps, source: Store, target: Store) -> None:
        self._steps = steps
        self._first = Place(source, steps.keyring)
        self._target = target
        if target.location == source.location or (target.exists() and Backup.find(target)):
            raise UsageError(f"{target.location} is no second place", "name a folder or prefix that holds only copies")

    def run(self) -> Report:
        """The backups are listed before the WAL and copied after it, so that each finds its WAL there."""
        steps, catalog = self._steps, self._first.catalog
        if not (catalog.backups or self._first.archives):
            raise RunError(f"{self._first.location} holds no backup and no WAL", "check it with `bbpipe list`")
        for problem in catalog.unseen:
            steps.fail(RunError(problem.message, problem.hint))
        with holding_all(catalog.backups, "a copy", dry_run=steps.dry_run):
            lacking = self._lacking(catalog)
            steps.weigh(plain_backups((backup.stored for backup, _ in lacking), steps.keyring))
            wal = [steps.plan_wal(each, self._counterpart(each.place), lambda name: True) for each in self._archives()]
            for copy in filter(None, wal):
                steps.copy_wal(copy)
                self._copy_marks(copy, [backup for backup, _ in lacking])
            self._copy_backups(catalog, lacking)
        if not steps.dry_run and steps.is_ok and self._target.exists():
            second = self._second_place()
            if steps.copied_backups:
                with steps.marking():
                    second.record_clusters()
            steps.weigh(_missing_wal(second), Asker.VERIFY)
        return replace(steps.report(), path=encodable(self._target.location))

    def _archives(self) -> Iterator[WalArchive]:
        """Those in the place, and any further up from which its backups would be recovered."""
        yield from (inside := self._first.archives)
        for system_id in {each.system_id for each in self._first.catalog.backups} - {each.system_id for each in inside}:
            if system_id and (above := self._first.archive_of(system_id)):
                yield above

    def _copy_marks(self, copy: ArchiveCopy, lacking: list[KnownBackup]) -> None:
        """A backup that is there already gets no mark. That place may keep more WAL, and a gap in that is a loss."""
        if self._steps.dry_run:
            return
        try:
            marks, own = Index(copy.source).alone, [each for each in lacking if each.system_id == copy.source.system_id]
            Index(copy.target).alone.add(filter(marks.is_alone, own), filter(marks.is_only_parent, own))
        except RunError as error:
            self._steps.fail(error)

    def _copy_backups(self, catalog: Catalog, lacking: list[tuple[KnownBackup, str]]) -> None:
        steps, failed = self._steps, set[KnownBackup | None]()
        for backup, location in lacking:
            failed.add(backup)
            if flaw := catalog.flaw(backup):
                steps.fail(DamageError(f"{backup.location} is not copied: {flaw}", "mend it or remove it"))
            elif catalog.parent_of(backup) in failed:
                steps.fail(RunError(f"{backup.location} is not copied, since its parent was not", "run again"))
            else:
                steps.tell(Notice("notice", f"copying {backup.location} to {location}"))
                if steps.copy_backup(backup, self._target_for(backup, location)).ok:
                    failed.remove(backup)
                    if not steps.dry_run:
                        with steps.marking():
                            mark(self._counterpart(self._first.home_of(backup.stored.store)))
            if steps.is_stopped:
                return

    def _lacking(self, catalog: Catalog) -> list[tuple[KnownBackup, str]]:
        """Each backup that is to be copied, and where to. Each folder gets whole chains, as it may be expired alone."""
        backups = self._second_place().catalog.backups if self._target.exists() else []
        there = {each.location: each for each in backups if each.is_finished}
        sound: dict[tuple[str, str | None], KnownBackup] = {
            (os.path.dirname(each.location), each.id): each
            for each in there.values()
            if each.id and not (each.trouble or each.is_restored)
        }
        parents = {_nearest_parent(catalog, each) for each in catalog.backups}
        lacking, present = [], []
        for backup in catalog.backups:
            if not backup.is_finished or backup.stored.has_run or (backup.is_restored and backup not in parents):
                continue
            location = self._counterpart(backup.stored.store).location
            if copy := sound.get((os.path.dirname(location), backup.id)):
                present.append(copy)
            elif not ((copy := there.get(location)) and copy.trouble):
                lacking.append((backup, location))
            # A lifecycle rule may have moved a copy to where it cannot be read.
            elif not any(item.is_archived for item in copy.stored.items.values()):
                self._steps.fail(DamageError(f"{location} is there already, but {copy.trouble}", COPY_AGAIN_HINT))
        self._check_keys(present)
        return lacking

    def _check_keys(self, copies: list[KnownBackup]) -> None:
        steps = self._steps
        if not steps.keyring.encrypts:
            return
        if plain := [each for each in copies if not each.stored.is_encrypted]:
            steps.weigh([plain_copy_finding(_one_of(plain))])
        elif others := [each for each in copies if not steps.keyring.has_recipients(each.recipients)]:
            steps.warn(other_keys_warning(_one_of(others)))

    def _second_place(self) -> Place:
        """It may not have its marker yet, so it is searched as deep as if it had."""
        return Place(self._target, depth=PLACE_DEPTH)

    def _target_for(self, backup: KnownBackup, location: str) -> Target:
        """Unless the job sets a compression, each backup keeps its own."""
        target = self._steps.job.target
        own = next((each.compression for each in backup.stored.archives.values() if each.compression), None)
        return replace(target, path=as_literal(location), compression=target.compression or own)

    def _counterpart(self, folder: Store) -> Store:
        """Where a folder of the first place lies in the second. One that is further up goes to its top."""
        if not folder.location.startswith(top := f"{self._first.location.rstrip('/')}/"):
            return self._target
        return store_at(os.path.join(self._target.location, folder.location.removeprefix(top)), self._steps.job)


def _missing_wal(place: Place) -> Iterator[Finding]:
    """The first place may have lost it, or expired it before it was copied."""
    for cluster in place.clusters:
        backups = window_starts(cluster)
        with suppress(DamageError, ClosedError):
            if not (index := cluster.index):
                continue
            for gap in gaps_of(index, backups):
                if gap.follows_backup:
                    yield Finding(Code.WAL_GAP, f"{index.archive.store.location} lacks {gap}", _GAP_HINT)
            for each in without_only_parents(cluster, backups):
                if not has_wal(cluster, each):
                    yield Finding(Code.WAL_GAP, f"{each.location} lacks WAL that it needs", _GAP_HINT)


def _one_of(backups: list[KnownBackup]) -> str:
    return f"{backups[0].location}, as one of {len(backups)} backup(s),"


def _nearest_parent(catalog: Catalog, child: KnownBackup) -> KnownBackup | None:
    """A restored directory is copied only as a parent, for which it must serve if its folder has no other."""
    folder = os.path.dirname(child.location)
    beside = [each for each in catalog.possible_parents(child) if os.path.dirname(each.location) == folder]
    return min(beside, key=lambda each: each.is_restored, default=catalog.parent_of(child))
