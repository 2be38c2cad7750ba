"""Turns a job into a graph of stages. All choices are made here, once."""

import importlib
import time

from bbpipe.config import Job
from bbpipe.pipeline.errors import encodable
from bbpipe.pipeline.host.limits import format_cpu_list
from bbpipe.pipeline.quantities import format_bytes
from bbpipe.plan.base import Plan, TargetPlan
from bbpipe.plan.settle import absolute_location, local_paths, settle
from bbpipe.sizing.placement import place
from bbpipe.sizing.tuning import tune

_TARGET_MODULES = {"server": "blackhole", "server-blackhole": "blackhole"}


def make_plan(job: Job) -> Plan:
    path, job = job.target.path, settle(job, time.time())
    plan = Plan(job, tune(job.io, local_paths(job), shares_host=job.source.type == "local"))
    plan.series = encodable(absolute_location(path)) if "{time}" in path else None
    # Each kind of job loads only the libraries that it needs.
    target_module = importlib.import_module(
        f"bbpipe.plan.targets.{_TARGET_MODULES.get(job.target.type, job.target.type)}"
    )
    target: TargetPlan = target_module.plan_target(plan)
    importlib.import_module(f"bbpipe.plan.sources.{job.source.type}").plan_source(plan, target)
    target.complete()
    graph = plan.graph
    graph.cpus = place([stage.name for stage in graph.stages], job.io.cpus)
    plan.choices += [
        *plan.tuning.reasons,
        f"stages: {', '.join(stage.name for stage in graph.stages)}",
        f"rings: {len(graph.rings)}, of {format_bytes(sum(ring.memory_bytes for ring in graph.rings))} together",
        *(f"{name} runs on CPU {format_cpu_list(cpus)}" for name, cpus in graph.cpus.items()),
    ]
    return plan
