"""The filters that keep a replication slot moving while its WAL goes into an archive.

An archive holds bytes back until it has a whole frame, chunk, part or object. Compressed, each of those can stand for
any amount of WAL, all of which the server would have to keep.
"""

from bbpipe.contracts.directives import Milestone
from bbpipe.contracts.facts import BackupStarted, Delivered
from bbpipe.contracts.news import ObjectIsDue
from bbpipe.contracts.sink import FileSink, Filter
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.quantities import MIB

OBJECT_WAL_BYTES = 32 * MIB


class DeliverAtOnce(Filter):
    """Answers each milestone itself, for WAL that need not be durable before the commit.

    If the target stalls, its rings fill up, and no further milestone comes.
    """

    def milestone(self, milestone: Milestone) -> None:
        self.context.post(Delivered(milestone.stage, milestone.token))


class EndObjects(Filter):
    """Ends the object after each `OBJECT_WAL_BYTES` of WAL, since only a complete object is durable."""

    def __init__(self, onward: FileSink, context: Context) -> None:
        super().__init__(onward, context)
        self._ended_lsn = 0

    def milestone(self, milestone: Milestone) -> None:
        self.onward.milestone(milestone)
        self._ended_lsn = self._ended_lsn or self.context.wait(BackupStarted).lsn
        if milestone.token - self._ended_lsn >= OBJECT_WAL_BYTES:
            self._ended_lsn = milestone.token
            self.onward.tell(ObjectIsDue())
