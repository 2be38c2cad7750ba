"""Keeps a run's holds from its fork to its end, and adds those that depend on what the run meets."""

from bbpipe.pipeline.messages import Posted
from bbpipe.pipeline.supervisor import Outcome
from bbpipe.plan.base import Plan


class RunHolds:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def on_spawn(self) -> None:
        self._plan.holds.start_renewing()

    def on_fact(self, posted: Posted) -> None:
        pass

    def on_end(self, outcome: Outcome) -> None:
        """A restore that has finished its directory goes on holding the WAL that the server is to read."""
        plan, target = self._plan, self._plan.job.target
        if not outcome.failure and target.type == "directory" and "restore_command" in plan.recovery_settings:
            from bbpipe.plan.holds import hold_for_recovery

            hold_for_recovery(plan)
