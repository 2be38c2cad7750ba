"""The targets that keep nothing on this host."""

from bbpipe.plan.base import Plan, Target
from stages.files.sink import Discard, SinkFactory


class _Nowhere(Target):
    unpacks = True

    def inlets(self, count: int, *, patching: bool = False) -> list[SinkFactory]:
        return [Discard] * count

    def wal_inlet(self) -> SinkFactory:
        return Discard


def plan_target(plan: Plan) -> Target:
    return _Nowhere()
