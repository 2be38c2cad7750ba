"""Keeps a run's holds from its fork to its end, and leaves in its place what is to outlast it."""

from bbpipe.contracts.facts import TenureTaken
from bbpipe.pipeline.messages import Posted
from bbpipe.pipeline.supervisor import Outcome
from bbpipe.plan.base import Plan
from bbpipe.repository.location import Location
from bbpipe.stages.deferred.described import Described


class RunHolds:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._system_id: int | None = None

    def on_spawn(self) -> None:
        self._plan.holds.start_renewing()

    def on_fact(self, posted: Posted) -> None:
        if posted.read(TenureTaken):
            # If the place is new, it exists from now on.
            self._plan.holds.write_waiting()
        elif described := posted.read(Described):
            self._system_id = described.record.system_id

    def on_failure(self) -> None:
        """The clean-up removes a place that the run has made, which it can only do if no hold lies there."""
        self._plan.holds.release()

    def on_end(self, outcome: Outcome) -> None:
        """A finished backup marks its place. A restore goes on holding the WAL that the server is to read."""
        plan, target = self._plan, self._plan.job.target
        if outcome.failure or plan.is_dry_run:
            return
        if plan.job.kind.makes_archives and not (target.verbatim or Location(target.path).is_stdio):
            from bbpipe.plan.place import mark_place

            mark_place(plan, self._system_id)
        elif plan.job.kind.makes_directory and "restore_command" in plan.recovery_settings:
            from bbpipe.plan.holds import hold_for_recovery

            hold_for_recovery(plan)
