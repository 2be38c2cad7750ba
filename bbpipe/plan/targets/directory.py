"""The directory target."""

import os

from bbpipe.pipeline.errors import UsageError
from bbpipe.plan.base import Plan, TargetPlan
from bbpipe.plan.resume import can_resume, earlier_state
from bbpipe.plan.targets.writers import Writers, choose_owner
from bbpipe.stages.filters.route import RouteToRoots
from bbpipe.stages.sink import SinkFactory
from bbpipe.stages.targets.finish.directory import DirectoryLayout
from bbpipe.stages.targets.finish.journaled import JournaledLayout
from bbpipe.stages.workdir.journal import Journal
from bbpipe.stages.workdir.records import State


class _Directory(TargetPlan):
    unpacks = True

    def __init__(self, plan: Plan) -> None:
        job = plan.job
        layout = DirectoryLayout(
            path=os.fsencode(job.target.path),
            owner=choose_owner(plan),
            keep_failed=job.target.keep_failed,
            wal_path=os.fsencode(job.wal.dir) if job.wal.dir else None,
            mapping={os.fsencode(old): os.fsencode(new) for old, new in job.target.tablespaces.items()},
            recovery=plan.recovery,
            no_archive=job.target.no_archive,
        )
        if can_resume(plan) or job.wal.create_slot:
            layout = self.journaled = _with_journal(plan, layout)
        self._writers = Writers(plan, layout)

    def inlets(self, count: int, *, patching: bool = False) -> list[SinkFactory]:
        return [_routed(lane) for lane in self._writers.lanes(count, in_order=patching)]

    def wal_inlet(self) -> SinkFactory:
        return self._writers.wal_lane()

    def complete(self) -> None:
        self._writers.complete()


def _with_journal(plan: Plan, layout: DirectoryLayout) -> JournaledLayout:
    journal, control = Journal(layout.path), None
    state = earlier = earlier_state(plan, journal)
    if plan.job.target.refresh and not earlier:
        from bbpipe.plan.refresh import standby_state

        state, control = standby_state(journal)
    layout.has_own_configuration = bool(state and state.is_refresh)
    return JournaledLayout(
        **vars(layout),
        journal=journal,
        state=state or State(),
        can_resume=can_resume(plan),
        is_continued=earlier is not None,
        standby_control=control,
    )


def _routed(lane: SinkFactory) -> SinkFactory:
    return lambda context: RouteToRoots(lane(context), context)


def plan_target(plan: Plan) -> TargetPlan:
    job = plan.job
    if job.wal.dir in (job.target.path, os.path.join(job.target.path, "pg_wal")):
        raise UsageError("wal.dir is the data directory, or its pg_wal", "leave it out, or name another directory")
    return _Directory(plan)
