"""Sizes the reads and the compression of a backup that shares its host with the database."""

from collections.abc import Sequence

from bbpipe.config import Io
from bbpipe.pgformats.relations import PAGE_BYTES
from bbpipe.pipeline.host.geometry import Geometry
from bbpipe.pipeline.host.limits import Limits
from bbpipe.pipeline.memory import round_up
from bbpipe.pipeline.quantities import MIB, format_bytes
from bbpipe.pipeline.reads import ReadSettings

DENSE_NVME_FAMILIES = ("i8g", "i8ge", "i7i", "i7ie")
READS_IN_FLIGHT, READS_FOR_EACH_LANE = 16, 4
MAX_DEFAULT_LANES = 16
QUEUE_DEPTH = 128
"""The queue is much deeper than READS_IN_FLIGHT for the sake of incremental backups, which read scattered blocks."""
MEMORY_SHARE = 0.025
"""The share of memory for read buffers. The rings may take the same share, so together they stay within 5%."""


def polite_cpus(limits: Limits) -> int:
    """Return how many CPUs to use beside the server.

    That is half of them, but all of them on a host that has hardly any, or whose disks can outrun them all.
    """
    takes_all = limits.usable_cpus <= 2 or limits.machine.partition(".")[0] in DENSE_NVME_FAMILIES
    return limits.usable_cpus if takes_all else limits.usable_cpus // 2


def polite_lanes(limits: Limits) -> int:
    """Return how many lanes to read with. Each has a compressor or a writer too, which share those CPUs."""
    cpus = polite_cpus(limits)
    return min(MAX_DEFAULT_LANES, cpus, max(2, cpus // 2))


def size_reads(
    io: Io, geometries: Sequence[Geometry], limits: Limits, lanes: int = 1
) -> tuple[ReadSettings, list[str]]:
    """Return the settings with which each lane reads the data directory, and lines for the plan that explain them."""
    members = max(geometry.data_members for geometry in geometries) if io.stripe_sizing else 1
    budget_bytes = int(limits.memory_bytes * MEMORY_SHARE) // lanes
    read_bytes, why = (
        members * MIB,
        f"1 MiB for each of {members} disk(s)" if io.stripe_sizing else "io.stripe_sizing is off",
    )
    if io.read_size:
        read_bytes, why = io.read_size, "set by io.read_size"
    elif 2 * read_bytes > budget_bytes:
        read_bytes, why = budget_bytes // 2, "made smaller to fit the memory"
    read_bytes = round_up(read_bytes, PAGE_BYTES)
    settings = ReadSettings(
        engine=io.engine,
        direct=io.direct,
        read_bytes=read_bytes,
        memory_bytes=max(
            2 * read_bytes, min(budget_bytes, max(READS_FOR_EACH_LANE, READS_IN_FLIGHT // lanes) * read_bytes)
        ),
        queue_depth=io.queue_depth or QUEUE_DEPTH,
        threads=max(1, polite_cpus(limits) // lanes),
        is_live=True,
    )
    return settings, [
        *dict.fromkeys(f"source storage at {geometry.path}: {geometry.describe()}" for geometry in geometries),
        f"read size: {format_bytes(read_bytes)} ({why}), with {format_bytes(lanes * settings.memory_bytes)} in flight",
    ]
