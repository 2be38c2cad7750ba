"""The backup source: stored backups, read by several processes at once."""

import math
from collections import Counter

from bbpipe.pgformats.archives import MAIN, archive_of
from bbpipe.pgformats.checksums import digest_of
from bbpipe.pgformats.errors import FormatError, shown
from bbpipe.pgformats.folders import NEVER_EMPTY, lost_folder_finding
from bbpipe.pgformats.lsn import WalRange
from bbpipe.pgformats.relations import is_incremental
from bbpipe.pgformats.tar import Kind
from bbpipe.pipeline.errors import RunError, UsageError
from bbpipe.pipeline.quantities import MIB
from bbpipe.pipeline.reads import ReadSettings
from bbpipe.plan.base import Plan, TargetPlan
from bbpipe.plan.chain import find_chain
from bbpipe.plan.engine import choose_engine
from bbpipe.plan.resume import announce, require_origin
from bbpipe.plan.settle import STDIO, is_local, is_single_tar
from bbpipe.repository.backup import Backup
from bbpipe.repository.completeness import missing_data
from bbpipe.repository.listing import Listing
from bbpipe.repository.survey import in_parallel
from bbpipe.stages.facts import BackupStarted, Tablespace
from bbpipe.stages.filters.combine import Combination
from bbpipe.stages.sources.stored.read import Read, Reading
from bbpipe.stages.sources.stored.read_stream import ReadStream
from bbpipe.stages.sources.stored.tasks import divide
from bbpipe.stages.workdir.records import Origin, State

MAX_DEFAULT_READERS = 16
READER_BYTES = 16 * MIB
"""The least that each reader may hold of what it has read ahead."""


def plan_source(plan: Plan, target: TargetPlan) -> None:
    job, tuning = plan.job, plan.tuning
    if any(map(is_single_tar, job.source.path)):
        _plan_stream(plan, target)
        return
    members = find_chain(plan, with_ancestors=target.unpacks)
    backups = [member.backup for member in members]
    readers = (job.io.readers or min(tuning.usable_cpus, MAX_DEFAULT_READERS)) if target.unpacks else 1
    chain = in_parallel(
        backups[-1].store, lambda backup: _reading(plan, backup, readers, is_newest=backup is backups[-1]), backups
    )
    readers = min(readers, max(len(reading.tasks) for reading in chain))
    combination = _combination(plan, chain) if target.unpacks else None
    settings = ReadSettings(
        engine=choose_engine(plan, [path for path in job.source.path if is_local(path)]),
        direct=job.io.direct,
        read_bytes=tuning.write_bytes,
        memory_bytes=max(READER_BYTES, tuning.spare_bytes // readers),
        queue_depth=max(64, tuning.queue_depth) if not job.io.queue_depth else tuning.queue_depth,
    )
    layout = target.journaled
    if layout:
        earlier, record = layout.state.origin, members[-1].record
        origin = Origin(
            backups=tuple(in_parallel(backups[-1].store, _fingerprint, backups)), major=record.major if record else 0
        )
        require_origin(plan, layout.state, bool(earlier and earlier.backups == origin.backups), "backup")
        layout.state.origin = origin
        announce(plan, layout.state)
    started, position = _announcement(chain), len(plan.graph.stages)
    plan.graph.stages[position:position] = [
        Read(
            name=f"read-{number}" if readers > 1 else "read",
            leads=number == 1,
            readers=readers,
            chain=chain,
            started=started,
            members=members,
            combination=combination,
            lists_damage=_lists_damage(plan),
            verifies_wal=job.wal.verify,
            settings=settings,
            max_rate=job.source.max_rate and math.ceil(job.source.max_rate / readers),
            sink=sink,
            journal=layout.journal if layout else None,
            state=layout.state if layout else State(),
        )
        for number, sink in enumerate(target.inlets(readers, patching=len(chain) > 1), 1)
    ]
    plan.choices += [f"backup: {each.backup.store.location}, in {len(each.tasks)} task(s)" for each in chain]


def _fingerprint(backup: Backup) -> str:
    """A manifest ends with its own checksum."""
    return digest_of("sha256", backup.label_bytes + (backup.manifest.tail(100) if backup.manifest else b"")).hex()


def _lists_damage(plan: Plan) -> bool:
    return plan.job.source.salvage or plan.job.target.type == "blackhole"


def _needs_wal(plan: Plan) -> bool:
    job = plan.job
    return job.wal.method != "none" and "restore_command" not in job.target.recovery and job.target.type != "tar"


def _plan_stream(plan: Plan, target: TargetPlan) -> None:
    job, position = plan.job, len(plan.graph.stages)
    if len(job.source.path) > 1:
        raise UsageError("a single tar cannot be part of a chain", "put it in a folder of its own, and unpack it there")
    [path] = job.source.path
    stage = ReadStream(
        path=None if path == STDIO else path,
        checksums=job.source.manifest_checksums,
        restores=job.target.type == "directory",
        needs_manifest=job.target.type == "blackhole",
        needs_wal=_needs_wal(plan),
        verifies_wal=job.wal.verify,
        lists_damage=_lists_damage(plan),
        max_rate=job.source.max_rate,
        sink=target.inlets(1)[0],
    )
    plan.graph.stages.insert(position, stage)


def _reading(plan: Plan, backup: Backup, readers: int, *, is_newest: bool) -> Reading:
    findings, listing = [], None
    if archived := [name for name, item in backup.items.items() if item.is_archived]:
        raise RunError(
            f"{backup.store.location}/{archived[0].decode()} is archived",
            "restore the backup's objects from the archive storage class first",
        )
    if manifest := backup.manifest:
        try:
            listing = Listing(manifest)
        except FormatError as error:
            findings.append(str(error))
    elif plan.job.target.type == "blackhole":
        findings.append("it has no manifest, so it cannot be verified")
    elif not is_local(plan.job.target.path) and plan.job.target.path != STDIO:
        raise UsageError("a backup in S3 needs a manifest, and this one has none", "copy it to a folder instead")
    else:
        plan.warn(f"{backup.store.location} has no manifest, so its files cannot be verified")
    findings = findings or missing_data(backup)
    if listing:
        lost = (name for name in NEVER_EMPTY if not any(path.startswith(name) for path in listing))
        findings += map(lost_folder_finding, lost)
    tasks = divide(backup, listing, readers, findings)
    if findings and not _lists_damage(plan):
        raise backup.damage(findings[0])
    start = backup.label.start
    ranges = list(listing.summary.wal_ranges) if listing else [WalRange(start.timeline, start.lsn, start.lsn + 1)]
    return Reading(backup, listing, tasks, findings, ranges if is_newest and _needs_wal(plan) else [])


def _combination(plan: Plan, chain: list[Reading]) -> Combination:
    newest = chain[-1]
    contents = [reading.listing or (_paths_of(reading.backup) if len(chain) > 1 else set()) for reading in chain]
    listings = [reading.listing for reading in chain]
    combination = Combination(contents, listings, newest.backup.label_bytes, newest.backup.tablespaces)
    for path in contents[-1]:
        if is_incremental(path) and combination.base_of(path) is None:
            newest.findings.append(f"no earlier backup of the chain has the file that {shown(path)} changes")
    if newest.findings and not _lists_damage(plan):
        raise newest.backup.damage(newest.findings[0])
    return combination


def _paths_of(backup: Backup) -> set[bytes]:
    """Without a manifest, this takes a pass of its own."""
    if backup.is_plain:
        return {entry.manifest_path for entry in backup.walk() if entry.kind is Kind.FILE}
    return {path for archive in backup.archives for path in backup.peek(archive).paths}


def _announcement(chain: list[Reading]) -> BackupStarted:
    backup = chain[-1].backup
    sizes: Counter[int] = Counter()
    for reading in chain:
        for path, size in reading.listing.sizes() if reading.listing else ():
            sizes[archive_of(path, backup.tablespaces)] += size
    spaces = [Tablespace(oid, location, sizes[oid]) for oid, location in backup.tablespaces.items()]
    start = backup.label.start
    return BackupStarted(start.lsn, start.timeline, spaces, sizes[MAIN] or None, backup.directory_mode)
