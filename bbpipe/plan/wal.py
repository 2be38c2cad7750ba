"""Plans the stream of WAL beside a backup, and the replication slot that holds it."""

from functools import partial

from bbpipe.config import Job
from bbpipe.pipeline.errors import spell
from bbpipe.plan.base import Inlets, Plan
from bbpipe.plan.endpoint import choose_server
from bbpipe.server.named_slot import NamedSlot
from bbpipe.stages.filters.wal_check import RequireWal
from bbpipe.stages.sources.wal.receive import ReceiveWal


def stall_seconds(job: Job, inlets: Inlets) -> float:
    """How long the target may take nothing while the server holds WAL for it, or 0 for no limit."""
    return job.wal.stall_seconds and job.wal.stall_seconds + inlets.give_up_seconds


def plan_wal(plan: Plan, inlets: Inlets) -> None:
    wal, endpoint = plan.job.wal, choose_server(plan)
    slot = None
    if wal.slot:
        slot = NamedSlot(endpoint, wal.slot, inlets.tenure, creates=wal.create_slot, adopts=plan.job.kind.is_refresh)
        # This clean-up comes first. It drops the replication slot, whose only record is the target's journal or claim,
        # and the target's clean-up removes that record.
        plan.graph.undo_steps.insert(0, slot.undo)
    if wal.method == "stream":
        assert inlets.wal
        plan.graph.add(
            ReceiveWal(
                endpoint=endpoint,
                beside_sql=plan.is_over_sql,
                named_slot=slot,
                temporary_slot=wal.temporary_slot,
                status_interval_seconds=wal.status_interval_seconds,
                # A temporary replication slot vanishes with a failed run anyway, so only a named one has to hold WAL
                # until the target has made it durable, as by completing an upload.
                awaits_durable=slot is not None and inlets.is_durable,
                stall_seconds=stall_seconds(plan.job, inlets),
                sink=inlets.wal.behind(partial(RequireWal, verifies=wal.verify)),
            )
        )
    plan.choices.append(f"WAL: {wal.method}" + (f', through replication slot "{wal.slot}"' if slot else ""))
    if plan.job.target.standby and not slot:
        plan.warn(
            "the standby will have no replication slot, so the source may recycle WAL that it needs before it starts",
            spell("set wal.slot and wal.create_slot"),
        )
