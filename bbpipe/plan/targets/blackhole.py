"""The targets that keep nothing on this host: "blackhole", "server-blackhole" and "server"."""

from bbpipe.contracts.sink import Discard
from bbpipe.plan.base import Flow, Inlets, Plan, TargetPlan
from bbpipe.stages.filters.route import RouteToRoots
from bbpipe.stages.sinks.chain import Chain


class _Nowhere(TargetPlan):
    unpacks = True

    def __init__(self, lane: Chain) -> None:
        self._lane = lane

    def connect(self, flow: Flow) -> Inlets:
        wal = Chain(Discard) if flow.has_wal_chain else None
        return Inlets(lanes=[self._lane] * flow.lanes, wal=wal, session=self._lane if flow.has_session else None)


def plan_target(plan: Plan) -> TargetPlan:
    # A stored backup's files are routed as if into a directory, so that a verify refuses whatever a restore would.
    return _Nowhere(Chain(Discard, (RouteToRoots,) if plan.job.kind.reads_stored else ()))
