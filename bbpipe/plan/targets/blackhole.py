"""The targets that keep nothing on this host."""

from bbpipe.pipeline.context import Context
from bbpipe.plan.base import Plan, TargetPlan
from bbpipe.stages.filters.route import RouteToRoots
from bbpipe.stages.sink import Discard, FileSink, SinkFactory


class _Nowhere(TargetPlan):
    unpacks = True

    def __init__(self, sink: SinkFactory) -> None:
        self._sink = sink

    def inlets(self, count: int, *, patching: bool = False) -> list[SinkFactory]:
        return [self._sink] * count

    def wal_inlet(self) -> SinkFactory:
        return Discard


def _as_into_a_directory(context: Context) -> FileSink:
    """So that verifying refuses whatever restoring would."""
    return RouteToRoots(Discard(context), context)


def plan_target(plan: Plan) -> TargetPlan:
    return _Nowhere(_as_into_a_directory if plan.job.source.type == "backup" else Discard)
