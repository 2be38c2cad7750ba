"""Sizes a job for its source, this host and its disks."""

from bbpipe.config import Job
from bbpipe.pipeline.host.geometry import find_geometry
from bbpipe.pipeline.host.limits import find_limits
from bbpipe.plan.base import source_kind
from bbpipe.plan.settle import local_paths
from bbpipe.sizing.tuning import Tuning, choose_tuning


def tune(job: Job) -> Tuning:
    source = source_kind(job.source.type)
    limits, geometries = find_limits(), [find_geometry(each) for each in local_paths(job)]
    lanes, lane_bytes = source.lanes(job, limits), source.lane_bytes(job)
    return choose_tuning(job.io, geometries, limits, shares_host=source.shares_host, lanes=lanes, lane_bytes=lane_bytes)
