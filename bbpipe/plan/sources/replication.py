"""The replication source: BASE_BACKUP on one connection, and WAL on another.

Modules that only some jobs need are imported where they are used, since every import delays the start.
"""

from collections.abc import Callable, Iterator
from functools import partial

from bbpipe.config import Job
from bbpipe.config.kind import JobKind
from bbpipe.contracts.roles import Role
from bbpipe.contracts.sink import Select
from bbpipe.pgformats.archives import MANIFEST
from bbpipe.pipeline.memory import ALIGNMENT_BYTES
from bbpipe.pipeline.quantities import MIB
from bbpipe.plan.base import Flow, Plan, SourcePlanner, TargetPlan
from bbpipe.plan.compression import split_compression
from bbpipe.plan.endpoint import choose_server
from bbpipe.plan.foresight import look_ahead
from bbpipe.plan.lineage import archived_wal_links, find_parent, plan_lineage
from bbpipe.plan.settle import algorithm_of
from bbpipe.plan.wal import plan_wal, stall_seconds
from bbpipe.server.beside import Beside
from bbpipe.server.commands import BackupRequest
from bbpipe.server.lineage.witness import ReplicationWitness
from bbpipe.stages.filters.configuration import WatchConfiguration
from bbpipe.stages.filters.control import RequireWholeControl
from bbpipe.stages.filters.describe import Describe
from bbpipe.stages.filters.journal.journaling import Journaling
from bbpipe.stages.filters.journal.others import JournalOthers
from bbpipe.stages.filters.journal.server_voucher import ServerVoucher
from bbpipe.stages.filters.outside_files import AddOutsideFiles
from bbpipe.stages.filters.reply_check import IN_FLIGHT_HINT, RequireManifest
from bbpipe.stages.filters.verify import VerifyAtEnd, fail_for
from bbpipe.stages.filters.wal_check import RequireWal
from bbpipe.stages.sinks.chain import Link
from bbpipe.stages.sources.replication.parent_manifest import manifest_of_kept, manifest_of_parent
from bbpipe.stages.sources.replication.parse import Parse
from bbpipe.stages.sources.replication.receive import Receive
from bbpipe.workdir.workdir import Sequel, Workdir

BYTES_SLOTS = 4
BYTES_SLOT_BYTES = MIB
"""The ring from receive to parse is small, so that its data is still in the CPU's cache when parse reads it.

Its slots are few and large, since each costs both stages a wake-up.
"""


def _plan(plan: Plan, target: TargetPlan) -> None:
    job, endpoint = plan.job, choose_server(plan)
    find_parent(plan)
    look_ahead(plan)
    parent_manifest = _parent_manifest(plan)
    request = _request(plan, is_incremental=parent_manifest is not None)
    stores_compressed = bool(request.compression) and not target.unpacks

    slot_bytes = min(BYTES_SLOT_BYTES, plan.tuning.spare_bytes // 2 // BYTES_SLOTS // ALIGNMENT_BYTES * ALIGNMENT_BYTES)
    ring = plan.graph.ring(Role.PARSE.value, BYTES_SLOTS, slot_bytes)
    streams_wal, gets_data = job.wal.method == "stream", request.server_target is None
    inlets = target.connect(Flow(streams_wal=streams_wal))
    filters = _checks(job, gets_data=gets_data) + _amendments(plan, Beside(endpoint), may_change=not stores_compressed)
    if stores_compressed:
        filters += [WatchConfiguration, partial(Select, wanted=lambda entry: entry.archive == MANIFEST)]
    plan.graph.add(
        Receive(
            endpoint=endpoint,
            request=request,
            ring=ring,
            waits_for_wal=streams_wal,
            holds_wal=job.wal.method == "fetch" and job.wal.temporary_slot,
            # Reading kept files back holds the reply up, for as long as it takes.
            stall_seconds=0 if job.target.read_back else stall_seconds(job, inlets),
            posts_conninfo=job.target.standby,
            parent_manifest=parent_manifest,
        ),
        Parse(
            ring=ring,
            filters=filters,
            sink=inlets.lanes[0],
            gets_data=gets_data,
            stores_compressed=stores_compressed,
            allows_damage=job.source.allow_damaged_pages,
        ),
    )
    plan_wal(plan, inlets)


def _parent_manifest(plan: Plan) -> Callable[[], Iterator[bytes]] | None:
    """Return a function that yields the manifest to upload for an incremental backup, or None for a full backup.

    The manifest describes either the parent backup, or the files that the target keeps in a resume or a refresh.
    """
    if (parent := plan.parent) and parent.summarized:
        return partial(manifest_of_parent, parent.manifest, parent.summary.system_id, parent.summarized.changes)
    if plan.workdir and plan.workdir.state.kept:
        return partial(manifest_of_kept, plan.workdir.state)
    return None


def _checks(job: Job, *, gets_data: bool) -> list[Link]:
    """Return the filters that check the files as the server sent them, before anything changes them."""
    links: list[Link] = []
    if gets_data and job.source.manifest != "off":
        found = partial(fail_for, hint=IN_FLIGHT_HINT)
        links += [
            partial(VerifyAtEnd, algorithm=job.source.manifest_checksums, found=found, hint=IN_FLIGHT_HINT),
            RequireManifest,
        ]
        if job.wal.verify and job.wal.method == "fetch":
            links.append(partial(RequireWal, verifies=True))
    return [*links, RequireWholeControl]


def _amendments(plan: Plan, beside: Beside, *, may_change: bool) -> list[Link]:
    """Return the filters that record or change the files after the checks. They share the SQL connection `beside`."""
    source, links = plan.job.source, archived_wal_links(plan)
    if (parent := plan.parent) and parent.comparison:
        from bbpipe.stages.filters.narrow import Narrow

        links.append(
            partial(
                Narrow,
                comparison=parent.comparison,
                parent_start=parent.link.start,
                algorithm=algorithm_of(plan.job),
                encodes_paths=source.manifest == "force-encode",
                encrypts=plan.keyring.encrypts,
            )
        )
    if files := plan.outside_files:
        algorithm, encodes_paths = source.manifest_checksums, source.manifest == "force-encode"
        links.append(partial(AddOutsideFiles, files=files, algorithm=algorithm, encodes_paths=encodes_paths))
    if lineage := plan_lineage(plan):
        links.append(partial(Describe, lineage=lineage, source=ReplicationWitness(beside)))
    if parent and parent.summarized and parent.summarized.is_checked:
        from bbpipe.stages.filters.mend import Mend

        links.append(
            partial(
                Mend,
                beside=beside,
                baseline=parent.summary.start,
                postmaster=parent.summarized.postmaster,
                algorithm=source.manifest_checksums,
                encodes_paths=source.manifest == "force-encode",
                may_change=may_change,
            )
        )
    if plan.workdir:
        links += _journaling(plan.job, plan.workdir, beside)
    return links


def _journaling(job: Job, workdir: Workdir, beside: Beside) -> list[Link]:
    source, links = job.source, list[Link]()
    algorithm = algorithm_of(job)
    if workdir.sequel is Sequel.RESUME and workdir.state.roots:
        from bbpipe.stages.filters.journal.continuing import Continuing

        links.append(
            partial(
                Continuing,
                workdir=workdir,
                beside=beside,
                algorithm=algorithm,
                encodes_paths=source.manifest == "force-encode",
                reads_back=job.target.read_back,
            )
        )
    if workdir.sequel is Sequel.RESUME:
        voucher = partial(ServerVoucher, state=workdir.state, beside=beside, algorithm=algorithm)
        links.append(partial(Journaling, journal=workdir.journal, voucher=voucher))
    return [*links, partial(JournalOthers, journal=workdir.journal)]


def _request(plan: Plan, *, is_incremental: bool) -> BackupRequest:
    source, target, wal, kind = plan.job.source, plan.job.target, plan.job.wal, plan.job.kind
    compression, detail = split_compression("source.compression", source.compression or "none")
    return BackupRequest(
        label=source.label,
        fast_checkpoint=source.checkpoint == "fast",
        estimate_size=source.estimate_size,
        include_wal=wal.method == "fetch",
        wait_for_archiving=wal.method == "none",
        max_rate=source.max_rate,
        tablespace_map=kind.makes_archives or kind.ends_on_server,
        verify_pages=source.verify_pages,
        manifest=source.manifest,
        checksums=source.manifest_checksums,
        server_target={JobKind.SERVER_BACKUP: target.handler, JobKind.SERVER_TRIAL: "blackhole"}.get(kind),
        server_path=target.path if kind is JobKind.SERVER_BACKUP else None,
        compression=compression,
        compression_detail=detail,
        incremental=is_incremental,
    )


PLANNER = SourcePlanner(
    plan=_plan,
    sequel=lambda job: Sequel.START_OVER if job.source.incremental_from else Sequel.RESUME,
)
