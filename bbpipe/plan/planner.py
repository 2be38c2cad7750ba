"""Turns a job into a graph of stages. All choices are made here, once."""

import importlib
import os
import time
from contextlib import suppress

from bbpipe.config import Job
from bbpipe.config.kind import JobKind
from bbpipe.pipeline.errors import RunError, encodable
from bbpipe.pipeline.host.geometry import find_geometry
from bbpipe.pipeline.host.limits import find_limits, format_cpu_list
from bbpipe.pipeline.quantities import format_bytes
from bbpipe.plan.base import Plan, TargetPlan, source_planner
from bbpipe.plan.keys import keyring_of
from bbpipe.plan.settle import local_paths, settle
from bbpipe.plan.stores import store_at
from bbpipe.plan.workdir import open_workdir
from bbpipe.repository.location import Location, absolute_location
from bbpipe.repository.merged import series_of_merged
from bbpipe.repository.series import place_of_series
from bbpipe.sizing.placement import place
from bbpipe.sizing.tuning import choose_tuning


def make_plan(job: Job, *, dry_run: bool = False) -> Plan:
    path = job.target.path
    job = _settle_in_free_second(job)
    plan = Plan(job, keyring_of(job, reads=job.kind.reads_stored), is_dry_run=dry_run)
    if folder := place_of_series(path):
        plan.series, plan.series_folder = encodable(absolute_location(path)), folder
    elif job.kind is JobKind.MERGE and (series := series_of_merged(job.target.path)):
        # So each run of the series, a backup or a merge, clears away what a killed one has left.
        plan.series, plan.series_folder = encodable(series), place_of_series(series)
    try:
        _add_stages(plan)
    except BaseException:
        plan.holds.release()
        raise
    return plan


def _settle_in_free_second(job: Job) -> Job:
    """Fill in {time} with now or, if a quick run of the same series has just taken this second, with the next."""
    now_seconds = time.time()
    settled = settle(job, now_seconds)
    if not (place_of_series(job.target.path) and _is_taken(settled)):
        return settled
    time.sleep(max(0, int(now_seconds) + 1 - time.time()))
    return settle(job, int(now_seconds) + 1)


def _is_taken(job: Job) -> bool:
    """Trouble with a store is left for the target to wait out or report."""
    path = job.target.path
    if not Location(path).is_remote:
        return os.path.lexists(path)
    store = store_at(path, job)
    with suppress(RunError), store.hurried():
        return bool(store.items())
    return False


def _add_stages(plan: Plan) -> None:
    job = plan.job
    target_name = job.target.type if job.kind.writes_target else "blackhole"
    target: TargetPlan = importlib.import_module(f"bbpipe.plan.targets.{target_name}").plan_target(plan)
    if job.kind.makes_directory:
        plan.workdir = open_workdir(plan)
    source = source_planner(plan.source_type)
    limits, geometries = find_limits(), [find_geometry(each) for each in local_paths(job)]
    lanes, lane_bytes = source.lanes(job, limits), source.lane_bytes(job)
    plan.tuning = choose_tuning(
        job.io, geometries, limits, shares_host=source.shares_host, lanes=lanes, lane_bytes=lane_bytes
    )
    source.plan(plan, target)
    graph = plan.graph
    graph.cpus = place(graph.roles, job.io.cpus)
    plan.choices += [
        *plan.tuning.reasons,
        f"stages: {', '.join(stage.name for stage in graph.stages)}",
        f"rings: {len(graph.rings)}, of {format_bytes(sum(ring.memory_bytes for ring in graph.rings))} together",
        *(f"{name} runs on CPU {format_cpu_list(cpus)}" for name, cpus in graph.cpus.items()),
    ]
