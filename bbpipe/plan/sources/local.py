"""The local source: the data directory, read on its own host."""

import os
from functools import partial

from msgspec.structs import replace

from bbpipe.config import Job
from bbpipe.pipeline.errors import RunError, UsageError
from bbpipe.pipeline.host.geometry import find_geometry
from bbpipe.pipeline.host.limits import find_limits
from bbpipe.pipeline.host.priority import give_way
from bbpipe.pipeline.stage import Undo
from bbpipe.plan.base import Flow, Plan, SourceKind, TargetPlan
from bbpipe.plan.endpoint import SERVER_SETTINGS, choose_server
from bbpipe.plan.engine import choose_engine
from bbpipe.plan.lineage import plan_lineage
from bbpipe.plan.parent import choose_parent
from bbpipe.repository.listing import Listing
from bbpipe.repository.location import Location, absolute_location
from bbpipe.sizing.reading import size_reads
from bbpipe.stages.filters.describe import Describe
from bbpipe.stages.filters.wal_check import RequireWal
from bbpipe.stages.server.endpoint import Endpoint
from bbpipe.stages.server.errors import ServerError
from bbpipe.stages.server.lineage.servers import server_on_this_host
from bbpipe.stages.server.sql import connect_for_sql
from bbpipe.stages.sources.live.cluster import LiveCluster
from bbpipe.stages.sources.live.disk import DiskFiles, linked_tablespaces
from bbpipe.stages.sources.live.read import ReadLive


def find_pgdata(job: Job, endpoint: Endpoint) -> str:
    if job.source.pgdata:
        return absolute_location(job.source.pgdata)
    with connect_for_sql(endpoint, None, None) as connection:
        try:
            return connection.show("data_directory")
        except ServerError as error:
            raise RunError(error.message, "set source.pgdata, or grant this role pg_read_all_settings") from None


def _plan(plan: Plan, target: TargetPlan) -> list[Undo]:
    job = plan.job
    source, endpoint = job.source, choose_server(plan, sql=True)
    pgdata = find_pgdata(job, endpoint)
    try:
        places = [pgdata, *map(os.fsdecode, linked_tablespaces(os.fsencode(pgdata)).values())]
    except OSError as error:
        hint = "run on the database host, as the server's user, and check source.pgdata"
        raise RunError(f"cannot read the data directory {pgdata}: {error.strerror}", hint) from None
    _refuse_target_inside(job, pgdata)

    parent = choose_parent(plan, lambda: server_on_this_host(endpoint, os.fsencode(pgdata)))
    settings, reasons = size_reads(job.io, [find_geometry(path) for path in places], find_limits())
    plan.priority = give_way(job.io.cpu_weight, plan.cleanup)
    plan.choices += [f"data directory: {pgdata}", *reasons, f"priority: {plan.priority}"]
    cluster = LiveCluster(
        endpoint, DiskFiles(os.fsencode(pgdata), replace(settings, engine=choose_engine(plan, places)))
    )
    [sink] = target.connect(Flow(parent_start=parent.summary.start if parent else None)).lanes
    if lineage := plan_lineage(plan, parent):
        sink = sink.behind(partial(Describe, lineage=lineage, source=cluster))
    if job.wal.method != "none":
        sink = sink.behind(partial(RequireWal, verifies=job.wal.verify))
    stage = ReadLive(
        cluster=cluster,
        label=source.label,
        fast_checkpoint=source.checkpoint == "fast",
        estimate_size=source.estimate_size,
        verify_pages=source.verify_pages,
        manifest=source.manifest,
        checksums=source.manifest_checksums,
        includes_wal=job.wal.method != "none",
        includes_map=not target.unpacks,
        posts_conninfo=job.target.standby,
        max_rate=source.max_rate,
        parent=Listing(parent.manifest) if parent else None,
        judged_postmaster=parent.postmaster if parent else None,
        count_bytes=settings.read_bytes,
        sink=sink,
    )
    plan.graph.add(stage)
    return []


def _refuse_target_inside(job: Job, pgdata: str) -> None:
    for path in filter(None, [job.target.path, job.wal.dir, *job.target.tablespaces.values()]):
        if Location(path).is_local and f"{os.path.realpath(path)}/".startswith(f"{os.path.realpath(pgdata)}/"):
            raise UsageError(
                f"{path} is inside the data directory, so it would be copied into itself", "choose another"
            )


KIND = SourceKind(plan=_plan, settings=(*SERVER_SETTINGS, "source.pgdata"), shares_host=True)
