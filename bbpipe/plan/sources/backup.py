"""The backup source: stored backups, read by several processes at once."""

from collections import Counter
from collections.abc import Collection
from functools import partial

from bbpipe.config import Job, Target
from bbpipe.config.kind import JobKind
from bbpipe.contracts.facts import BackupStarted, Tablespace
from bbpipe.contracts.sink import Select
from bbpipe.pgformats.archives import EDITABLE, MAIN, WAL, archive_of
from bbpipe.pgformats.checksums import digest_of
from bbpipe.pgformats.errors import FormatError, shown
from bbpipe.pgformats.folders import NEVER_EMPTY, lost_folder_finding
from bbpipe.pgformats.lsn import WalPoint, WalRange
from bbpipe.pgformats.recovery import SIGNAL_FILES
from bbpipe.pipeline.errors import DamageError, RunError, UsageError
from bbpipe.pipeline.host.limits import Limits
from bbpipe.pipeline.path_map import PathMap
from bbpipe.pipeline.quantities import MIB
from bbpipe.pipeline.reads import ReadSettings
from bbpipe.pipeline.stage import stage_numbers
from bbpipe.pipeline.throttle import Throttle
from bbpipe.plan.backup_chain import find_chain
from bbpipe.plan.base import Flow, Plan, SourcePlanner, TargetPlan
from bbpipe.plan.compression import client_method
from bbpipe.plan.nesting import refuse_target_inside
from bbpipe.plan.role import require_role_for_backup, warn_of_lone_standby
from bbpipe.plan.surviving import settle_own_wal
from bbpipe.repository.backup import OTHER_COPY_HINT, Backup
from bbpipe.repository.completeness import encrypted_damage, misplaced_objects, missing_data
from bbpipe.repository.findings import Code
from bbpipe.repository.known_backup import KnownBackup
from bbpipe.repository.listing import Listing
from bbpipe.repository.location import Location
from bbpipe.repository.record import BackupRecord
from bbpipe.repository.stores.base import in_parallel
from bbpipe.sizing.tuning import LANE_BYTES
from bbpipe.stages.filters.combination import Combination
from bbpipe.stages.filters.combine import Combine
from bbpipe.stages.filters.essentials import WatchEssentials
from bbpipe.stages.filters.journal.journaling import Journaling
from bbpipe.stages.filters.journal.others import JournalOthers
from bbpipe.stages.filters.journal.resuming import BackupVoucher, Resuming, can_be_kept
from bbpipe.stages.filters.part_tally import PartTally
from bbpipe.stages.filters.verify import VerifyAtEnd, VerifyAtOnce
from bbpipe.stages.sinks.chain import Link
from bbpipe.stages.sources.stored.archive_filters import ReadFront, RequireEssentials, Restorable
from bbpipe.stages.sources.stored.as_stored import AsStored
from bbpipe.stages.sources.stored.backups import Backups
from bbpipe.stages.sources.stored.damage import Damage, ReportDamage
from bbpipe.stages.sources.stored.lead import Lead
from bbpipe.stages.sources.stored.mapped_backup import MappedBackup, lost_map_notice
from bbpipe.stages.sources.stored.read import Read
from bbpipe.stages.sources.stored.reading import Reading
from bbpipe.stages.sources.stored.selection import Needs
from bbpipe.stages.sources.stored.single_archive import SingleArchive
from bbpipe.stages.sources.stored.tasks import Task, divide, divide_by_map
from bbpipe.workdir.earlier import settle_restore
from bbpipe.workdir.journal_format import Origin
from bbpipe.workdir.workdir import Sequel

MAX_DEFAULT_READERS = 16
READER_BYTES = 16 * MIB
"""Each reader may hold at least this much data that it has read ahead."""
REMOTE_READER_BYTES = 136 * MIB
"""A store limits each connection, and one reader may be left alone with a large file. So each keeps 16 ranges going."""
TURN_LANE_BYTES = 96 * MIB
"""A lane that takes turns must be able to hold a whole task while it waits."""


def _lanes(job: Job, limits: Limits) -> int:
    target = job.target
    if _is_single_archive(job) or (job.kind.makes_archives and _needs_one_lane(target)):
        return 1
    if job.kind.makes_archives:
        # A stored file can be unpacked only from its start, so in a new archive, lanes wait for each other's large
        # files. One lane's compressor has all the CPUs.
        return job.io.readers or 1
    return job.io.readers or min(limits.usable_cpus, MAX_DEFAULT_READERS)


def _needs_one_lane(target: Target) -> bool:
    """Whether one chain must see all the files, to add to the configuration or to put pg_control last."""
    return bool(target.standby or target.recovery or Location(target.path).is_stdio)


def _plan(plan: Plan, target: TargetPlan) -> None:
    damage = Damage(goes_on=plan.job.source.salvage or plan.job.kind is JobKind.VERIFY)
    if _is_single_archive(plan.job):
        _plan_single_archive(plan, target, damage)
    else:
        backups = find_chain(plan, with_ancestors=target.unpacks)
        plan.backup = backups[-1].location
        if plan.job.kind.is_restore:
            refuse_target_inside(plan.job, lambda: backups[-1].system_id)
            require_role_for_backup(plan, backups[-1])
        if _is_copied_as_stored(plan, backups[-1]):
            _plan_as_stored(plan, target, backups[-1])
        else:
            _plan_backups(plan, target, backups, damage)
    warn_of_lone_standby(plan)


def _is_single_archive(job: Job) -> bool:
    return any(Location(path).is_single_tar for path in job.source.path)


def _plan_backups(plan: Plan, target: TargetPlan, backups: list[KnownBackup], damage: Damage) -> None:
    job, tuning = plan.job, plan.tuning
    readers, store = tuning.lanes, backups[-1].stored.store
    chain = in_parallel(store, lambda each: _reading(plan, each.stored, damage, is_newest=each is backups[-1]), backups)
    if not job.kind.is_delta:
        readers = min(readers, max(len(reading.tasks) for reading in chain))
    combination = _combination(chain) if target.unpacks else None
    settings = _read_settings(plan, readers)
    links: list[Link] = [partial(ReportDamage, damage=damage)]
    if workdir := plan.workdir:
        record = backups[-1].record
        fingerprints = tuple(in_parallel(store, _fingerprint, [reading.backup for reading in chain]))
        origin = Origin(backups[-1].system_id or 0, backups=fingerprints, major=record.major if record else 0)
        if job.kind.is_delta:
            from bbpipe.plan.delta_restore import plan_delta_restore

            assert combination
            links.append(plan_delta_restore(plan, backups, chain, combination, origin))
        else:
            settle_restore(workdir, origin, plan.notice)
            if workdir.state.tasks:
                chain[0].paths_if_done = workdir.state.paths_of_task
            if workdir.state.roots:
                links.append(partial(Resuming, kept=workdir.state.kept))
            voucher = BackupVoucher(len(chain) - 1)
            parts = PartTally(path for reading in chain for path in reading.divided_paths)
            links.append(partial(Journaling, journal=workdir.journal, voucher=lambda _: voucher, parts=parts))
        links.append(partial(JournalOthers, journal=workdir.journal))
    for position, reading in enumerate(chain):
        reading.filters = _filters(plan, reading, position, combination)
        if combination and job.kind is not JobKind.VERIFY and not job.kind.is_delta:
            reading.needs = Needs(combination=combination, backup=position, kept=workdir.state.kept if workdir else ())
    settle_own_wal(plan, backups[-1])
    in_turns, started = readers > 1 and not target.unpacks, _announcement(chain)
    plan.tablespaces, plan.estimated_bytes = started.tablespaces, started.estimated_bytes
    inlets = target.connect(Flow(lanes=readers, patches=len(chain) > 1, has_session=in_turns))
    lead = Lead(
        chain=chain,
        last_turn=inlets.session,
        backups=backups,
        started=started,
        combination=combination,
        kept_files=len(workdir.state.kept) if workdir else 0,
        accepted=_accepted_late(job),
    )
    throttle = Throttle(job.source.max_rate)
    for number, lane in zip(stage_numbers(readers), inlets.lanes, strict=True):
        share = Backups(
            chain=chain,
            readers=readers,
            settings=settings,
            in_turns=in_turns,
            is_delta=job.kind.is_delta,
            lead=lead if number in (None, 1) else None,
        )
        plan.graph.add(Read(number=number, input=share, throttle=throttle, sink=lane.behind(*links)))
    plan.choices += [f"backup: {each.backup.store.location}, in {len(each.tasks)} task(s)" for each in chain]


def _is_copied_as_stored(plan: Plan, backup: KnownBackup) -> bool:
    """Whether this is a copy of an encrypted backup that needs no identity. One into plain text may be refused."""
    target, keyring = plan.job.target, plan.keyring
    if not plan.job.kind.makes_archives or not backup.stored.is_encrypted:
        return False
    encrypted = backup.record.encrypted if backup.record else None
    if encrypted and keyring.copies_as_is(encrypted.recipients) and not _needs_one_lane(target):
        return True
    if keyring.identity_paths:
        keyring.require_encryption(backup.location)
    return False


def _plan_as_stored(plan: Plan, target: TargetPlan, backup: KnownBackup) -> None:
    stored = backup.stored
    assert backup.record and backup.record.encrypted
    _require_unarchived(stored)
    if backup.trouble:
        raise stored.damage(backup.trouble)
    if not all(archive.is_encrypted for archive in stored.archives.values()):
        raise stored.damage("some of its archives are encrypted, and some are not")
    if findings := misplaced_objects(stored, backup.record.encrypted.token):
        raise stored.damage(findings[0])
    plan.notice(f"without an identity, {backup.location} is copied as it is stored, and its content is not checked")
    method = client_method(plan.job.target.compression)
    if method and method.compression != stored.archives[MAIN].compression:
        plan.warn(f"{backup.location} keeps its compression", "another one takes --identity and --encrypt-to")
    [lane] = target.connect(Flow(largest_object_bytes=max(item.size for item in stored.items.values()))).lanes
    objects = AsStored(backup=stored, settings=_read_settings(plan, 1))
    plan.graph.add(Read(input=objects, throttle=Throttle(plan.job.source.max_rate), sink=lane))


def _read_settings(plan: Plan, readers: int) -> ReadSettings:
    job, tuning = plan.job, plan.tuning
    return ReadSettings(
        engine=plan.choose_engine([path for path in job.source.path if Location(path).is_local]),
        direct=job.io.direct,
        read_bytes=tuning.write_bytes,
        memory_bytes=_read_ahead_bytes(plan, readers),
        queue_depth=max(64, tuning.queue_depth) if not job.io.queue_depth else tuning.queue_depth,
    )


def _read_ahead_bytes(plan: Plan, readers: int) -> int:
    tuning, is_remote = plan.tuning, any(Location(path).is_remote for path in plan.job.source.path)
    for_store_bytes = min(REMOTE_READER_BYTES, tuning.store_limit_bytes // readers) if is_remote else 0
    return max(READER_BYTES, tuning.spare_bytes // readers, for_store_bytes)


def _filters(plan: Plan, reading: Reading, number: int, combination: Combination | None) -> list[Link]:
    """Return the filters for the files of one backup, which is at position `number` of the chain."""
    found, present = reading.found, plan.workdir.present if plan.workdir else None
    # With a map, the journal's files alone show what a later attempt can skip.
    lists_tasks = plan.workdir is not None and number == 0 and not (plan.job.kind.is_delta or reading.mapped)
    links: list[Link] = [
        partial(
            VerifyAtOnce,
            listing=reading.listing,
            parts=PartTally(reading.divided_paths),
            found=found,
            can_be_kept=can_be_kept if lists_tasks else None,
        ),
        partial(WatchEssentials, backup=number, verifies_wal=plan.job.wal.verify and bool(reading.wal_ranges)),
    ]
    if combination:
        links.append(partial(Combine, combination=combination, backup=number, found=found, present=present))
    return links


def _fingerprint(backup: Backup) -> str:
    """Return a digest that identifies the backup. The manifest's end is enough, as it holds the manifest's checksum."""
    return digest_of("sha256", backup.label_bytes + (backup.manifest.tail(100) if backup.manifest else b"")).hex()


def _accepted_late(job: Job) -> Collection[str]:
    """A copy into another tar is as good as the original, and a salvage takes whatever there is."""
    return list(Code) if job.source.salvage or job.kind.makes_archives else job.source.accept


def _needs_wal(plan: Plan, record: BackupRecord | None = None) -> bool:
    """A copy into another tar needs only the WAL that the backup is known to have been taken with."""
    job = plan.job
    if job.kind.makes_archives and not (record and record.has_wal):
        return False
    is_elsewhere = plan.wal_is_archived or ("restore_command" in job.target.recovery and not plan.recovery_settings)
    return job.wal.method != "none" and not is_elsewhere


def _plan_single_archive(plan: Plan, target: TargetPlan, damage: Damage) -> None:
    """Plan the reading of a backup that is one tar, in a file or on stdin.

    The manifest comes last in such a tar, too late to learn the checksum algorithm from. So the files are checked with
    the algorithm that the job names.
    """
    job = plan.job
    if len(job.source.path) > 1:
        raise UsageError("a single tar cannot be part of a chain", "put it in a folder of its own, and unpack it there")
    [path] = job.source.path
    archive = SingleArchive(
        path=None if Location(path).is_stdio else path,
        damage=damage,
        is_salvage=job.kind.is_restore and job.source.salvage,
        keyring=plan.keyring,
        is_copied=job.kind.makes_archives,
        needs_manifest=job.kind is JobKind.VERIFY,
        needs_wal=_needs_wal(plan),
        verifies_wal=job.wal.verify,
        accepted=_accepted_late(job),
    )
    algorithm = job.source.manifest_checksums
    links: list[Link] = [
        partial(ReadFront, archive=archive),
        partial(Restorable, archive=archive),
        partial(VerifyAtEnd, algorithm=algorithm, found=archive.found_all, hint=OTHER_COPY_HINT, ignored=EDITABLE),
        partial(RequireEssentials, archive=archive),
        partial(ReportDamage, damage=damage),
    ]
    if job.kind.is_restore:
        links.append(partial(Select, wanted=lambda entry: entry.path not in SIGNAL_FILES))
    [lane] = target.connect(Flow()).lanes
    plan.graph.add(Read(input=archive, throttle=Throttle(job.source.max_rate), sink=lane.behind(*links)))


def _require_unarchived(backup: Backup) -> None:
    if archived := [name for name, item in backup.items.items() if item.is_archived]:
        raise RunError(
            f"{backup.store.location}/{archived[0]} is archived",
            "restore the backup's objects from the archive storage class first",
        )


def _reading(plan: Plan, stored: Backup, damage: Damage, *, is_newest: bool) -> Reading:
    _require_unarchived(stored)
    findings, backup, listing = encrypted_damage(stored), stored.decrypted, None
    if manifest := backup.manifest:
        try:
            listing = Listing(manifest)
        except FormatError as error:
            findings.append(str(error))
    elif plan.job.kind is JobKind.VERIFY:
        findings.append("it has no manifest, so it cannot be verified")
    elif scheme := Location(plan.job.target.path).scheme:
        message = f"a backup in {scheme.title} needs a manifest, and this one has none"
        raise UsageError(message, "copy it to a folder instead")
    if findings and not damage.goes_on:
        raise backup.damage(findings[0])
    findings = findings or missing_data(backup)
    if listing:
        in_folders = [path for path in listing if path.startswith(NEVER_EMPTY)]
        lost = (name for name in NEVER_EMPTY if not any(path.startswith(name) for path in in_folders))
        findings += map(lost_folder_finding, lost)
    mapped, tasks = _divide(plan, backup, listing, damage, findings, is_newest=is_newest)
    if plan.job.kind.is_restore and not is_newest:
        tasks = [task for task in tasks if task.archive != WAL]
    if findings and not damage.goes_on:
        raise backup.damage(findings[0])
    start = _start_of(backup, findings)
    ranges = list(listing.summary.wal_ranges) if listing else [WalRange(start.timeline, start.lsn, start.lsn + 1)]
    needs_wal = is_newest and _needs_wal(plan, backup.record)
    return Reading(backup, listing, mapped, tasks, findings, ranges if needs_wal else [], damage)


def _divide(
    plan: Plan, backup: Backup, listing: Listing | None, damage: Damage, findings: list[str], *, is_newest: bool
) -> tuple[MappedBackup | None, list[Task]]:
    """Divide the backup by its map if it can be, and else without. Only for a verify is a damaged map a finding."""
    readers, in_order, is_verify = plan.tuning.lanes, plan.job.kind.makes_archives, plan.job.kind is JobKind.VERIFY
    try:
        if listing and (backup_map := backup.map):
            if is_verify:
                backup_map.check()
            found = partial(damage.found, backup.store.location)
            mapped = MappedBackup(backup=backup, map=backup_map, listing=listing, is_audited=is_verify, found=found)
            return mapped, divide_by_map(mapped, readers, findings, in_order=in_order, is_newest=is_newest)
        if listing and backup.archives and backup.record and backup.record.map:
            plan.notice(lost_map_notice(backup, "its archives are not as they were written, so its map is of no use"))
    except FormatError as error:
        if is_verify:
            findings.append(str(error))
        else:
            plan.notice(lost_map_notice(backup, str(error)))
    return None, divide(backup, listing, readers, findings, in_order=in_order, is_audited=is_verify)


def _start_of(backup: Backup, findings: list[str]) -> WalPoint:
    try:
        return backup.label.start
    except DamageError as error:
        # No run can go on without the label, and what was found before may be why it cannot be read.
        earlier = [problem for finding in findings for problem in backup.damage(finding).problems]
        DamageError.raise_for([*earlier, *error.problems])
        raise


def _combination(chain: list[Reading]) -> Combination:
    newest = chain[-1]
    contents = [reading.listing or (_paths_of(reading.backup) if len(chain) > 1 else PathMap()) for reading in chain]
    listings = [reading.listing for reading in chain]
    combination = Combination(contents, listings, newest.backup.label_bytes, newest.backup.tablespaces)
    for path in combination.baseless:
        newest.findings.append(f"no earlier backup of the chain has the file that {shown(path)} changes")
    if newest.findings and not newest.damage.goes_on:
        raise newest.backup.damage(newest.findings[0])
    return combination


def _paths_of(backup: Backup) -> PathMap:
    """List the files of a backup that has no usable manifest. This costs an extra pass over the backup."""
    paths = PathMap()
    with backup.looking() as files:
        paths.update((path, b"") for path in files.paths())
    return paths


def _announcement(chain: list[Reading]) -> BackupStarted:
    backup = chain[-1].backup
    sizes: Counter[int] = Counter()
    for reading in chain:
        for path, size in reading.listing.sizes() if reading.listing else ():
            sizes[archive_of(path, backup.tablespaces)] += size
    spaces = [Tablespace(oid, location, sizes[oid]) for oid, location in backup.tablespaces.items()]
    start = backup.label.start
    return BackupStarted(start.lsn, start.timeline, spaces, sizes[MAIN] or None, backup.directory_mode)


PLANNER = SourcePlanner(
    plan=_plan,
    lanes=_lanes,
    lane_bytes=lambda job: TURN_LANE_BYTES if job.kind.makes_archives and job.io.readers else LANE_BYTES,
    sequel=lambda job: Sequel.START_OVER if job.source.salvage or _is_single_archive(job) else Sequel.RESUME,
)
