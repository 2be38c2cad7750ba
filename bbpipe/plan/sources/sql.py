"""The sql source: the server's files, read over several ordinary connections, and WAL on a replication connection."""

from bbpipe.config import Job
from bbpipe.pipeline.errors import UsageError, spell
from bbpipe.pipeline.host.limits import Limits
from bbpipe.pipeline.quantities import KIB, MIB, format_bytes
from bbpipe.plan.base import Inlets, Plan, SourcePlanner, TargetPlan
from bbpipe.plan.endpoint import choose_server
from bbpipe.plan.foresight import look_ahead
from bbpipe.plan.lineage import find_parent
from bbpipe.plan.live import LivePlan, plan_delta, splits_files
from bbpipe.plan.settle import algorithm_of
from bbpipe.plan.wal import plan_wal
from bbpipe.server.page_hashes import PageHash
from bbpipe.server.sql import connect_for_sql
from bbpipe.stages.sources.live.sql.comparer import Comparing
from bbpipe.stages.sources.live.sql.files import SqlFiles
from bbpipe.workdir.workdir import Sequel

MIN_DEFAULT_CONNECTIONS, MAX_DEFAULT_CONNECTIONS = 4, 16
MIN_LANE_BYTES = MIB
"""The least ring memory that a connection's lane can work with."""
MIN_WINDOW_BYTES, MAX_WINDOW_BYTES = 64 * KIB, 8 * MIB
"""How much a connection has asked for and not yet received. The most fills 100 MB/s over a round trip of 60 ms."""
WINDOW_SECONDS = 0.25
COUNT_BYTES = 512 * KIB


def _lanes(job: Job, limits: Limits) -> int:
    by_cpus = min(MAX_DEFAULT_CONNECTIONS, max(MIN_DEFAULT_CONNECTIONS, limits.usable_cpus // 2))
    return job.source.connections or by_cpus


def _plan(plan: Plan, target: TargetPlan) -> None:
    job, lanes = plan.job, plan.tuning.lanes
    if lanes * MIN_LANE_BYTES > plan.tuning.memory_bytes:
        raise UsageError(
            f"{lanes} connections need {format_bytes(lanes * MIN_LANE_BYTES)} of ring memory, "
            f"but there is {format_bytes(plan.tuning.memory_bytes)}",
            f"lower {spell('source.connections')}, or raise io.memory and the size of /dev/shm",
        )
    if lanes > 1 and not (splits_files(job) or target.unpacks):
        plan.warn(
            "a SHA checksum keeps each file on one connection, so an archive gets its large files one at a time",
            'for the speed of all connections, set source.manifest_checksums = "crc32c"',
        )
    endpoint, streams_wal = choose_server(plan), job.wal.method == "stream"
    look_ahead(plan)
    delta, page_hash = plan_delta(plan), None
    find_parent(plan)
    if delta or (plan.parent and plan.parent.comparison):
        with connect_for_sql(endpoint, None, None) as connection:
            page_hash = PageHash.suiting(connection, plan.hash_seed)
    comparing = Comparing(delta.own_pages, page_hash) if delta and page_hash else None
    live = LivePlan(plan, target, delta, streams_wal=streams_wal)
    window_bytes = _window_bytes(job, live.inlets)
    files = SqlFiles(
        endpoint,
        lanes=lanes,
        window_bytes=window_bytes,
        wants_check=algorithm_of(job) != "none",
        streams_wal=streams_wal,
        page_hash=page_hash,
        comparing=comparing,
        fast_checkpoint=job.source.checkpoint == "fast",
        accepted=job.source.accept,
    )
    live.add_stages(files, count_bytes=min(COUNT_BYTES, window_bytes // 2), lent=comparing.lent if comparing else None)
    why = f"set by {spell('source.connections')}" if job.source.connections else "for this host's CPUs"
    plan.choices.append(f"connections: {lanes} ({why}), each with {format_bytes(window_bytes)} in flight")
    plan_wal(plan, live.inlets)


def _window_bytes(job: Job, inlets: Inlets) -> int:
    window_bytes = MAX_WINDOW_BYTES
    if inlets.turns_ahead:
        window_bytes = min(window_bytes, inlets.turns_ahead * inlets.task_bytes)
    if job.source.max_rate:
        # A statement stays open until its rows have been read.
        window_bytes = min(window_bytes, int(WINDOW_SECONDS * job.source.max_rate / len(inlets.lanes)))
    return max(MIN_WINDOW_BYTES, window_bytes)


PLANNER = SourcePlanner(
    plan=_plan,
    lanes=_lanes,
    sequel=lambda job: Sequel.COMPARE,
)
