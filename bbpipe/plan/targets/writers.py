"""Plans the write stages and the finish stage of a target on this host."""

import os
from collections.abc import Sequence

from bbpipe.contracts.directives import DIRECTIVE_BYTES
from bbpipe.contracts.roles import Role
from bbpipe.pipeline.errors import UsageError
from bbpipe.pipeline.host.geometry import find_geometry
from bbpipe.pipeline.memory import ALIGNMENT_BYTES, round_up
from bbpipe.pipeline.quantities import MIB, format_bytes
from bbpipe.pipeline.ring import Ring
from bbpipe.pipeline.stage import stage_name, stage_numbers
from bbpipe.plan.base import Plan
from bbpipe.plan.settle import local_paths
from bbpipe.plan.targets.owner import choose_owner
from bbpipe.sizing.tuning import GOOD_SLOTS, MIN_SLOTS, MIN_WRITE_BYTES
from bbpipe.stages.sinks.chain import Chain
from bbpipe.stages.targets.finish.layout import Layout
from bbpipe.stages.targets.finish.site import Site
from bbpipe.stages.targets.finish.stage import DONE_SLOTS, Finish
from bbpipe.stages.targets.write.stage import Write

WAL_SLOTS = 4


class Writers:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        plan.owner, target = choose_owner(plan), plan.job.target
        self.site = Site(path=os.fsencode(target.path), owner=plan.owner, keep_failed=target.keep_failed)
        self._lanes: list[list[Ring]] = []
        self._engine = plan.choose_engine(local_paths(plan.job))
        self._direct = plan.job.io.direct
        block_bytes = max(find_geometry(path).logical_block_bytes for path in local_paths(plan.job))
        if block_bytes > ALIGNMENT_BYTES and self._direct != "off":
            cause = f"direct I/O needs sectors of at most 4 KiB, but the target's have {format_bytes(block_bytes)}"
            if self._direct == "on":
                raise UsageError(cause, 'set io.direct = "auto"')
            plan.notice(f"{cause}; writing through the page cache instead")
            self._direct = "off"

    def lanes(self, count: int) -> list[Chain]:
        """Add writers for `count` producers, and return a chain for each producer."""
        each = max(1, self._plan.tuning.writers // count)
        total = count * each
        numbers, shape = stage_numbers(total), self._ring_shape(total, 1)
        return [Chain.into(self._lane(Role.WRITE, numbers[at : at + each], *shape)) for at in range(0, total, each)]

    def for_one_stream(self, lanes: int, share: float) -> list[Ring]:
        """Add writers for what so many lanes put together, and return their rings, which get that share of memory."""
        total = self._plan.job.io.writers or max(self._plan.tuning.writers, lanes)
        return self._lane(Role.WRITE, stage_numbers(total), *self._ring_shape(total, share))

    def small_lane(self, role: Role) -> Chain:
        return Chain.into(self.small_rings(role))

    def small_rings(self, role: Role) -> list[Ring]:
        return self._lane(role, [None], *wal_ring_shape(self._plan))

    def finish_with(self, layout: Layout) -> None:
        """Add the finish stage. Call this once all the lanes are planned."""
        self._plan.graph.add(Finish(lanes=self._lanes, layout=layout, sync=self._plan.job.io.sync))

    def _ring_shape(self, writers: int, share: float) -> tuple[int, int]:
        tuning = self._plan.tuning
        if writers > tuning.writers or share < 1:
            return fit_ring(tuning.ring_bytes(share) // writers, tuning.write_bytes)
        return tuning.writer_slots // writers, tuning.write_bytes

    def _lane(self, role: Role, numbers: Sequence[int | None], slots: int, slot_bytes: int) -> list[Ring]:
        graph, names = self._plan.graph, [stage_name(role, number) for number in numbers]
        rings = [graph.ring(name, slots, slot_bytes, DIRECTIVE_BYTES) for name in names]
        self._lanes.append([graph.ring(f"{name}-done", min(slots, DONE_SLOTS), 0, DIRECTIVE_BYTES) for name in names])
        for number, ring, done in zip(numbers, rings, self._lanes[-1], strict=True):
            graph.add(
                Write(
                    role=role,
                    number=number,
                    ring=ring,
                    done=done,
                    ledger=self.site.ledger,
                    engine=self._engine,
                    direct=self._direct,
                    queue_depth=self._plan.tuning.queue_depth,
                )
            )
        return rings


def fit_ring(memory_bytes: int, slot_bytes: int) -> tuple[int, int]:
    """Return the number and size of ring slots that fit the memory. Slots shrink rather than become too few."""
    while memory_bytes // (slot_bytes + DIRECTIVE_BYTES) < GOOD_SLOTS and slot_bytes > MIN_WRITE_BYTES:
        slot_bytes = max(MIN_WRITE_BYTES, round_up(slot_bytes // 2))
    return max(MIN_SLOTS, memory_bytes // (slot_bytes + DIRECTIVE_BYTES)), slot_bytes


def wal_ring_shape(plan: Plan) -> tuple[int, int]:
    """Return the number and size of the slots in a ring that carries WAL."""
    slot_bytes = min(MIB // 2, max(MIN_WRITE_BYTES, plan.tuning.spare_bytes // 32 // ALIGNMENT_BYTES * ALIGNMENT_BYTES))
    return (WAL_SLOTS if plan.tuning.spare_bytes >= 4 * MIB else MIN_SLOTS), slot_bytes
