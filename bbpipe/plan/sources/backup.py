"""The backup source: stored backups, read by several processes at once."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial

from bbpipe.config import Job, Target
from bbpipe.config.kind import JobKind
from bbpipe.contracts.facts import BackupStarted, Tablespace
from bbpipe.contracts.sink import Select
from bbpipe.pgformats.archives import EDITABLE, MAIN, archive_of
from bbpipe.pgformats.checksums import Algorithm, digest_of
from bbpipe.pgformats.label import LABEL_PATH, TABLESPACE_MAP_PATH
from bbpipe.pgformats.recovery import SIGNAL_FILES
from bbpipe.pgformats.tar import Kind
from bbpipe.pipeline.errors import UsageError
from bbpipe.pipeline.host.limits import Limits
from bbpipe.pipeline.host.priority import give_way
from bbpipe.pipeline.quantities import MIB
from bbpipe.pipeline.reads import ReadSettings
from bbpipe.pipeline.stage import stage_numbers
from bbpipe.pipeline.throttle import Throttle
from bbpipe.plan.backup_chain import find_chain
from bbpipe.plan.base import Flow, Plan, SourcePlanner, TargetPlan
from bbpipe.plan.compression import client_method
from bbpipe.plan.nesting import refuse_target_inside
from bbpipe.plan.readings import plan_readings, plan_rounds, require_unarchived
from bbpipe.plan.role import require_role_for_backup, warn_of_lone_standby
from bbpipe.plan.surviving import settle_own_wal
from bbpipe.repository.backup import OTHER_COPY_HINT, Backup
from bbpipe.repository.completeness import misplaced_objects
from bbpipe.repository.findings import Code
from bbpipe.repository.known_backup import KnownBackup
from bbpipe.repository.location import Location
from bbpipe.repository.record import BackupRecord
from bbpipe.repository.stores.base import in_parallel
from bbpipe.sizing.tuning import LANE_BYTES
from bbpipe.stages.filters.essentials import WatchEssentials
from bbpipe.stages.filters.journal.journaling import Journaling
from bbpipe.stages.filters.journal.others import JournalOthers
from bbpipe.stages.filters.journal.resuming import BackupVoucher, Resuming, can_be_kept
from bbpipe.stages.filters.part_tally import PartTally
from bbpipe.stages.filters.verify import VerifyAtEnd, VerifyAtOnce
from bbpipe.stages.sinks.chain import Link
from bbpipe.stages.sources.stored.archive_filters import ReadFront, RequireEssentials, Restorable
from bbpipe.stages.sources.stored.as_stored import AsStored
from bbpipe.stages.sources.stored.backups import Backups, Combining
from bbpipe.stages.sources.stored.chain.combination import Combination
from bbpipe.stages.sources.stored.chain.fetcher import FetchSettings
from bbpipe.stages.sources.stored.chain.result import Result
from bbpipe.stages.sources.stored.chain.spool import CheckPatches, SpooledLayer, TakePatches
from bbpipe.stages.sources.stored.damage import Damage, ReportDamage
from bbpipe.stages.sources.stored.lead import Lead
from bbpipe.stages.sources.stored.read import Read
from bbpipe.stages.sources.stored.reading import Reading
from bbpipe.stages.sources.stored.single_archive import SingleArchive
from bbpipe.workdir.earlier import settle_restore
from bbpipe.workdir.journal_format import Origin
from bbpipe.workdir.workdir import Sequel, Workdir

MAX_DEFAULT_READERS = 16
READER_BYTES = 16 * MIB
"""Each reader may hold at least this much data that it has read ahead."""
REMOTE_READER_BYTES = 136 * MIB
"""A store limits each connection, and one reader may be left alone with a large file. So each keeps 16 ranges going."""
TURN_LANE_BYTES = 96 * MIB
"""A lane that takes turns must be able to hold a whole task while it waits."""
LOCAL_PATCH_BYTES, REMOTE_PATCH_BYTES = 16 * MIB, 96 * MIB
"""The most that a reader holds of the newer backups' stored bytes, however long the chain is."""
LOCAL_PATCH_THREADS = 4
NOT_RESTORED = (TABLESPACE_MAP_PATH, *SIGNAL_FILES)
"""The links are made directly, and what the copy does when it starts is for the job to say."""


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
        backups = find_chain(plan, with_ancestors=plan.job.kind is not JobKind.COPY)
        plan.backup = backups[-1].location
        if plan.job.kind.is_restore:
            refuse_target_inside(plan.job, lambda: backups[-1].system_id)
            require_role_for_backup(plan, backups[-1])
        if _is_copied_as_stored(plan, backups[-1]):
            _plan_as_stored(plan, target, backups[-1])
        else:
            _plan_backups(plan, target, backups, damage)
    warn_of_lone_standby(plan)
    if plan.job.kind is JobKind.MERGE and plan.job.merge.give_way:
        plan.priority = give_way(plan.job.io.cpu_weight, plan.cleanup)
        plan.choices.append(f"priority: {plan.priority}")


def _is_single_archive(job: Job) -> bool:
    return any(Location(path).is_single_tar for path in job.source.path)


def _plan_backups(plan: Plan, target: TargetPlan, backups: list[KnownBackup], damage: Damage) -> None:
    job, workdir, readers = plan.job, plan.workdir, plan.tuning.lanes
    chain, combination = plan_readings(plan, backups, damage, _needs_wal(plan, backups[-1].record))
    if not job.kind.is_delta:
        readers = min(readers, max(len(reading.tasks) for reading in chain))
    links: list[Link] = [partial(ReportDamage, damage=damage)]
    if workdir:
        links += _workdir_filters(plan, workdir, backups, chain)
    for position, reading in enumerate(chain):
        reading.filters = _filters(plan, chain, position, combination)
    settle_own_wal(plan, backups[-1])
    in_turns, started = readers > 1 and not target.unpacks, _announcement(chain, combination)
    plan.tablespaces, plan.estimated_bytes = started.tablespaces, started.estimated_bytes
    inlets = target.connect(Flow(lanes=readers, has_session=in_turns))
    rounds, settings = plan_rounds(plan, chain, combination), _read_settings(plan, readers)
    combining = _combining(plan, chain, combination, readers) if combination else None
    lead = Lead(
        chain=chain,
        last_turn=inlets.session,
        backups=backups,
        started=started,
        result=combining.result if combining else None,
        outcome="restored" if target.unpacks else "merged" if combination else "copied",
        turns=sum(len(each.tasks) for each in rounds),
        kept_files=len(workdir.state.kept) if workdir else 0,
        accepted=_accepted_late(job),
    )
    throttle = Throttle(job.source.max_rate)
    for number, lane in zip(stage_numbers(readers), inlets.lanes, strict=True):
        share = Backups(
            rounds=rounds,
            readers=readers,
            settings=settings,
            combining=combining,
            in_turns=in_turns,
            is_delta=job.kind.is_delta,
            lead=lead if number in (None, 1) else None,
        )
        plan.graph.add(Read(number=number, input=share, throttle=throttle, sink=lane.behind(*links)))
    plan.choices += [f"backup: {each.backup.store.location}, in {len(each.tasks)} task(s)" for each in chain]


def _workdir_filters(plan: Plan, workdir: Workdir, backups: list[KnownBackup], chain: list[Reading]) -> list[Link]:
    """Settle what the directory keeps, fit the readings to that, and return the filters for each lane."""
    record, links = backups[-1].record, list[Link]()
    fingerprints = tuple(in_parallel(backups[-1].stored.store, _fingerprint, [reading.backup for reading in chain]))
    origin = Origin(backups[-1].system_id or 0, backups=fingerprints, major=record.major if record else 0)
    if plan.job.kind.is_delta:
        from bbpipe.plan.delta_restore import plan_delta_restore

        links.append(plan_delta_restore(plan, backups, chain, origin))
    else:
        settle_restore(workdir, origin, plan.notice)
        if workdir.state.tasks:
            chain[0].paths_if_done = workdir.state.paths_of_task
        if workdir.state.roots:
            links.append(partial(Resuming, kept=workdir.state.kept))
        for reading in chain:
            assert reading.needs
            reading.needs = replace(reading.needs, kept=workdir.state.kept)
        voucher = BackupVoucher(len(chain) - 1)
        parts = PartTally(path for reading in chain for path in reading.divided_paths)
        links.append(partial(Journaling, journal=workdir.journal, voucher=lambda _: voucher, parts=parts))
    return [*links, partial(JournalOthers, journal=workdir.journal)]


def _combining(plan: Plan, chain: list[Reading], combination: Combination, readers: int) -> Combining:
    job, newest = plan.job, chain[-1]
    is_merge = job.kind is JobKind.MERGE
    result = Result(
        combination,
        [reading.listing for reading in chain],
        newest.backup.label_bytes,
        left_out=() if is_merge else NOT_RESTORED,
        # A new checksum would vouch for what a salvage has put in the place of lost pages.
        algorithm=_merged_algorithm(job, newest) if is_merge else "none" if job.source.salvage else "crc32c",
        sums_all=is_merge,
    )
    return Combining(combination=combination, result=result, fetch=_fetch_settings(plan, chain, readers))


def _fetch_settings(plan: Plan, chain: list[Reading], readers: int) -> FetchSettings:
    layers, threads = len(chain) - 1, max(each.backup.store.parallel_requests for each in chain)
    memory_bytes = min(LOCAL_PATCH_BYTES, max(2, layers) * MIB)
    if threads > 1:
        memory_bytes = max(memory_bytes, min(REMOTE_PATCH_BYTES, plan.tuning.store_limit_bytes // (2 * readers)))
    return FetchSettings(layers=layers, threads=max(LOCAL_PATCH_THREADS, threads), memory_bytes=memory_bytes)


def _merged_algorithm(job: Job, newest: Reading) -> Algorithm:
    """The job's if it names a SHA, or else the chain's. A merged backup always has checksums."""
    label = newest.listing.get(LABEL_PATH) if newest.listing else None
    wanted: list[Algorithm] = [job.source.manifest_checksums, label.algorithm if label else "none"]
    return next((each for each in wanted if each not in ("none", "crc32c")), "crc32c")


def _is_copied_as_stored(plan: Plan, backup: KnownBackup) -> bool:
    """Whether this is a copy of an encrypted backup that needs no identity. One into plain text may be refused."""
    target, keyring = plan.job.target, plan.keyring
    if plan.job.kind is not JobKind.COPY or not backup.stored.is_encrypted:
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
    require_unarchived(stored)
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


def _filters(plan: Plan, chain: list[Reading], number: int, combination: Combination | None) -> list[Link]:
    """Return the filters for the files of one backup, which is at position `number` of the chain."""
    reading, is_newest = chain[number], number == len(chain) - 1
    found = reading.found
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
    layer = combination.layers.get(number) if combination else None
    if combination and isinstance(layer, SpooledLayer):
        links.append(partial(TakePatches, layer=layer, number_of=partial(combination.bases.patch_number, number)))
    if plan.job.kind is JobKind.VERIFY:
        links.append(partial(CheckPatches, found=found))
        if not is_newest:
            # A tablespace may have been dropped since, and its link with it.
            links.append(partial(Select, wanted=lambda entry: entry.kind is Kind.FILE))
    return links


def _fingerprint(backup: Backup) -> str:
    """Return a digest that identifies the backup. The manifest's end is enough, as it holds the manifest's checksum."""
    return digest_of("sha256", backup.label_bytes + backup.manifest_ending[-100:]).hex()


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


def _announcement(chain: list[Reading], combination: Combination | None) -> BackupStarted:
    backup = chain[-1].backup
    sizes: Counter[int] = Counter()
    for path, size in _sizes(chain, combination):
        sizes[archive_of(path, backup.tablespaces)] += size
    spaces = [Tablespace(oid, location, sizes[oid]) for oid, location in backup.tablespaces.items()]
    start = backup.label.start
    return BackupStarted(start.lsn, start.timeline, spaces, sizes[MAIN] or None, backup.directory_mode)


def _sizes(chain: list[Reading], combination: Combination | None) -> Iterator[tuple[bytes, int]]:
    """Those of the files that the sink gets. Of a patch in the spool, it is not yet known how much it adds to one."""
    for number, reading in enumerate(chain):
        for path, size in reading.listing.sizes() if reading.listing else ():
            if not (combination and combination.newest):
                yield path, size
            elif combination.needs(number, path):
                yield path, combination.foreseen_size(number, path, size)


PLANNER = SourcePlanner(
    plan=_plan,
    lanes=_lanes,
    lane_bytes=lambda job: TURN_LANE_BYTES if job.kind.makes_archives and job.io.readers else LANE_BYTES,
    sequel=lambda job: Sequel.START_OVER if job.source.salvage or _is_single_archive(job) else Sequel.RESUME,
)
