"""The tar target: a folder, a prefix in a remote store, or stdout."""

import dataclasses
import math
from functools import partial
from typing import TYPE_CHECKING

from bbpipe.contracts.directives import DIRECTIVE_BYTES
from bbpipe.contracts.roles import Role
from bbpipe.pgformats.relations import PAGE_BYTES
from bbpipe.pipeline.errors import UsageError, spell
from bbpipe.pipeline.quantities import MIB, format_bytes
from bbpipe.pipeline.stage import stage_name, stage_numbers
from bbpipe.plan.base import Flow, Inlets, Plan, TargetPlan
from bbpipe.plan.compression import client_method
from bbpipe.plan.single_run import hold_series
from bbpipe.plan.stores import store_at
from bbpipe.plan.targets.encryption import plan_encryption
from bbpipe.plan.targets.tar_outlets import FolderOutlet, Outlet, RemoteOutlet, StdoutOutlet
from bbpipe.plan.targets.writers import fit_ring, wal_ring_shape
from bbpipe.repository.location import Location
from bbpipe.repository.stores.base import RemoteStore
from bbpipe.stages.deferred.ending import is_map_a_member
from bbpipe.stages.deferred.map_log import MapLog, warn_of_no_room
from bbpipe.stages.deferred.wal_spool import SpoolSink, WalSpool
from bbpipe.stages.filters.configuration import WatchConfiguration
from bbpipe.stages.filters.control import NoteNonce
from bbpipe.stages.filters.map_members import MapMembers
from bbpipe.stages.filters.one_archive import OneArchive
from bbpipe.stages.filters.pack import Pack
from bbpipe.stages.filters.recovery import AddRecovery
from bbpipe.stages.filters.wal_release import DeliverAtOnce
from bbpipe.stages.sinks.chain import Chain
from bbpipe.stages.transforms.compress import Compress
from bbpipe.stages.transforms.framing import Framing

if TYPE_CHECKING:
    from bbpipe.stages.deferred.encrypted_backup import EncryptedBackup

FRAME_BYTES = 2 * MIB
OUTLET_SHARE = 0.4
"""With compression or lanes, the outlet gets this much of the ring memory, and the stages before it the rest."""


@dataclasses.dataclass(frozen=True)
class _Size:
    """The size of a compressor. Each slot of its ring holds one frame."""

    slots: int
    frame_bytes: int
    threads: int

    @classmethod
    def fitting(cls, memory_bytes: int, threads: int) -> "_Size":
        """Frames shrink until every thread can have one."""
        slots, frame_bytes = fit_ring(memory_bytes, FRAME_BYTES)
        while slots < threads + 2 and frame_bytes > MIB // 2:
            slots, frame_bytes = 2 * slots - 1, frame_bytes // 2
        threads = min(threads, max(1, slots - 1))
        return cls(slots, frame_bytes, threads)

    def trimmed(self) -> "_Size":
        """More slots than this are of use only while a lane waits for its turn."""
        return dataclasses.replace(self, slots=min(self.slots, 2 * self.threads + 2))


class _Tar(TargetPlan):
    """Packs the files, compresses the archives if the job asks for that, and gives them to an outlet."""

    unpacks = False

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._location = Location(plan.job.target.path)
        self._method = client_method(plan.job.target.compression)
        self._store = None if self._location.is_stdio else store_at(self._location.text, plan.job)
        self._outlet = self._choose_outlet()
        self._map_log: MapLog | None = None
        self._encrypted: EncryptedBackup | None = None
        self._spool: WalSpool | None = None
        """Where the WAL waits, if the outlet takes just one archive."""

    def connect(self, flow: Flow) -> Inlets:
        encrypted = None
        if flow.largest_object_bytes is not None:
            self._method = None
        else:
            self._map_log = self._plan_map(flow.lanes + flow.has_session)
            encrypted = self._encrypted = plan_encryption(self._plan, self._store, self._map_log)
        inlets = self._outlet.connect(flow, OUTLET_SHARE if self._method or flow.has_session else 1, encrypted)
        if inlets.wal:
            inlets = dataclasses.replace(inlets, wal=self._wal_lane(inlets.wal, flow))
        elif flow.has_wal_chain:
            self._spool = WalSpool(encrypts=encrypted is not None)
            self._plan.choices.append(f"WAL spool: in {self._spool.folder}")
            inlets = dataclasses.replace(inlets, wal=Chain(partial(SpoolSink, self._spool)))
        if flow.has_session:
            return self._in_turns(inlets, flow.lanes)
        return dataclasses.replace(inlets, lanes=[self._only_lane(inlets.lanes[0])])

    def _choose_outlet(self) -> Outlet:
        if not self._store:
            return StdoutOutlet(self._plan)
        if isinstance(self._store, RemoteStore):
            return RemoteOutlet(self._plan, self._store)
        return FolderOutlet(self._plan, is_compressed=self._method is not None)

    def _plan_map(self, lanes: int) -> MapLog | None:
        """A map needs a manifest beside the archives to point at it, and archives that are packed here."""
        job = self._plan.job
        if self._location.is_stdio or job.source.manifest == "off" or job.source.compression:
            return None
        if job.target.verbatim and is_map_a_member(self._method):
            return None
        try:
            return MapLog(lanes, self._plan.hash_seed if job.target.range_hashes else None)
        except OSError as error:
            warn_of_no_room(error, self._plan.warn)
            return None

    def _only_lane(self, stream: Chain) -> Chain:
        if self._method:
            size = _Size.fitting(self._memory_bytes, self._threads).trimmed()
            stream = self._framed(stream, Role.COMPRESS, None, size, Framing(1, self._map_log), 0)
            self._explain(size, 1)
        return self._watched(self._packed(stream, 0, is_framed=self._method is not None, spool=self._spool))

    def _in_turns(self, inlets: Inlets, count: int) -> Inlets:
        """Give each lane, and the session, a stage that compresses its turns and splices them into the one stream."""
        [stream], memory_bytes = inlets.lanes, self._memory_bytes // (count + 1)
        framing = Framing(count + 1, self._map_log)
        role = Role.COMPRESS if self._method else Role.SPLICE
        size = _Size.fitting(memory_bytes, math.ceil(self._threads / count))
        lanes = [
            self._packed(self._framed(stream, role, number, size, framing, lane), lane, is_framed=True)
            for lane, number in enumerate(stage_numbers(count))
        ]
        # The session gives the manifest and any spooled WAL when the lanes have ended, so their CPUs are free for it.
        session_size = _Size.fitting(memory_bytes, self._threads).trimmed()
        session = self._framed(stream, Role.SESSION_SPLICE, None, session_size, framing, count)
        if self._method:
            self._explain(size, count)
        return dataclasses.replace(
            inlets,
            lanes=lanes,
            session=self._watched(self._packed(session, count, is_framed=True, spool=self._spool)),
            task_bytes=size.frame_bytes,
            turns_ahead=size.slots,
        )

    def _wal_lane(self, chain: Chain, flow: Flow) -> Chain:
        """As in pg_basebackup, lz4 and zstd do not apply to WAL that is streamed."""
        compresses = bool(self._method and (flow.fetches_wal or self._method.compression not in ("lz4", "zstd")))
        if compresses:
            slots, frame_bytes = wal_ring_shape(self._plan)
            size = _Size(slots, frame_bytes, threads=min(self._threads, slots - 1))
            chain = self._framed(chain, Role.WAL_COMPRESS, None, size, Framing(1), 0)
        chain = chain.behind(partial(Pack, is_framed=compresses))
        return chain if self._plan.job.wal.slot else chain.behind(DeliverAtOnce)

    @property
    def _memory_bytes(self) -> int:
        return self._plan.tuning.ring_bytes(1 - OUTLET_SHARE)

    @property
    def _threads(self) -> int:
        return (self._plan.job.io.compressors or self._plan.tuning.usable_cpus) if self._method else 1

    def _explain(self, size: _Size, lanes: int) -> None:
        text = f"compression: {lanes * size.threads} thread(s), frames of {format_bytes(size.frame_bytes)}"
        self._plan.choices.append(text)

    def _framed(self, onward: Chain, role: Role, number: int | None, size: _Size, framing: Framing, lane: int) -> Chain:
        graph = self._plan.graph
        # A turn has a frame's worth of a file, and may have its header as well.
        slot_bytes = size.frame_bytes + (PAGE_BYTES if framing.is_shared else 0)
        ring = graph.ring(stage_name(role, number), size.slots, slot_bytes, DIRECTIVE_BYTES)
        graph.add(
            Compress(
                role=role,
                number=number,
                ring=ring,
                method=self._method,
                threads=size.threads,
                framing=framing,
                lane=lane,
                sink=onward,
            )
        )
        return Chain.into([ring])

    def _packed(self, chain: Chain, lane: int, *, is_framed: bool, spool: WalSpool | None = None) -> Chain:
        chain = chain.behind(partial(Pack, is_framed=is_framed, map_log=self._map_log))
        if self._map_log:
            chain = chain.behind(partial(MapMembers, log=self._map_log, lane=lane))
            if self._encrypted:
                chain = chain.behind(partial(NoteNonce, nonce=self._encrypted.nonce))
        return chain.behind(partial(OneArchive, wal=spool)) if self._location.is_stdio else chain

    def _watched(self, chain: Chain) -> Chain:
        """Add the filter for the one chain that gets the configuration files."""
        recovery = self._plan.recovery
        if recovery.signal_name:
            return chain.behind(partial(AddRecovery, recovery=recovery, is_verbatim=self._plan.job.target.verbatim))
        return chain.behind(WatchConfiguration)


def plan_target(plan: Plan) -> TargetPlan:
    job = plan.job
    if (scheme := Location(job.target.path).scheme) and job.source.manifest == "off":
        message = f"a backup in {scheme.title} needs a manifest, which marks it as finished"
        raise UsageError(message, "leave out source.manifest")
    if job.source.compression and plan.recovery.signal_name:
        hint = f"use {spell('target.compression')} instead, or add them at the restore"
        raise UsageError("recovery settings cannot be added to an archive that the server compresses", hint)
    if job.source.compression and Location(job.target.path).is_stdio and job.source.manifest != "off":
        hint = f"use {spell('target.compression')} instead, or back up to a folder"
        raise UsageError("cannot inject manifest into a compressed tar file", hint)
    target = _Tar(plan)
    if plan.series and not job.kind.reads_stored and not plan.is_dry_run:
        hold_series(plan)
    return target
