"""Plans the comparing of a target directory's pages with a source's."""

import os
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from bbpipe.pipeline.context import Context
from bbpipe.pipeline.host.geometry import find_geometry
from bbpipe.pipeline.host.limits import find_limits
from bbpipe.pipeline.reads import ReadSettings
from bbpipe.plan.base import Plan
from bbpipe.sizing.reading import size_reads
from bbpipe.stages.filters.delta import Delta
from bbpipe.stages.sinks.chain import Link
from bbpipe.workdir.delta.own_pages import DiskPages, OwnPages
from bbpipe.workdir.delta.present import Present


class DeltaPlan:
    """Make it once the workdir is settled, and before the target is connected. It takes the directory's inventory."""

    def __init__(self, plan: Plan) -> None:
        workdir = plan.workdir
        assert workdir
        self.present = workdir.present = Present(workdir.state, plan.owner.uid if plan.owner else os.geteuid())
        places = [os.fsdecode(path) for path in workdir.state.roots.values()] or [plan.job.target.path]
        settings, _ = size_reads(plan.job.io, list(map(find_geometry, places)), find_limits(), plan.tuning.lanes)
        self.reads: ReadSettings = replace(settings, engine=plan.choose_engine(places), threads=None, is_live=False)
        self.own_pages: Callable[[Context], OwnPages] = partial(DiskPages, self.present, self.reads)
        plan.choices.append("delta: only the pages that the directory does not hold are written")

    def filter(self, own_pages: OwnPages | None = None) -> Link:
        """The filter for a lane. It reads the directory itself, unless it is given `own_pages`."""
        return partial(Delta, present=self.present, own_pages=(lambda _: own_pages) if own_pages else self.own_pages)
