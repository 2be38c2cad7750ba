"""The tar target: a folder, a prefix in a remote store, or stdout."""

import dataclasses
from functools import partial

from bbpipe.pgformats.frames import Method
from bbpipe.pipeline.errors import UsageError
from bbpipe.pipeline.quantities import MIB, format_bytes
from bbpipe.pipeline.roles import Role
from bbpipe.plan.base import Flow, Inlets, Plan, TargetPlan
from bbpipe.plan.compression import client_method
from bbpipe.plan.stores import store_at
from bbpipe.plan.targets.tar_outlets import FolderOutlet, Outlet, RemoteOutlet, StdoutOutlet
from bbpipe.plan.targets.writers import fit_ring, wal_ring_shape
from bbpipe.repository.location import Location
from bbpipe.repository.stores.base import RemoteStore
from bbpipe.stages.chain import Chain
from bbpipe.stages.filters.configuration import WatchConfiguration
from bbpipe.stages.filters.one_archive import OneArchive
from bbpipe.stages.filters.pack import Pack
from bbpipe.stages.filters.recovery import AddRecovery
from bbpipe.stages.records import RECORD_BYTES
from bbpipe.stages.transforms.compress import Compress

FRAME_BYTES = 2 * MIB
OUTLET_SHARE = 0.4
"""With compression, the outlet gets this much of the ring memory, and the compressor the rest."""


class _Tar(TargetPlan):
    """Packs the files, compresses the archives if the job asks for that, and gives them to an outlet."""

    unpacks = False

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._location = Location(plan.job.target.path)
        self._method = client_method(plan.job.target.compression)
        self._outlet = self._choose_outlet()

    def connect(self, flow: Flow) -> Inlets:
        inlets = self._outlet.connect(flow, OUTLET_SHARE if self._method else 1)
        self.undo_steps = self._outlet.undo_steps
        [lane] = inlets.lanes
        return dataclasses.replace(inlets, lanes=[self._data_lane(lane)], wal=inlets.wal and self._wal_lane(inlets.wal))

    def _choose_outlet(self) -> Outlet:
        if self._location.is_stdio:
            return StdoutOutlet(self._plan)
        if isinstance(store := store_at(self._location.text, self._plan.job), RemoteStore):
            return RemoteOutlet(self._plan, store)
        return FolderOutlet(self._plan, is_compressed=self._method is not None)

    def _data_lane(self, chain: Chain) -> Chain:
        plan = self._plan
        if self._method:
            shape, threads = self._size_compressor()
            chain = self._compressed(chain, Role.COMPRESS, self._method, shape, threads)
            plan.choices.append(f"compression: {threads} thread(s), frames of {format_bytes(shape[1])}")
        chain = chain.behind(partial(Pack, spans=self._method is not None))
        if self._location.is_stdio:
            chain = chain.behind(OneArchive)
        if plan.recovery.signal_name:
            return chain.behind(partial(AddRecovery, recovery=plan.recovery))
        return chain.behind(WatchConfiguration)

    def _wal_lane(self, chain: Chain) -> Chain:
        """As in pg_basebackup, only gzip applies to pg_wal.tar."""
        if not self._method or self._method.compression != "gzip":
            return chain.behind(partial(Pack, spans=False))
        chain = self._compressed(chain, Role.WAL_COMPRESS, self._method, wal_ring_shape(self._plan), 1)
        return chain.behind(partial(Pack, spans=True))

    def _size_compressor(self) -> tuple[tuple[int, int], int]:
        """Return the shape of the compressor's ring (its number of slots and their size), and its number of threads.

        Each ring slot holds one frame, so frames shrink until every thread can have one.
        """
        tuning = self._plan.tuning
        slots, slot_bytes = fit_ring(tuning.ring_bytes(1 - OUTLET_SHARE), FRAME_BYTES)
        threads = self._plan.job.io.compressors or tuning.usable_cpus
        while slots < threads + 2 and slot_bytes > MIB // 2:
            slots, slot_bytes = 2 * slots - 1, slot_bytes // 2
        threads = min(threads, max(1, slots - 1))
        return (min(slots, 2 * threads + 2), slot_bytes), threads

    def _compressed(self, onward: Chain, role: Role, method: Method, shape: tuple[int, int], threads: int) -> Chain:
        ring = self._plan.graph.ring(role.value, *shape, RECORD_BYTES)
        self._plan.graph.add(Compress(role=role, ring=ring, method=method, threads=threads, sink=onward))
        return Chain.into([ring])


def plan_target(plan: Plan) -> TargetPlan:
    job = plan.job
    if (scheme := Location(job.target.path).scheme) and job.source.manifest == "off":
        message = f"a backup in {scheme.title} needs a manifest, which marks it as finished"
        raise UsageError(message, "leave out source.manifest")
    if job.source.compression and plan.recovery.signal_name:
        raise UsageError(
            "recovery settings cannot be added to an archive that the server compresses",
            "use target.compression instead, or add them at the restore",
        )
    if job.source.compression and Location(job.target.path).is_stdio and job.source.manifest != "off":
        raise UsageError(
            "cannot inject manifest into a compressed tar file",
            "use target.compression instead, or back up to a folder",
        )
    return _Tar(plan)
