"""The replication source: BASE_BACKUP on one connection, and WAL on another.

What only some jobs need is imported when they do, since every import delays the start.
"""

from functools import partial

from msgspec.structs import replace

from bbpipe.pipeline.context import Context
from bbpipe.pipeline.memory import ALIGNMENT_BYTES
from bbpipe.pipeline.quantities import KIB
from bbpipe.plan.base import Plan, TargetPlan
from bbpipe.plan.compression import split_compression
from bbpipe.plan.endpoint import choose_server
from bbpipe.plan.lineage import plan_lineage
from bbpipe.stages.filters.describe import Describe, Lineage
from bbpipe.stages.server.beside import Beside
from bbpipe.stages.server.commands import BackupRequest, drop_slot_of_cluster
from bbpipe.stages.server.endpoint import Endpoint
from bbpipe.stages.server.lineage.witness import witness_over_replication
from bbpipe.stages.sink import FileSink
from bbpipe.stages.sources.replication.parse import Parse
from bbpipe.stages.sources.replication.receive import Receive
from bbpipe.stages.sources.wal.receive import ReceiveWal

BYTES_SLOTS = 8
BYTES_SLOT_BYTES = 512 * KIB
"""The ring is small so that parse finds what receive wrote still in the cache."""


def plan_source(plan: Plan, target: TargetPlan) -> None:
    source, wal = plan.job.source, plan.job.wal
    endpoint, parent = choose_server(plan), None
    if source.incremental_from:
        from bbpipe.plan import incremental

        parent = incremental.find_parent(plan, endpoint)
    beside, lineage = Beside(endpoint), plan_lineage(plan, parent)
    if (layout := target.journaled) and (layout.is_continued or layout.standby_control):
        from bbpipe.plan import resume_clone

        resume_clone.settle_state(plan, layout, endpoint)
    request = _request(plan, is_incremental=bool(parent or (layout and layout.state.kept)))
    slot_bytes = min(BYTES_SLOT_BYTES, plan.tuning.spare_bytes // 2 // BYTES_SLOTS // ALIGNMENT_BYTES * ALIGNMENT_BYTES)
    ring = plan.graph.ring("parse", BYTES_SLOTS, slot_bytes)
    receive = Receive(
        endpoint=endpoint,
        request=request,
        ring=ring,
        waits_for_wal=wal.method == "stream",
        holds_wal=wal.method == "fetch" and wal.temporary_slot,
        posts_conninfo=plan.job.target.standby,
    )
    position = len(plan.graph.stages)
    parse = Parse(
        ring=ring,
        sink=target.inlets(1)[0],
        checksums=None if source.manifest == "off" else source.manifest_checksums,
        gets_data=request.server_target is None,
        stores_compressed=bool(request.compression) and not target.unpacks,
        verifies_wal=wal.verify and wal.method == "fetch",
    )
    plan.graph.stages[position:position] = [receive, parse]
    if parent:
        receive.parent_manifest = partial(incremental.manifest_to_upload, parent)
        if parent.is_checked:
            parse.amends.append(partial(incremental.mended, plan, beside, parent, not parse.stores_compressed))
    if lineage:
        parse.amends.append(partial(_described, lineage, beside))
    if layout:
        from bbpipe.plan.journaling import journaling

        if layout.state.kept:
            receive.parent_manifest = partial(resume_clone.manifest_of_kept, layout.state)
        parse.amends.insert(0, partial(journaling, plan, layout, beside))
        layout.drop_slot = lambda name: drop_slot_of_cluster(endpoint, name, None)
    if wal.method == "stream":
        _plan_wal_stream(plan, endpoint, target)
    plan.choices.append(f"WAL: {wal.method}" + (f', through replication slot "{wal.slot}"' if wal.slot else ""))
    if plan.job.target.standby and not wal.slot:
        plan.warn(
            "the standby will have no replication slot, so the source may recycle WAL that it needs before it starts",
            "set wal.slot and wal.create_slot",
        )


def _described(lineage: Lineage, beside: Beside, sink: FileSink, context: Context) -> FileSink:
    beside.open(context)
    return Describe(sink, lineage, partial(witness_over_replication, beside, context), context)


def _plan_wal_stream(plan: Plan, endpoint: Endpoint, target: TargetPlan) -> None:
    wal, position = plan.job.wal, len(plan.graph.stages)
    stage = ReceiveWal(
        endpoint=endpoint,
        slot=wal.slot,
        creates_slot=wal.create_slot,
        left_on=_record_slot(plan, target),
        waits_for_record=bool(target.journaled or target.claimant),
        temporary_slot=wal.temporary_slot,
        status_interval_seconds=wal.status_interval_seconds,
        verifies=wal.verify,
        sink=target.wal_inlet(),
    )
    plan.graph.stages.insert(position, stage)


def _record_slot(plan: Plan, target: TargetPlan) -> set[int | None]:
    """Have the target note a replication slot that is this run's. Gives the clusters where a killed run has left it."""
    wal, left_on = plan.job.wal, set[int | None]()
    if layout := target.journaled:
        state = layout.state
        left_on = {state.origin.system_id} if state.slot and state.origin else set()
        state.slot = wal.slot if wal.create_slot else state.slot
    elif wal.slot and (claimant := target.claimant):
        left_on = {claim.system_id for claim in claimant.abandoned().values() if claim.slot == wal.slot}
        claimant.claim = replace(claimant.claim, slot=wal.slot if wal.create_slot or left_on else None)
    return left_on


def _request(plan: Plan, *, is_incremental: bool) -> BackupRequest:
    source, target, wal = plan.job.source, plan.job.target, plan.job.wal
    compression, detail = split_compression("source.compression", source.compression or "none")
    return BackupRequest(
        label=source.label,
        fast_checkpoint=source.checkpoint == "fast",
        estimate_size=source.estimate_size,
        include_wal=wal.method == "fetch",
        wait_for_archiving=wal.method == "none",
        max_rate=source.max_rate,
        tablespace_map=target.type not in ("directory", "blackhole"),
        verify_pages=source.verify_pages,
        manifest=source.manifest,
        checksums=source.manifest_checksums,
        server_target={"server": target.handler, "server-blackhole": "blackhole"}.get(target.type),
        server_path=target.path if target.type == "server" else None,
        compression=compression,
        compression_detail=detail,
        incremental=is_incremental,
    )
