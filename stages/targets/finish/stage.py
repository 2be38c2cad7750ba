"""The stage that makes a local target's directories, sizes and syncs its files, and commits it."""

import os
import time
from dataclasses import dataclass

from bbpipe.contracts.facts import Phase, Step, Synced
from bbpipe.contracts.roles import Role
from bbpipe.pipeline.context import TICK_SECONDS, Context
from bbpipe.pipeline.ring import Ring
from bbpipe.pipeline.stage import Stage
from bbpipe.stages.targets.finish.lane import Lane
from bbpipe.stages.targets.finish.layout import Layout
from bbpipe.stages.targets.finish.syncer import Syncer, SyncMethod

DONE_SLOTS = 32
"""The most slots in a ring from a writer to the finisher."""
STRAGGLER_SECONDS = 0.015
"""How soon to look again for a writer's receipts, if a milestone of another writer in its lane may wait for them."""


@dataclass(kw_only=True)
class Finish(Stage):
    """Takes the directives of completed writes. A lane is the rings of the writers that share one producer."""

    lanes: list[list[Ring]]
    layout: Layout
    sync: SyncMethod
    role: Role = Role.FINISH

    def prepare(self, context: Context) -> None:
        self.layout.check(context)
        self.layout.foresee(context)

    def run(self, context: Context) -> None:
        os.umask(0)
        roots = self.layout.make_roots(context)
        lanes = [Lane(rings, roots, context) for rings in self.lanes]
        syncer = Syncer(
            roots, self.sync, lambda: [directive for lane in lanes for directive in lane.collect()], context
        )
        context.post(roots)
        _follow(lanes, syncer, context)
        context.post(Phase(Step.SYNCING))
        since = time.monotonic()
        with context.timed(context.blocked):
            self.layout.complete(roots, context, syncer)
            syncer.finish()
        if context.may_commit():
            self.layout.commit(context, syncer)
        else:
            self.layout.leave_unfinished(context)
        context.post(Synced(time.monotonic() - since))


def _follow(lanes: list[Lane], syncer: Syncer, context: Context) -> None:
    """Collect whenever a writer rings, and at each tick, until all writers have ended."""
    was_rung = False
    while not all(lane.ended for lane in lanes):
        since, is_hurried = time.monotonic(), was_rung and any(lane.awaits_writer for lane in lanes)
        was_rung = context.bell.acquire(STRAGGLER_SECONDS if is_hurried else TICK_SECONDS)
        while was_rung and context.bell.acquire(0):
            pass
        context.starved(time.monotonic() - since)
        syncer.collect()
    # It may be the syncer's thread that has seen the last end. This waits until that has sized the last files.
    syncer.collect()
