"""Plans the writers and the finisher of a target on this host."""

import grp
import os
import pwd
from functools import partial

from bbpipe.pipeline.errors import UsageError
from bbpipe.pipeline.host.filesystem import nearest_existing
from bbpipe.pipeline.host.geometry import find_geometry
from bbpipe.pipeline.memory import ALIGNMENT_BYTES, round_up
from bbpipe.pipeline.quantities import MIB, format_bytes
from bbpipe.pipeline.ring import Ring
from bbpipe.plan.base import Plan
from bbpipe.plan.engine import choose_engine
from bbpipe.plan.settle import local_paths
from bbpipe.sizing.tuning import GOOD_SLOTS, MIN_SLOTS, MIN_WRITE_BYTES
from bbpipe.stages.extents import ExtentSink
from bbpipe.stages.records import RECORD_BYTES, Owner
from bbpipe.stages.sink import SinkFactory
from bbpipe.stages.targets.finish.layout import Layout
from bbpipe.stages.targets.finish.stage import DONE_SLOTS, Finish
from bbpipe.stages.targets.write.stage import Write

WAL_SLOTS = 4


class Writers:
    def __init__(self, plan: Plan, layout: Layout) -> None:
        self._plan = plan
        self._layout = layout
        self._lanes: list[list[Ring]] = []
        self._engine = choose_engine(plan, local_paths(plan.job))
        self._direct = plan.job.io.direct
        block_bytes = max(find_geometry(path).logical_block_bytes for path in local_paths(plan.job))
        if block_bytes > ALIGNMENT_BYTES and self._direct != "off":
            cause = f"direct I/O needs sectors of at most 4 KiB, but the target's have {format_bytes(block_bytes)}"
            if self._direct == "on":
                raise UsageError(cause, 'set io.direct = "auto"')
            plan.notice(f"{cause}; writing through the page cache instead")
            self._direct = "off"

    def lanes(self, count: int, *, in_order: bool = False, share: float = 1) -> list[SinkFactory]:
        """A sink for each of that many producers. One that patches files needs its writes `in_order`.

        `share` is how much of the writers' ring memory they get.
        """
        tuning = self._plan.tuning
        each = 1 if in_order else max(1, tuning.writers // count)
        total = count * each
        slots, slot_bytes = tuning.writer_slots // total, tuning.write_bytes
        if total > tuning.writers or share < 1:
            slots, slot_bytes = fit_ring(int(tuning.writer_slots * slot_bytes * share) // total, slot_bytes)
        names = [f"write-{number}" for number in range(1, total + 1)] if total > 1 else ["write"]
        return [self._lane(names[first : first + each], slots, slot_bytes) for first in range(0, total, each)]

    def wal_lane(self) -> SinkFactory:
        return self._lane(["wal-write"], *wal_ring_shape(self._plan))

    def complete(self) -> None:
        self._plan.graph.stages.append(Finish(lanes=self._lanes, layout=self._layout, sync=self._plan.job.io.sync))

    def _lane(self, names: list[str], slots: int, slot_bytes: int) -> SinkFactory:
        graph = self._plan.graph
        rings = [graph.ring(name, slots, slot_bytes, RECORD_BYTES) for name in names]
        self._lanes.append([graph.ring(f"{name}-done", min(slots, DONE_SLOTS), 0, RECORD_BYTES) for name in names])
        for name, ring, done in zip(names, rings, self._lanes[-1], strict=True):
            graph.stages.append(
                Write(
                    name=name,
                    ring=ring,
                    done=done,
                    ledger=self._layout.ledger,
                    engine=self._engine,
                    direct=self._direct,
                    queue_depth=self._plan.tuning.queue_depth,
                )
            )
        return partial(ExtentSink, rings)


def fit_ring(memory_bytes: int, slot_bytes: int) -> tuple[int, int]:
    """The number and size of the slots for that much memory. They shrink rather than become too few."""
    while memory_bytes // (slot_bytes + RECORD_BYTES) < GOOD_SLOTS and slot_bytes > MIN_WRITE_BYTES:
        slot_bytes = max(MIN_WRITE_BYTES, round_up(slot_bytes // 2))
    return max(MIN_SLOTS, memory_bytes // (slot_bytes + RECORD_BYTES)), slot_bytes


def wal_ring_shape(plan: Plan) -> tuple[int, int]:
    """The number of slots, and their size."""
    slot_bytes = min(MIB // 2, max(MIN_WRITE_BYTES, plan.tuning.spare_bytes // 32 // ALIGNMENT_BYTES * ALIGNMENT_BYTES))
    return (WAL_SLOTS if plan.tuning.spare_bytes >= 4 * MIB else MIN_SLOTS), slot_bytes


def choose_owner(plan: Plan) -> Owner | None:
    """Who gets the files, if not the user who runs bbpipe."""
    target, is_root = plan.job.target, os.geteuid() == 0
    if target.owner:
        owner = _named_owner(target.owner)
        if not is_root and owner.uid != os.geteuid():
            raise UsageError("only root can give files to another user", f"run as {target.owner}, or as root")
    elif is_root:
        status = os.stat(nearest_existing(target.path))
        owner = Owner(status.st_uid, status.st_gid)
        if not owner.uid and target.type == "directory":
            plan.warn(
                "the files will belong to root, so no server can start on them",
                'set target.owner = "postgres"',
            )
    else:
        return None
    return None if (owner.uid, owner.gid) == (os.geteuid(), os.getegid()) else owner


def _named_owner(text: str) -> Owner:
    user, _, group = text.partition(":")
    try:
        if user.isdecimal() and group.isdecimal() and max(int(user), int(group)) < (1 << 32) - 1:
            return Owner(int(user), int(group))
        account = pwd.getpwuid(int(user)) if user.isdecimal() else pwd.getpwnam(user)
        return Owner(account.pw_uid, grp.getgrnam(group).gr_gid if group else account.pw_gid)
    except (KeyError, OverflowError):
        raise UsageError(
            f'target.owner "{text}" is not known on this host', 'give "user", "user:group" or "uid:gid"'
        ) from None
