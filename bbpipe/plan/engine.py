"""Chooses the I/O engine for the paths that a job reads or writes."""

from bbpipe.pipeline.engines import EngineChoice
from bbpipe.pipeline.host.filesystem import filesystem_type
from bbpipe.plan.base import Plan


def choose_engine(plan: Plan, paths: list[str]) -> EngineChoice:
    if plan.job.io.engine == "auto" and any(filesystem_type(path) == "fuse" for path in paths):
        plan.notice("io_uring has corrupted files on FUSE filesystems; using threads instead")
        return "threads"
    return plan.job.io.engine
