"""Plans where a tar backup's archives go: into a folder, into a remote store, or to stdout."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from bbpipe.contracts.directives import DIRECTIVE_BYTES
from bbpipe.contracts.roles import Role
from bbpipe.pipeline.errors import UsageError
from bbpipe.pipeline.memory import ALIGNMENT_BYTES, round_up
from bbpipe.pipeline.quantities import MIB, format_bytes
from bbpipe.pipeline.ring import Ring
from bbpipe.pipeline.stage import stage_name, stage_numbers
from bbpipe.plan.base import Flow, Inlets, Plan
from bbpipe.plan.targets.encryption import encrypted_into
from bbpipe.plan.targets.writers import Writers, fit_ring
from bbpipe.repository.claim import Claim
from bbpipe.repository.names import UNFINISHED
from bbpipe.repository.stores.base import RemoteStore, Store
from bbpipe.repository.stores.folder import Folder
from bbpipe.stages.filters.route import Unfinished
from bbpipe.stages.filters.wal_release import EndObjects
from bbpipe.stages.sinks.chain import Chain
from bbpipe.stages.targets.claimant import Claimant
from bbpipe.stages.targets.finish.tar_folder import TarFolderLayout
from bbpipe.stages.targets.output import Output
from bbpipe.stages.targets.upload.parts import Uploads, UploadShape
from bbpipe.stages.targets.upload.remote_backup import RemoteBackup
from bbpipe.stages.targets.upload.stage import Upload

if TYPE_CHECKING:
    from bbpipe.stages.deferred.encrypted_backup import EncryptedBackup

GOOD_PART_BYTES, MAX_PART_BYTES = 8 * MIB, 512 * MIB
MIN_PARTS = 2
"""One is being sent while the other is being filled."""
DEFAULT_PARTS, PARTS_PER_UPLOADER = 32, 8
"""A store limits each connection, so this many parts are in memory, and all but the newest in flight."""
CPUS_PER_UPLOADER, MAX_UPLOADERS_OF_ONE_LANE = 4, 4
WAL_PARTS = 4
"""A whole segment comes at the backup's end, and goes up at once in so many parts."""
OPEN_SECONDS = 900


class Outlet(ABC):
    """A destination for whole archives. `connect` is called once, and adds the outlet's stages to the graph."""

    @abstractmethod
    def connect(self, flow: Flow, share: float, encrypted: "EncryptedBackup | None") -> Inlets:
        """`share` is the part of the ring memory that the outlet may use. Compressors take the rest.

        There is just one lane in the result, which all the flow's lanes share.
        """


class FolderOutlet(Outlet):
    def __init__(self, plan: Plan, *, is_compressed: bool) -> None:
        self._plan = plan
        self._is_compressed = is_compressed
        self._writers = Writers(plan)

    def connect(self, flow: Flow, share: float, encrypted: "EncryptedBackup | None") -> Inlets:
        job, writers = self._plan.job, self._writers
        syncs = job.io.sync != "off"
        claimant = _claimant(self._plan, Folder(job.target.path, syncs=syncs))

        def into(rings: list[Ring], *, has_several_lanes: bool) -> Chain:
            if encrypted:
                return encrypted_into(rings, encrypted, has_several_lanes=has_several_lanes, suffix=UNFINISHED)
            return _stream_into(rings, has_several_lanes=has_several_lanes).behind(Unfinished)

        lanes = [into(writers.for_one_stream(flow.lanes, share), has_several_lanes=flow.has_session)]
        wal = into(writers.small_rings(Role.WAL_WRITE), has_several_lanes=False) if flow.has_wal_chain else None
        size_is_known = not (self._is_compressed or job.source.compression or job.source.incremental_from)
        layout = TarFolderLayout(
            site=self._writers.site,
            claimant=claimant,
            encrypted=encrypted,
            syncs=syncs,
            size_is_known=size_is_known,
        )
        writers.finish_with(layout)
        self._plan.graph.undo_steps.append(layout.undo)
        return Inlets(lanes=lanes, wal=wal, tenure=claimant, is_durable=syncs)


class RemoteOutlet(Outlet):
    def __init__(self, plan: Plan, store: RemoteStore) -> None:
        self._plan = plan
        self._store = store
        self._limits = store.upload_limits()

    def connect(self, flow: Flow, share: float, encrypted: "EncryptedBackup | None") -> Inlets:
        plan = self._plan
        claimant = _claimant(plan, self._store)
        backup = RemoteBackup(
            store=self._store,
            claimant=claimant,
            keep_failed=plan.job.target.keep_failed,
            encrypted=encrypted,
        )
        plan.graph.undo_steps.append(backup.undo)
        uploaders, parts, part_bytes = self._size_parts(flow, share)
        plan.choices.append(
            f"upload: {uploaders * parts} parts of {format_bytes(part_bytes)} at a time, from {uploaders} process(es)"
        )
        # An age file can end only where it is made, so the uploaders must leave its end to the lanes.
        is_age = bool(encrypted) or flow.largest_object_bytes is not None
        shape = self._shape(parts, part_bytes, is_age=is_age)
        if (flow.largest_object_bytes or 0) > shape.parts_per_object * part_bytes:
            raise _too_large(flow.largest_object_bytes or 0)
        rings = self._upload(Role.UPLOAD, uploaders, part_bytes, shape, backup)
        lane, wal = _parts_into(rings, shape, encrypted, has_several_lanes=flow.has_session), None
        if flow.has_wal_chain:
            has_room = plan.tuning.store_limit_bytes >= 2 * DEFAULT_PARTS * self._limits.min_part_bytes
            parts = WAL_PARTS if has_room else MIN_PARTS
            shape = self._shape(parts, self._limits.min_part_bytes, is_age=is_age)
            rings = self._upload(Role.WAL_UPLOAD, 1, self._limits.min_part_bytes, shape, None)
            wal = _parts_into(rings, shape, encrypted, has_several_lanes=False)
            if plan.job.wal.slot:
                wal = wal.behind(EndObjects)
        give_up_seconds = self._store.give_up_seconds
        return Inlets(lanes=[lane], wal=wal, tenure=claimant, is_durable=True, give_up_seconds=give_up_seconds)

    def _size_parts(self, flow: Flow, share: float) -> tuple[int, int, int]:
        """Return the number of uploaders, how many parts each holds, and the size of a part."""
        tuning, limits = self._plan.tuning, self._limits
        uploaders = max(flow.lanes, min(MAX_UPLOADERS_OF_ONE_LANE, tuning.usable_cpus // CPUS_PER_UPLOADER))
        wanted_parts = uploaders * max(PARTS_PER_UPLOADER, math.ceil(DEFAULT_PARTS / uploaders))
        # The WAL's parts are larger than the ring that the budget has room for.
        wal_bytes = max(0, MIN_PARTS * limits.min_part_bytes - tuning.spare_bytes // 2) if flow.has_wal_chain else 0
        memory_bytes = max(
            tuning.ring_bytes(share) - wal_bytes, min(tuning.store_limit_bytes, wanted_parts * GOOD_PART_BYTES)
        )
        most_bytes = min(MAX_PART_BYTES, limits.max_object_bytes, memory_bytes // wanted_parts)
        part_bytes = max(limits.min_part_bytes, _power_of_two_up_to(most_bytes), self._least_part_bytes(flow))
        parts = min(wanted_parts, max(MIN_PARTS, memory_bytes // part_bytes))
        uploaders = min(uploaders, parts // MIN_PARTS)
        return uploaders, parts // uploaders, part_bytes

    def _least_part_bytes(self, flow: Flow) -> int:
        """An object that is encrypted already cannot be divided, so it must fit into one upload."""
        limits, largest_bytes = self._limits, flow.largest_object_bytes or 0
        part_bytes = round_up(math.ceil(largest_bytes / limits.max_parts), MIB)
        if part_bytes > MAX_PART_BYTES:
            raise _too_large(largest_bytes)
        return part_bytes

    def _shape(self, parts: int, part_bytes: int, *, is_age: bool) -> UploadShape:
        """Objects are as large as the store allows."""
        limits = self._limits
        return UploadShape(
            parts_in_flight=parts,
            parts_per_object=min(limits.max_parts, limits.max_object_bytes // part_bytes),
            open_seconds=math.inf if is_age else OPEN_SECONDS,
        )

    def _upload(
        self, role: Role, uploaders: int, part_bytes: int, shape: UploadShape, backup: RemoteBackup | None
    ) -> list[Ring]:
        """Add the stages for one stream."""
        graph, uploads, rings = self._plan.graph, Uploads(self._store, shape, uploaders), list[Ring]()
        for number in stage_numbers(uploaders):
            ring = graph.ring(
                stage_name(role, number), shape.parts_in_flight, part_bytes, ALIGNMENT_BYTES, in_shm=False
            )
            graph.add(Upload(role=role, number=number, ring=ring, uploads=uploads, backup=None if rings else backup))
            rings.append(ring)
        return rings


class StdoutOutlet(Outlet):
    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def connect(self, flow: Flow, share: float, encrypted: "EncryptedBackup | None") -> Inlets:
        plan = self._plan
        # The stage copies each slot at once, and so needs only a few.
        shape = fit_ring(min(plan.tuning.ring_bytes(share), 5 * MIB), MIB)
        ring = plan.graph.ring(Role.OUTPUT.value, *shape, DIRECTIVE_BYTES)
        plan.graph.add(Output(ring=ring, syncs=plan.job.io.sync != "off"))
        if encrypted:
            return Inlets(lanes=[encrypted_into([ring], encrypted, has_several_lanes=flow.has_session)], wal=None)
        return Inlets(lanes=[_stream_into([ring], has_several_lanes=flow.has_session)], wal=None)


def _too_large(object_bytes: int) -> UsageError:
    return UsageError(
        f"an encrypted object of {format_bytes(object_bytes)} is too large for one upload to this store",
        "give an identity and the recipients, so that it can be encrypted anew as several objects",
    )


def _parts_into(
    rings: Sequence[Ring], shape: UploadShape, encrypted: "EncryptedBackup | None", *, has_several_lanes: bool
) -> Chain:
    if not encrypted:
        return Chain.spliced_into(rings, has_several_lanes=has_several_lanes)
    most_bytes = shape.parts_per_object * rings[0].slot_bytes
    return encrypted_into(
        rings, encrypted, has_several_lanes=has_several_lanes, most_bytes=most_bytes, open_seconds=OPEN_SECONDS
    )


def _stream_into(rings: Sequence[Ring], *, has_several_lanes: bool) -> Chain:
    """Only a lane that is alone can hand on a slot that is not full, when its source pauses."""
    return Chain.spliced_into(rings, has_several_lanes=True) if has_several_lanes else Chain.into(rings)


def _claimant(plan: Plan, store: Store) -> Claimant:
    parent_start = plan.parent.summary.start if plan.parent else None
    claim = replace(Claim.of_this_process(), series=plan.series, parent_start=parent_start)
    return Claimant(store, claim, expects_slot=bool(plan.job.wal.slot))


def _power_of_two_up_to(number: int) -> int:
    return 1 << max(0, number.bit_length() - 1)
