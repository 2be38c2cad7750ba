"""The stage that makes a local target's directories, sizes and syncs its files, and commits it."""

import os
import time
from dataclasses import dataclass
from functools import partial

from bbpipe.pgformats.archives import UNKNOWN_SIZE
from bbpipe.pipeline.context import TICK_SECONDS, Context
from bbpipe.pipeline.errors import os_failure
from bbpipe.pipeline.memory import ALIGNMENT_BYTES
from bbpipe.pipeline.ring import Inbox, Ring
from bbpipe.pipeline.roles import Role
from bbpipe.pipeline.stage import Stage
from bbpipe.stages.facts import Phase, Step, Synced
from bbpipe.stages.records import Extent, Roots, decode_records
from bbpipe.stages.targets.finish.layout import Layout
from bbpipe.stages.targets.finish.syncer import Syncer, SyncMethod

DONE_SLOTS = 32
"""The slots in each ring from a writer to the finisher. They are enough for the writer to go on through a nap."""
NAP_SECONDS = 0.008


@dataclass(kw_only=True)
class Finish(Stage):
    """Takes the records of completed writes. A lane is the rings of the writers that share one producer."""

    lanes: list[list[Ring]]
    layout: Layout
    sync: SyncMethod
    role: Role = Role.FINISH

    def prepare(self, context: Context) -> None:
        self.layout.check(context)

    def run(self, context: Context) -> None:
        os.umask(0)
        roots = self.layout.make_roots(context)
        syncer = Syncer(roots, self.sync, context)
        context.post(roots)
        followers = [partial(_Lane(roots, syncer, context).follow, Inbox(lane, context)) for lane in self.lanes]
        joins = [context.spawn(follow, "lane") for follow in followers[1:]]
        followers[0]()
        for join in joins:
            join()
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


class _Lane:
    def __init__(self, roots: Roots, syncer: Syncer, context: Context) -> None:
        self._context = context
        self._roots = roots
        self._syncer = syncer
        self._grown = False

    def follow(self, inbox: Inbox) -> None:
        while not inbox.ended:
            records, slots = [], 0
            while slots < DONE_SLOTS and (slot := inbox.take(0 if slots else TICK_SECONDS)):
                records += decode_records(slot.records)
                inbox.release(slot)
                slots += 1
            for record in records:
                if type(record) is Extent and not record.is_small:
                    self._settle_size(record)
            self._syncer.take(records)
            if slots < DONE_SLOTS // 2 and not inbox.ended:
                # Waking for each slot would cost more than all else that this stage does.
                with self._context.timed(self._context.starved):
                    time.sleep(NAP_SECONDS)

    def _settle_size(self, extent: Extent) -> None:
        """Cut off the padding of the last write, and whatever was preallocated beyond it."""
        self._grown |= extent.size == UNKNOWN_SIZE
        if extent.closes and (self._grown or extent.size % ALIGNMENT_BYTES or extent.keep_bytes is not None):
            self._grown = False
            path = os.path.join(self._roots.paths[extent.root], extent.path)
            try:
                if os.stat(path).st_size != extent.size:
                    os.truncate(path, extent.size)
            except OSError as error:
                raise os_failure("set the size of", path, error) from None
