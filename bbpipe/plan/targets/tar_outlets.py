"""Plans where a tar backup's archives go: into a folder, into a remote store, or to stdout."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from msgspec.structs import replace

from bbpipe.pipeline.quantities import MIB, format_bytes
from bbpipe.pipeline.roles import Role
from bbpipe.pipeline.stage import Undo
from bbpipe.plan.base import Flow, Inlets, Plan
from bbpipe.plan.targets.site import plan_site
from bbpipe.plan.targets.writers import Writers, fit_ring, wal_ring_shape
from bbpipe.repository.claim import Claim
from bbpipe.repository.stores.base import RemoteStore, Store
from bbpipe.repository.stores.folder import Folder
from bbpipe.stages.chain import Chain
from bbpipe.stages.filters.unfinished import Unfinished
from bbpipe.stages.records import RECORD_BYTES
from bbpipe.stages.targets.claimant import Claimant
from bbpipe.stages.targets.finish.tar_folder import TarFolderLayout
from bbpipe.stages.targets.output import Output
from bbpipe.stages.targets.upload.parts import UploadShape
from bbpipe.stages.targets.upload.remote_backup import RemoteBackup
from bbpipe.stages.targets.upload.stage import Upload

MAX_PART_BYTES = 512 * MIB
MAX_PARTS_IN_FLIGHT = 16
HELD_WAL_BYTES = 1024 * MIB
"""The largest object of WAL under a named replication slot, which holds that WAL until the object is complete."""


class Outlet(ABC):
    """A destination for whole archives. `connect` is called once, and adds the outlet's stages to the graph."""

    undo_steps: Sequence[Undo] = ()

    @abstractmethod
    def connect(self, flow: Flow, share: float) -> Inlets:
        """`share` is the part of the ring memory that the outlet may use. A compressor takes the rest."""


class FolderOutlet(Outlet):
    def __init__(self, plan: Plan, *, is_compressed: bool) -> None:
        self._plan = plan
        self._is_compressed = is_compressed
        self._site = plan_site(plan)
        self._writers = Writers(plan, self._site)

    def connect(self, flow: Flow, share: float) -> Inlets:
        job, writers = self._plan.job, self._writers
        syncs = job.io.sync != "off"
        claimant = _claimant(self._plan, Folder(job.target.path, syncs=syncs), flow)
        lanes = [lane.behind(Unfinished) for lane in writers.lanes(1, share=share)]
        wal = writers.wal_lane().behind(Unfinished) if flow.streams_wal else None
        size_is_known = not (self._is_compressed or job.source.compression or job.source.incremental_from)
        layout = TarFolderLayout(site=self._site, claimant=claimant, syncs=syncs, size_is_known=size_is_known)
        writers.finish_with(layout)
        self.undo_steps = [layout.undo]
        return Inlets(lanes=lanes, wal=wal, note=claimant, is_durable=syncs)


class RemoteOutlet(Outlet):
    def __init__(self, plan: Plan, store: RemoteStore) -> None:
        self._plan = plan
        self._store = store
        self._limits = store.upload_limits()

    def connect(self, flow: Flow, share: float) -> Inlets:
        plan, limits, memory_bytes = self._plan, self._limits, self._plan.tuning.ring_bytes(share)
        in_flight = min(MAX_PARTS_IN_FLIGHT, max(2, memory_bytes // (8 * MIB) - 1))
        most_bytes = min(MAX_PART_BYTES, limits.max_object_bytes, memory_bytes // (in_flight + 1) // MIB * MIB)
        part_bytes = max(limits.min_part_bytes, _power_of_two_up_to(most_bytes))
        plan.choices.append(f"upload: {in_flight} parts of {format_bytes(part_bytes)} at a time")

        claimant = _claimant(plan, self._store, flow)
        backup = RemoteBackup(store=self._store, claimant=claimant, keep_failed=plan.job.target.keep_failed)
        self.undo_steps = [backup.undo]
        lane = self._upload(Role.UPLOAD, _small_ring_shape(memory_bytes), self._shape(part_bytes, in_flight), backup)
        wal = None
        if flow.streams_wal:
            shape = self._shape(limits.min_part_bytes, 1, HELD_WAL_BYTES if plan.job.wal.slot else None)
            wal = self._upload(Role.WAL_UPLOAD, wal_ring_shape(plan), shape, None)
        return Inlets(lanes=[lane], wal=wal, note=claimant, is_durable=True)

    def _shape(self, part_bytes: int, in_flight: int, object_bytes: int | None = None) -> UploadShape:
        """Objects are as large as the store allows, unless `object_bytes` is less."""
        limits = self._limits
        object_bytes = min(object_bytes or limits.max_object_bytes, limits.max_object_bytes)
        parts_per_object = min(limits.max_parts, object_bytes // part_bytes)
        return UploadShape(part_bytes=part_bytes, parts_in_flight=in_flight, parts_per_object=parts_per_object)

    def _upload(
        self, role: Role, ring_shape: tuple[int, int], shape: UploadShape, backup: RemoteBackup | None
    ) -> Chain:
        graph = self._plan.graph
        ring = graph.ring(role.value, *ring_shape, RECORD_BYTES)
        graph.add(Upload(role=role, ring=ring, store=self._store, shape=shape, backup=backup))
        return Chain.into([ring])


class StdoutOutlet(Outlet):
    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def connect(self, flow: Flow, share: float) -> Inlets:
        plan = self._plan
        ring = plan.graph.ring(Role.OUTPUT.value, *_small_ring_shape(plan.tuning.ring_bytes(share)), RECORD_BYTES)
        plan.graph.add(Output(ring=ring, syncs=plan.job.io.sync != "off"))
        return Inlets(lanes=[Chain.into([ring])], wal=None)


def _claimant(plan: Plan, store: Store, flow: Flow) -> Claimant:
    claim = replace(Claim.of_this_process(), series=plan.series, parent_start=flow.parent_start)
    return Claimant(store, claim, expects_slot=bool(plan.job.wal.slot))


def _small_ring_shape(memory_bytes: int) -> tuple[int, int]:
    """Return the number and size of ring slots for a stage that copies each slot at once, and so needs only a few."""
    return fit_ring(min(memory_bytes, 5 * MIB), MIB)


def _power_of_two_up_to(number: int) -> int:
    return 1 << max(0, number.bit_length() - 1)
