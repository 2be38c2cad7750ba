"""The local source: the data directory, read on its own host."""

import os

from msgspec.structs import replace

from bbpipe.config import Job
from bbpipe.pipeline.errors import RunError, UsageError
from bbpipe.pipeline.files import lies_in
from bbpipe.pipeline.host.geometry import find_geometry
from bbpipe.pipeline.host.limits import Limits, find_limits
from bbpipe.pipeline.host.priority import give_way
from bbpipe.plan.base import Plan, SourcePlanner, TargetPlan
from bbpipe.plan.endpoint import choose_server
from bbpipe.plan.foresight import look_ahead
from bbpipe.plan.lineage import find_parent
from bbpipe.plan.live import LivePlan, plan_delta, splits_files
from bbpipe.plan.wal import plan_wal
from bbpipe.repository.location import Location, absolute_location
from bbpipe.server.endpoint import Endpoint
from bbpipe.server.errors import ServerError
from bbpipe.server.sql import connect_for_sql
from bbpipe.sizing.reading import MAX_DEFAULT_LANES, polite_lanes, size_reads
from bbpipe.stages.sources.live.disk import DiskFiles, linked_tablespaces


def find_pgdata(job: Job, endpoint: Endpoint) -> str:
    if job.source.pgdata:
        return absolute_location(job.source.pgdata)
    with connect_for_sql(endpoint, None, None) as connection:
        try:
            return connection.show("data_directory")
        except ServerError as error:
            raise RunError(error.message, "set source.pgdata, or grant this role pg_read_all_settings") from None


def _plan(plan: Plan, target: TargetPlan) -> None:
    job = plan.job
    pgdata = plan.pgdata = find_pgdata(job, choose_server(plan))
    try:
        places = [pgdata, *map(os.fsdecode, linked_tablespaces(os.fsencode(pgdata)).values())]
    except OSError as error:
        hint = "run on the database host, as the server's user, and check source.pgdata"
        raise RunError(f"cannot read the data directory {pgdata}: {error.strerror}", hint) from None
    _refuse_target_inside(job, pgdata)
    look_ahead(plan)

    find_parent(plan)
    settings, reasons = size_reads(job.io, [find_geometry(path) for path in places], find_limits(), plan.tuning.lanes)
    plan.priority = give_way(job.io.cpu_weight, plan.cleanup)
    plan.choices += [f"data directory: {pgdata}", *reasons, f"priority: {plan.priority}"]
    files = DiskFiles(os.fsencode(pgdata), replace(settings, engine=plan.choose_engine(places)))
    # The WAL is read from the disk too, unless it is to come through a named replication slot.
    live = LivePlan(plan, target, plan_delta(plan), streams_wal=bool(job.wal.slot))
    live.add_stages(files, count_bytes=settings.read_bytes)
    if job.wal.slot:
        plan_wal(plan, live.inlets)


def _lanes(job: Job, limits: Limits) -> int:
    if job.kind.makes_archives and not splits_files(job):
        # Lanes would wait for each other's large files, while one lane can compress on all the CPUs.
        return job.io.readers or 1
    return job.io.readers or min(polite_lanes(limits), job.io.compressors or MAX_DEFAULT_LANES)


def _refuse_target_inside(job: Job, pgdata: str) -> None:
    for path in filter(None, [job.target.path, job.wal.dir, *job.target.tablespaces.values()]):
        if Location(path).is_local and lies_in(os.path.realpath(path), os.path.realpath(pgdata)):
            raise UsageError(
                f"{path} is inside the data directory, so it would be copied into itself", "choose another"
            )


PLANNER = SourcePlanner(
    plan=_plan,
    shares_host=True,
    lanes=_lanes,
)
