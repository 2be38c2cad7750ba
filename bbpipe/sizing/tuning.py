"""Sizes a job for its host: how many writers, how large their writes, and how much ring memory."""

import math
from collections.abc import Sequence

import msgspec

from bbpipe.config import Io
from bbpipe.contracts.directives import DIRECTIVE_BYTES
from bbpipe.pipeline.errors import UsageError
from bbpipe.pipeline.host.geometry import Geometry, find_geometry
from bbpipe.pipeline.host.limits import Limits, find_limits
from bbpipe.pipeline.memory import ALIGNMENT_BYTES, round_up
from bbpipe.pipeline.quantities import KIB, MIB, format_bytes
from bbpipe.sizing.reading import MEMORY_SHARE, polite_cpus

DEFAULT_MEMORY_BYTES = 48 * MIB
"""This is three quarters of the 64 MiB that /dev/shm has in a container by default."""
MIN_MEMORY_BYTES = 4 * MIB
DEFAULT_WRITE_BYTES = 2 * MIB
"""This is the size of one huge page."""
MIN_WRITE_BYTES = 128 * KIB
"""A ring slot cannot be smaller, because a small file must fit whole into one slot."""
MAX_WRITE_BYTES = 256 * MIB
MAX_STRIPED_WRITE_BYTES = 16 * MIB
MEMBER_BYTES = 8 * MIB
"""The ring memory for each disk of an array. Half of it is being written while the other half is being filled."""
LANE_BYTES, ARCHIVE_LANE_BYTES = 16 * MIB, 24 * MIB
"""The ring memory for each of several lanes. On the way into an archive, the bytes pass through two rings."""
MEMBERS_PER_WRITER = 3
MAX_DEFAULT_WRITERS = 8
MIN_SLOTS, GOOD_SLOTS = 2, 4
"""The fewest ring slots that a writer can work with, and the number that the sizing aims for."""
MIN_QUEUE_DEPTH, MAX_QUEUE_DEPTH = 64, 256


class Tuning(msgspec.Struct, frozen=True, kw_only=True):
    writers: int
    write_bytes: int
    """The size of a slot in the writers' rings, which is also the largest single write."""
    writer_slots: int
    """The number of slots in all the writers' rings together. It is a multiple of `writers`."""
    queue_depth: int
    """How many writes each writer may have in flight."""
    memory_bytes: int
    """The memory budget for all the rings together."""
    spare_bytes: int
    """The part of the budget that is left for rings other than the writers'."""
    store_limit_bytes: int
    """How much this host can spare beside that budget, for requests to a remote store. It is 0 if io.memory is set."""
    lanes: int
    """How many lanes the source would have. It may find that it needs fewer."""
    usable_cpus: int
    reasons: list[str]

    def ring_bytes(self, share: float) -> int:
        """That share of the memory which the writers' slots would take."""
        return int(self.writer_slots * self.write_bytes * share)


def tune(io: Io, paths: Sequence[str]) -> Tuning:
    """Size a job of one lane for this host. `paths` are the local directories that it writes, which need not exist."""
    return choose_tuning(io, [find_geometry(path) for path in paths], find_limits())


def choose_tuning(
    io: Io,
    geometries: Sequence[Geometry],
    limits: Limits,
    *,
    shares_host: bool = False,
    lanes: int = 1,
    lane_bytes: int = LANE_BYTES,
) -> Tuning:
    """A job that `shares_host` with the database takes less of its memory and its CPUs."""
    if not io.stripe_sizing:
        geometries = [Geometry(path=each.path, stripe_source="io.stripe_sizing is off") for each in geometries]
    # A job fills its targets one after another, so the widest of them decides.
    widest = max(geometries, key=lambda geometry: geometry.data_members, default=Geometry())
    alignment_bytes = max([ALIGNMENT_BYTES, *(geometry.alignment_bytes for geometry in geometries)])
    writers, writers_why = _choose_writers(io, widest, limits)
    write_bytes, write_why = _choose_write_bytes(io, widest, alignment_bytes)
    wanted_bytes = max(
        widest.data_members * MEMBER_BYTES,
        writers * _ring_bytes(GOOD_SLOTS, write_bytes),
        lanes * lane_bytes if lanes > 1 else 0,
    )
    host_share = MEMORY_SHARE if shares_host else 0.25
    memory_bytes, memory_why = _choose_memory(io, round_up(wanted_bytes * 3 // 2, MIB), limits, host_share)
    share_bytes = memory_bytes * 2 // 3

    def slots_each() -> int:
        return (share_bytes // writers - ALIGNMENT_BYTES) // (write_bytes + DIRECTIVE_BYTES)

    while slots_each() < GOOD_SLOTS and not io.write_size and write_bytes > MIN_WRITE_BYTES:
        write_bytes = max(MIN_WRITE_BYTES, round_up(write_bytes // 2, alignment_bytes))
        write_why = "made smaller to fit the ring memory"
    while slots_each() < GOOD_SLOTS and not io.writers and writers > 1:
        writers, writers_why = writers - 1, "no more fit the ring memory"
    if slots_each() < MIN_SLOTS:
        needed_bytes = round_up(writers * _ring_bytes(MIN_SLOTS, write_bytes) * 3 // 2, MIB)
        raise UsageError(
            f"{writers} writer(s) with writes of {format_bytes(write_bytes)} need {needed_bytes // MIB} MiB "
            f"of ring memory, but there is {format_bytes(memory_bytes)} ({memory_why})",
            "lower io.write_size or io.writers, or raise io.memory and the size of /dev/shm",
        )
    queue_depth = io.queue_depth or min(MAX_QUEUE_DEPTH, max(MIN_QUEUE_DEPTH, 2 * slots_each()))
    depth_why = "set by io.queue_depth" if io.queue_depth else "enough for every slot, or many small patches"
    return Tuning(
        writers=writers,
        write_bytes=write_bytes,
        writer_slots=writers * slots_each(),
        queue_depth=queue_depth,
        memory_bytes=memory_bytes,
        spare_bytes=memory_bytes - share_bytes,
        store_limit_bytes=0 if io.memory else int(limits.memory_bytes * host_share),
        lanes=lanes,
        usable_cpus=polite_cpus(limits) if shares_host else limits.usable_cpus,
        reasons=[
            f"host: {limits.describe()}",
            *dict.fromkeys(f"storage at {geometry.path}: {geometry.describe()}" for geometry in geometries),
            f"writers: {writers} ({writers_why})",
            f"write size: {format_bytes(write_bytes)} ({write_why})",
            f"queue depth: {queue_depth} for each writer ({depth_why})",
            f"ring memory: at most {format_bytes(memory_bytes)} ({memory_why})",
        ],
    )


def _ring_bytes(slots: int, write_bytes: int) -> int:
    return ALIGNMENT_BYTES + slots * (write_bytes + DIRECTIVE_BYTES)


def _choose_writers(io: Io, geometry: Geometry, limits: Limits) -> tuple[int, str]:
    if io.writers:
        return io.writers, "set by io.writers"
    wanted = min(MAX_DEFAULT_WRITERS, math.ceil(geometry.data_members / MEMBERS_PER_WRITER))
    # Two CPUs go to the stages that feed the writers.
    if wanted > (room := max(1, limits.usable_cpus - 2)):
        return room, f"the array could use {wanted}, but there are only {limits.usable_cpus} CPUs"
    if wanted == 1:
        return 1, f"one core feeds up to {MEMBERS_PER_WRITER} disks"
    return wanted, f"for {geometry.data_members} member disks"


def _choose_write_bytes(io: Io, geometry: Geometry, alignment_bytes: int) -> tuple[int, str]:
    if io.write_size:
        if io.write_size % alignment_bytes or not MIN_WRITE_BYTES <= io.write_size <= MAX_WRITE_BYTES:
            raise UsageError(
                f"io.write_size is {io.write_size} bytes, but must be a multiple of "
                f"{format_bytes(alignment_bytes)} from {format_bytes(MIN_WRITE_BYTES)} "
                f"to {format_bytes(MAX_WRITE_BYTES)}",
                'use a binary unit, as in "4MiB", or leave it out',
            )
        splits = geometry.stripe_bytes and io.write_size % geometry.stripe_bytes
        return io.write_size, "set by io.write_size" + ("; not a whole number of stripes" if splits else "")
    # Write whole stripes if possible, or else whole chunks. To write part of a stripe, a parity array must read first.
    for unit_bytes, name in ((geometry.stripe_bytes, "stripes"), (geometry.chunk_bytes, "chunks")):
        if 0 < (step_bytes := math.lcm(unit_bytes, alignment_bytes)) <= MAX_STRIPED_WRITE_BYTES:
            return round_up(DEFAULT_WRITE_BYTES, step_bytes), f"whole {name} of {format_bytes(unit_bytes)}"
    return round_up(DEFAULT_WRITE_BYTES, alignment_bytes), "the default"


def _choose_memory(io: Io, wanted_bytes: int, limits: Limits, share: float) -> tuple[int, str]:
    shm = f"/dev/shm has {format_bytes(limits.shm_free_bytes)} free"
    memory = f"this process may use {format_bytes(limits.memory_bytes)} of memory"
    grow_shm = "give /dev/shm more room (docker run --shm-size, or mount -o remount,size=1G /dev/shm)"
    if io.memory:
        asked = f"io.memory is {format_bytes(io.memory)}"
        if io.memory < MIN_MEMORY_BYTES:
            raise UsageError(f"{asked}, which is too little", f'set at least "{MIN_MEMORY_BYTES // MIB}MiB"')
        if io.memory > limits.memory_bytes:
            raise UsageError(f"{asked}, but {memory}", "lower io.memory, or raise the memory limit")
        if io.memory > limits.shm_free_bytes:
            raise UsageError(f"{asked}, but {shm}", f"lower io.memory, or {grow_shm}")
        return io.memory, "set by io.memory"
    if limits.shm_free_bytes * 3 // 4 < MIN_MEMORY_BYTES:
        raise UsageError(f"{shm}, which is too little for the rings", grow_shm)
    wanted = (DEFAULT_MEMORY_BYTES, "the default")
    if wanted_bytes > DEFAULT_MEMORY_BYTES:
        wanted = (wanted_bytes, "enough to keep every lane, writer and member disk busy")
    instead = f"{format_bytes(wanted[0])} would be better, but"
    return min(
        wanted,
        (limits.shm_free_bytes * 3 // 4, f"{instead} {shm}"),
        (max(MIN_MEMORY_BYTES, int(limits.memory_bytes * share)), f"{instead} {memory}"),
        key=lambda choice: choice[0],
    )
