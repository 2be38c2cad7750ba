"""Opens the backups of a chain, settles what is read of each, and divides that into tasks and rounds."""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from bbpipe.config.kind import JobKind
from bbpipe.pgformats.archives import MAIN, WAL, archive_of
from bbpipe.pgformats.errors import FormatError, shown
from bbpipe.pgformats.folders import NEVER_EMPTY, lost_folder_finding
from bbpipe.pgformats.lsn import WalPoint, WalRange
from bbpipe.pipeline.errors import DamageError, RunError, UsageError
from bbpipe.pipeline.files import open_nameless
from bbpipe.pipeline.host.filesystem import nearest_existing
from bbpipe.pipeline.path_map import PathMap
from bbpipe.plan.base import Plan
from bbpipe.repository.backup import Backup
from bbpipe.repository.completeness import encrypted_damage, missing_data
from bbpipe.repository.known_backup import KnownBackup
from bbpipe.repository.listing import Listing
from bbpipe.repository.location import Location
from bbpipe.repository.stores.base import in_parallel
from bbpipe.stages.deferred.spool import large_files_folder
from bbpipe.stages.sources.stored.chain.combination import Bases, Combination
from bbpipe.stages.sources.stored.chain.contents import Contents, Numbering
from bbpipe.stages.sources.stored.chain.layers import Layer, MappedLayer
from bbpipe.stages.sources.stored.chain.spool import PatchSpool, SpooledLayer
from bbpipe.stages.sources.stored.damage import Damage
from bbpipe.stages.sources.stored.mapped_backup import MappedBackup, lost_map_notice
from bbpipe.stages.sources.stored.reading import Reading, Round
from bbpipe.stages.sources.stored.sections import check_frames
from bbpipe.stages.sources.stored.selection import Needs
from bbpipe.stages.sources.stored.tasks import Task, divide, divide_by_map


def plan_readings(
    plan: Plan, backups: list[KnownBackup], damage: Damage, needs_wal: bool
) -> tuple[list[Reading], Combination | None]:
    """A reading for each backup, and what they add up to. A copy and a verify take each backup as it is."""
    store, combines = backups[-1].stored.store, plan.job.kind.combines
    newest = len(backups) - 1

    def opened(number: int) -> _Opened:
        each = _Opened(
            plan, backups[number].stored, damage, newest - number if combines else 0, newest if number else 1
        )
        if number in (0, newest) or not (combines and each.has_hashes):
            each.read_listing()
        return each

    chain = in_parallel(store, opened, range(len(backups)))
    numbering = Numbering(chain[-1].listing or (_paths_of(chain[-1].backup) if newest else PathMap()))
    contents = in_parallel(store, lambda each: each.contents(numbering), chain) if newest else [Contents(numbering)]
    bases = Bases(numbering, contents)
    for path in bases.baseless if plan.job.kind is not JobKind.COPY else ():
        chain[-1].findings.append(f"no earlier backup of the chain has the file that {shown(path)} changes")

    def reading(number: int) -> Reading:
        each, is_newest = chain[number], number == newest
        reads_control = is_newest or not (each.has_hashes and backups[-1].record)
        is_streamed = not combines or reads_control or number in bases.givers
        result = each.reading(is_streamed=is_streamed, needs_wal=is_newest and needs_wal)
        result.needs = Needs(backup=number, reads_control=reads_control) if combines else None
        return result

    readings = in_parallel(store, reading, range(len(chain)))
    if not combines:
        return readings, None
    backup = readings[-1].backup
    layers = _layers(plan, chain, contents)
    return readings, Combination(bases, layers, backup.tablespaces, backup.directory_mode & 0o666)


def plan_rounds(plan: Plan, chain: list[Reading], combination: Combination | None) -> list[Round]:
    """The newest backup comes first, so that a base finds all its patches in the spool, if they must go there."""
    shares = [(number, chain[number].tasks) for number in reversed(range(len(chain)))]
    if combination and plan.job.kind.makes_archives:
        # A new archive cannot be taken up again, so each gets the files of all backups before the next begins.
        _require_same_archives(chain, combination)
        apart = [*sorted(chain[-1].backup.tablespaces, reverse=True), WAL]
        shares = [
            (number, [task for task in tasks if (task.archive if task.archive in apart else MAIN) == archive])
            for archive in [*apart[:-1], MAIN, WAL]
            for number, tasks in shares
        ]
    rounds, turn = list[Round](), 0
    for number, tasks in shares:
        if tasks:
            is_spooled = combination is not None and isinstance(combination.layers.get(number), SpooledLayer)
            rounds.append(Round(chain[number], tasks, turn, is_awaited=is_spooled))
            turn += len(tasks)
    return rounds


def require_unarchived(backup: Backup) -> None:
    if archived := [name for name, item in backup.items.items() if item.is_archived]:
        raise RunError(
            f"{backup.store.location}/{archived[0]} is archived",
            "restore the backup's objects from the archive storage class first",
        )


@dataclass
class _Opened:
    """One backup on its way to a `Reading`. Each step raises for damage, unless the job goes on despite that."""

    plan: Plan
    stored: Backup
    damage: Damage
    newer_backups: int
    """How many backups are laid over this one."""
    maps: int
    """Among how many this one's map must share the memory for maps."""
    findings: list[str] = field(init=False)
    mapped: MappedBackup | None = field(init=False, default=None)
    listing: Listing | None = field(init=False, default=None)
    _has_read_listing: bool = field(init=False, default=False)

    def __post_init__(self) -> None:
        require_unarchived(self.stored)
        self.findings, self.backup = encrypted_damage(self.stored), self.stored.decrypted
        if not self.backup.manifest:
            self._judge_lack_of_manifest()
        self._require_sound()
        self._open_map()

    @property
    def has_hashes(self) -> bool:
        return self.mapped is not None and self.mapped.map.seed is not None

    def read_listing(self) -> None:
        if self._has_read_listing or not (manifest := self.backup.manifest):
            return
        self._has_read_listing = True
        try:
            self.listing = self.mapped.listing if self.mapped else Listing(manifest)
        except FormatError as error:
            self.findings.append(str(error))
            self.mapped = None
        self._require_sound()

    def contents(self, numbering: Numbering) -> Contents:
        if self.mapped and self.has_hashes and not self._is_verify:
            try:
                check_frames(self.mapped.map)
                return Contents.of_map(self.mapped.map, numbering)
            except FormatError as error:
                self._lose_map(error)
        self.read_listing()
        return Contents.of_paths(self.listing or _paths_of(self.backup), numbering)

    def reading(self, *, is_streamed: bool, needs_wal: bool) -> Reading:
        """Unless it `is_streamed`, only patches are read of the backup, and those where they lie."""
        backup, tasks = self.backup, list[Task]()
        if is_streamed:
            self.read_listing()
        else:
            self.listing = None
        self.findings = self.findings or missing_data(backup)
        if is_streamed:
            self.findings += map(lost_folder_finding, _lost_folders(self.listing) if self.listing else ())
            tasks = [task for task in self._divide() if task.archive != WAL or not self.newer_backups]
        self._require_sound()
        start = _start_of(backup, self.findings)
        ranges = (
            self.listing.summary.wal_ranges if self.listing else [WalRange(start.timeline, start.lsn, start.lsn + 1)]
        )
        wal_ranges = list(ranges) if needs_wal else []
        return Reading(backup, self.listing, self.mapped, tasks, self.findings, wal_ranges, self.damage)

    @property
    def _is_verify(self) -> bool:
        return self.plan.job.kind is JobKind.VERIFY

    def _require_sound(self) -> None:
        if self.findings and not self.damage.goes_on:
            raise self.backup.damage(self.findings[0])

    def _judge_lack_of_manifest(self) -> None:
        if self._is_verify:
            self.findings.append("it has no manifest, so it cannot be verified")
        elif self.plan.job.kind is JobKind.MERGE:
            message = f"{self.backup.store.location} has no manifest, so its files cannot be checked"
            raise RunError(message, "take a full backup instead of merging this chain")
        elif scheme := Location(self.plan.job.target.path).scheme:
            message = f"a backup in {scheme.title} needs a manifest, and this one has none"
            raise UsageError(message, "copy it to a folder instead")

    def _open_map(self) -> None:
        backup = self.backup
        try:
            has_record = bool(backup.manifest and backup.record)
        except DamageError:
            # Reading the manifest names the damage.
            return
        try:
            if has_record and backup.manifest and (backup_map := backup.map):
                backup_map.share_memory(self.maps)
                if self._is_verify:
                    backup_map.check()
                found = partial(self.damage.found, backup.store.location)
                self.mapped = MappedBackup(
                    backup=backup, map=backup_map, manifest=backup.manifest, is_audited=self._is_verify, found=found
                )
            elif backup.archives and backup.record and backup.record.map:
                cause = "its archives are not as they were written, so its map is of no use"
                self.plan.notice(lost_map_notice(backup, cause))
        except FormatError as error:
            self._lose_map(error)

    def _lose_map(self, error: FormatError) -> None:
        """Only for a verify is a damaged map a finding."""
        self.mapped = None
        if self._is_verify:
            self.findings.append(str(error))
        else:
            self.plan.notice(lost_map_notice(self.backup, str(error)))

    def _divide(self) -> list[Task]:
        """By the map if that can be, and else without."""
        readers, in_order = self.plan.tuning.lanes, self.plan.job.kind.makes_archives
        if self.mapped:
            try:
                return divide_by_map(
                    self.mapped, readers, self.findings, in_order=in_order, newer_backups=self.newer_backups
                )
            except FormatError as error:
                self._lose_map(error)
        return divide(self.backup, self.listing, readers, self.findings, in_order=in_order, is_audited=self._is_verify)


def _layers(plan: Plan, chain: list[_Opened], contents: list[Contents]) -> dict[int, Layer]:
    layers: dict[int, Layer] = {}
    spool = None
    for number, each in enumerate(chain[1:], 1):
        if each.mapped and each.has_hashes:
            layers[number] = MappedLayer(contents[number], each.mapped)
            continue
        if not spool:
            spool = PatchSpool(_spool_folder(plan), encrypts=any(other.stored.is_encrypted for other in chain))
            plan.choices.append(f"spool for incremental backups without a map of hashes: in {spool.folder}")
        layers[number] = SpooledLayer(contents[number], partial(each.damage.found, each.backup.store.location), spool)
    return layers


def _spool_folder(plan: Plan) -> str:
    """A filesystem that is to hold the whole cluster is likelier to have room than /var/tmp is."""
    path = plan.job.target.path
    if not os.environ.get("TMPDIR") and Location(path).is_local:
        folder = nearest_existing(path)
        # Where a file cannot do without a name, it would be in the target's way.
        with suppress(OSError):
            if (fd := open_nameless(bytes(folder))) is not None:
                os.close(fd)
                return str(folder)
    return large_files_folder()


def _require_same_archives(chain: list[Reading], combination: Combination) -> None:
    """The files of a tablespace's own archive cannot wait until an older backup's base.tar is read."""
    apart = chain[-1].backup.tablespaces
    for number, reading in enumerate(chain[:-1] if apart else ()):
        for path in reading.listing or ():
            oid = archive_of(path, apart)
            if oid != MAIN and oid not in reading.backup.tablespaces and combination.needs(number, path):
                raise RunError(
                    f"{reading.backup.store.location} has tablespace {oid} inside its data directory, "
                    f"but {chain[-1].backup.store.location} has it apart",
                    "take a full backup instead of merging this chain",
                )


def _lost_folders(listing: Listing) -> list[bytes]:
    in_folders = [path for path in listing if path.startswith(NEVER_EMPTY)]
    return [name for name in NEVER_EMPTY if not any(path.startswith(name) for path in in_folders)]


def _start_of(backup: Backup, findings: list[str]) -> WalPoint:
    try:
        return backup.label.start
    except DamageError as error:
        # No run can go on without the label, and what was found before may be why it cannot be read.
        earlier = [problem for finding in findings for problem in backup.damage(finding).problems]
        DamageError.raise_for([*earlier, *error.problems])
        raise


def _paths_of(backup: Backup) -> PathMap:
    """List the files of a backup that has no usable manifest. This costs an extra pass over the backup."""
    paths = PathMap()
    with backup.looking() as files:
        paths.update((path, b"") for path in files.paths())
    return paths
