"""Plans where a tar backup's archives go: into a folder, into a remote store, or to stdout."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

from msgspec.structs import replace

from bbpipe.pipeline.memory import ALIGNMENT_BYTES
from bbpipe.pipeline.quantities import MIB, format_bytes
from bbpipe.pipeline.ring import Ring
from bbpipe.pipeline.roles import Role, stage_name, stage_numbers
from bbpipe.pipeline.stage import Undo
from bbpipe.plan.base import Flow, Inlets, Plan
from bbpipe.plan.targets.site import plan_site
from bbpipe.plan.targets.writers import Writers, fit_ring
from bbpipe.repository.claim import Claim
from bbpipe.repository.stores.base import RemoteStore, Store
from bbpipe.repository.stores.folder import Folder
from bbpipe.stages.chain import Chain
from bbpipe.stages.filters.unfinished import Unfinished
from bbpipe.stages.range_log import RangeLog
from bbpipe.stages.records import RECORD_BYTES
from bbpipe.stages.targets.claimant import Claimant
from bbpipe.stages.targets.finish.tar_folder import TarFolderLayout
from bbpipe.stages.targets.output import Output
from bbpipe.stages.targets.upload.parts import Uploads, UploadShape
from bbpipe.stages.targets.upload.remote_backup import RemoteBackup
from bbpipe.stages.targets.upload.stage import Upload

GOOD_PART_BYTES, MAX_PART_BYTES = 8 * MIB, 512 * MIB
MIN_PARTS = 2
"""One is being sent while the other is being filled."""
DEFAULT_PARTS, PARTS_PER_UPLOADER = 32, 8
"""A store limits each connection, so this many parts are in memory, and all but the newest in flight."""
CPUS_PER_UPLOADER, MAX_UPLOADERS_OF_ONE_LANE = 4, 4
WAL_PARTS = 4
"""A whole segment comes at the backup's end, and goes up at once in so many parts."""
OPEN_SECONDS = 900
HELD_WAL_BYTES = 1024 * MIB
"""The largest object of WAL under a named replication slot, which holds that WAL until the object is complete."""


class Outlet(ABC):
    """A destination for whole archives. `connect` is called once, and adds the outlet's stages to the graph."""

    undo_steps: Sequence[Undo] = ()

    @abstractmethod
    def connect(self, flow: Flow, share: float) -> Inlets:
        """`share` is the part of the ring memory that the outlet may use. Compressors take the rest.

        There is just one lane in the result, which all the flow's lanes share.
        """


class FolderOutlet(Outlet):
    def __init__(self, plan: Plan, ranges: RangeLog | None, *, is_compressed: bool) -> None:
        self._plan = plan
        self._ranges = ranges
        self._is_compressed = is_compressed
        self._site = plan_site(plan)
        self._writers = Writers(plan, self._site)

    def connect(self, flow: Flow, share: float) -> Inlets:
        job, writers = self._plan.job, self._writers
        syncs = job.io.sync != "off"
        claimant = _claimant(self._plan, Folder(job.target.path, syncs=syncs), flow)
        lanes = [_stream_into(writers.for_one_stream(flow.lanes, share), flow).behind(Unfinished)]
        wal = writers.small_lane(Role.WAL_WRITE).behind(Unfinished) if flow.streams_wal else None
        size_is_known = not (self._is_compressed or job.source.compression or job.source.incremental_from)
        layout = TarFolderLayout(
            site=self._site, claimant=claimant, ranges=self._ranges, syncs=syncs, size_is_known=size_is_known
        )
        writers.finish_with(layout)
        self.undo_steps = [layout.undo]
        return Inlets(lanes=lanes, wal=wal, note=claimant, is_durable=syncs)


class RemoteOutlet(Outlet):
    def __init__(self, plan: Plan, store: RemoteStore, ranges: RangeLog | None) -> None:
        self._plan = plan
        self._ranges = ranges
        self._store = store
        self._limits = store.upload_limits()

    def connect(self, flow: Flow, share: float) -> Inlets:
        plan = self._plan
        claimant = _claimant(plan, self._store, flow)
        backup = RemoteBackup(
            store=self._store, claimant=claimant, keep_failed=plan.job.target.keep_failed, ranges=self._ranges
        )
        self.undo_steps = [backup.undo]
        uploaders, parts, part_bytes = self._size_parts(flow, share)
        plan.choices.append(
            f"upload: {uploaders * parts} parts of {format_bytes(part_bytes)} at a time, from {uploaders} process(es)"
        )
        rings = self._upload(Role.UPLOAD, uploaders, parts, part_bytes, None, backup)
        lane, wal = Chain.spliced_into(rings, has_several_lanes=flow.has_session), None
        if flow.streams_wal:
            object_bytes = HELD_WAL_BYTES if plan.job.wal.slot else None
            has_room = plan.tuning.store_limit_bytes >= 2 * DEFAULT_PARTS * self._limits.min_part_bytes
            parts = WAL_PARTS if has_room else MIN_PARTS
            rings = self._upload(Role.WAL_UPLOAD, 1, parts, self._limits.min_part_bytes, object_bytes, None)
            wal = Chain.spliced_into(rings, has_several_lanes=False)
        return Inlets(lanes=[lane], wal=wal, note=claimant, is_durable=True)

    def _size_parts(self, flow: Flow, share: float) -> tuple[int, int, int]:
        """Return the number of uploaders, how many parts each holds, and the size of a part."""
        tuning, limits = self._plan.tuning, self._limits
        uploaders = max(flow.lanes, min(MAX_UPLOADERS_OF_ONE_LANE, tuning.usable_cpus // CPUS_PER_UPLOADER))
        wanted_parts = uploaders * max(PARTS_PER_UPLOADER, math.ceil(DEFAULT_PARTS / uploaders))
        # The WAL's parts are larger than the ring that the budget has room for.
        wal_bytes = max(0, MIN_PARTS * limits.min_part_bytes - tuning.spare_bytes // 2) if flow.streams_wal else 0
        memory_bytes = max(
            tuning.ring_bytes(share) - wal_bytes, min(tuning.store_limit_bytes, wanted_parts * GOOD_PART_BYTES)
        )
        most_bytes = min(MAX_PART_BYTES, limits.max_object_bytes, memory_bytes // wanted_parts)
        part_bytes = max(limits.min_part_bytes, _power_of_two_up_to(most_bytes))
        parts = min(wanted_parts, max(MIN_PARTS, memory_bytes // part_bytes))
        uploaders = min(uploaders, parts // MIN_PARTS)
        return uploaders, parts // uploaders, part_bytes

    def _upload(
        self,
        role: Role,
        uploaders: int,
        parts: int,
        part_bytes: int,
        object_bytes: int | None,
        backup: RemoteBackup | None,
    ) -> list[Ring]:
        """Add the stages for one stream. Its objects are as large as the store allows, or `object_bytes` if less."""
        graph, limits = self._plan.graph, self._limits
        object_bytes = min(object_bytes or limits.max_object_bytes, limits.max_object_bytes)
        parts_per_object = min(limits.max_parts, object_bytes // part_bytes)
        shape = UploadShape(parts_in_flight=parts, parts_per_object=parts_per_object, open_seconds=OPEN_SECONDS)
        uploads, rings = Uploads(self._store, shape, uploaders), list[Ring]()
        for number in stage_numbers(uploaders):
            ring = graph.ring(stage_name(role, number), parts, part_bytes, ALIGNMENT_BYTES, in_shm=False)
            graph.add(Upload(role=role, number=number, ring=ring, uploads=uploads, backup=None if rings else backup))
            rings.append(ring)
        return rings


class StdoutOutlet(Outlet):
    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def connect(self, flow: Flow, share: float) -> Inlets:
        plan = self._plan
        ring = plan.graph.ring(Role.OUTPUT.value, *_small_ring_shape(plan.tuning.ring_bytes(share)), RECORD_BYTES)
        plan.graph.add(Output(ring=ring, syncs=plan.job.io.sync != "off"))
        return Inlets(lanes=[_stream_into([ring], flow)], wal=None)


def _stream_into(rings: Sequence[Ring], flow: Flow) -> Chain:
    """Only a lane that is alone can hand on a slot that is not full, when its source pauses."""
    return Chain.spliced_into(rings, has_several_lanes=True) if flow.has_session else Chain.into(rings)


def _claimant(plan: Plan, store: Store, flow: Flow) -> Claimant:
    claim = replace(Claim.of_this_process(), series=plan.series, parent_start=flow.parent_start)
    return Claimant(store, claim, expects_slot=bool(plan.job.wal.slot))


def _small_ring_shape(memory_bytes: int) -> tuple[int, int]:
    """Return the number and size of ring slots for a stage that copies each slot at once, and so needs only a few."""
    return fit_ring(min(memory_bytes, 5 * MIB), MIB)


def _power_of_two_up_to(number: int) -> int:
    return 1 << max(0, number.bit_length() - 1)
