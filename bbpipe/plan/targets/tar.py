"""The tar target: a folder, a prefix in S3, or stdout."""

import os
from functools import partial

from msgspec.structs import replace

from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import UsageError
from bbpipe.pipeline.quantities import MIB, format_bytes
from bbpipe.plan.base import Plan, TargetPlan
from bbpipe.plan.compression import client_method
from bbpipe.plan.settle import STDIO, is_local
from bbpipe.plan.stores import store_at
from bbpipe.plan.targets.writers import Writers, choose_owner, fit_ring, wal_ring_shape
from bbpipe.repository.claim import Claim, Claimant
from bbpipe.stages.extents import ExtentSink
from bbpipe.stages.filters.configuration import WatchConfiguration
from bbpipe.stages.filters.one_archive import OneArchive
from bbpipe.stages.filters.pack import Pack
from bbpipe.stages.filters.recovery import AddRecovery
from bbpipe.stages.filters.unfinished import Unfinished
from bbpipe.stages.records import RECORD_BYTES
from bbpipe.stages.sink import FileSink, SinkFactory
from bbpipe.stages.targets.finish.tar_folder import TarFolderLayout
from bbpipe.stages.targets.output import Output
from bbpipe.stages.transforms.compress import Compress

FRAME_BYTES = 2 * MIB
MIN_PART_BYTES, MAX_PART_BYTES = 5 * MIB, 512 * MIB
MAX_PARTS_IN_FLIGHT = 16


class _Tar(TargetPlan):
    unpacks = False

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._target = target = plan.job.target
        self._method = client_method(target.compression)
        self._writers = None
        if target.path != STDIO:
            claim = replace(Claim.of_this_process(), series=plan.series)
            self.claimant = Claimant(store_at(target.path, plan.job.s3), claim)
        if self.claimant and is_local(target.path):
            source = plan.job.source
            layout = TarFolderLayout(
                path=os.fsencode(target.path),
                owner=choose_owner(plan),
                keep_failed=target.keep_failed,
                claimant=self.claimant,
                syncs=plan.job.io.sync != "off",
                size_is_known=not (self._method or source.compression or source.incremental_from),
            )
            self._writers = Writers(plan, layout)
        # The ring memory that would be the writers' is shared with the compressor.
        self._share = 0.4 if self._method else 1.0
        self._memory_bytes = plan.tuning.writer_slots * plan.tuning.write_bytes

    def inlets(self, count: int, *, patching: bool = False) -> list[SinkFactory]:
        plan, position = self._plan, len(self._plan.graph.stages)
        onward = self._store_lane()
        if self._method:
            slots, slot_bytes = fit_ring(int(self._memory_bytes * (1 - self._share)), FRAME_BYTES)
            threads = plan.job.io.compressors or plan.tuning.usable_cpus
            while slots < threads + 2 and slot_bytes > MIB // 2:
                slots, slot_bytes = 2 * slots - 1, slot_bytes // 2
            threads = min(threads, max(1, slots - 1))
            onward = self._compressed("compress", position, (min(slots, 2 * threads + 2), slot_bytes), threads, onward)
            plan.choices.append(f"compression: {threads} thread(s), frames of {format_bytes(slot_bytes)}")

        def inlet(context: Context) -> FileSink:
            sink: FileSink = Pack(onward(context), context, spans=self._method is not None)
            if self._target.path == STDIO:
                sink = OneArchive(sink, context)
            if plan.recovery.signal_name:
                return AddRecovery(sink, plan.recovery, context)
            return WatchConfiguration(sink, context)

        return [inlet]

    def wal_inlet(self) -> SinkFactory:
        position, shape = len(self._plan.graph.stages), wal_ring_shape(self._plan)
        if self._writers:
            onward = _unfinished(self._writers.wal_lane())
        else:
            onward = self._upload("wal-upload", shape, MIN_PART_BYTES, 1)
        # As in pg_basebackup, only gzip applies to pg_wal.tar.
        spans = self._method is not None and self._method.compression == "gzip"
        if spans:
            onward = self._compressed("wal-compress", position, shape, 1, onward)
        return lambda context: Pack(onward(context), context, spans=spans)

    def complete(self) -> None:
        if self.claimant:
            self.claimant.claim = replace(self.claimant.claim, parent_start=self._plan.parent_start)
        if self._writers:
            self._writers.complete()

    def _store_lane(self) -> SinkFactory:
        if self._writers:
            return _unfinished(self._writers.lanes(1, share=self._share)[0])
        memory_bytes = int(self._memory_bytes * self._share)
        shape = fit_ring(min(memory_bytes, 5 * MIB), MIB)
        if self._target.path == STDIO:
            ring = self._plan.graph.ring("output", *shape, RECORD_BYTES)
            self._plan.graph.stages.append(Output(ring=ring, syncs=self._plan.job.io.sync != "off"))
            return partial(ExtentSink, [ring])
        in_flight = min(MAX_PARTS_IN_FLIGHT, max(2, memory_bytes // (8 * MIB) - 1))
        part_bytes = min(
            MAX_PART_BYTES, self._plan.job.s3.max_object_size, memory_bytes // (in_flight + 1) // MIB * MIB
        )
        part_bytes = max(MIN_PART_BYTES, 1 << part_bytes.bit_length() - 1)
        self._plan.choices.append(f"upload: {in_flight} parts of {format_bytes(part_bytes)} at a time")
        return self._upload("upload", shape, part_bytes, in_flight)

    def _upload(self, name: str, shape: tuple[int, int], part_bytes: int, in_flight: int) -> SinkFactory:
        from bbpipe.repository.stores.s3 import Prefix
        from bbpipe.stages.targets.upload.stage import Upload

        assert self.claimant and isinstance(self.claimant.store, Prefix)
        ring = self._plan.graph.ring(name, *shape, RECORD_BYTES)
        stage = Upload(
            name=name,
            ring=ring,
            store=self.claimant.store,
            claimant=self.claimant,
            part_bytes=part_bytes,
            parts_in_flight=in_flight,
            commits=name == "upload",
            keep_failed=self._target.keep_failed,
        )
        self._plan.graph.stages.append(stage)
        return partial(ExtentSink, [ring])

    def _compressed(
        self, name: str, position: int, shape: tuple[int, int], threads: int, sink: SinkFactory
    ) -> SinkFactory:
        assert self._method
        ring = self._plan.graph.ring(name, *shape, RECORD_BYTES)
        stage = Compress(name=name, ring=ring, method=self._method, threads=threads, sink=sink)
        self._plan.graph.stages.insert(position, stage)
        return partial(ExtentSink, [ring])


def _unfinished(lane: SinkFactory) -> SinkFactory:
    return lambda context: Unfinished(lane(context))


def plan_target(plan: Plan) -> TargetPlan:
    job = plan.job
    if not is_local(job.target.path) and job.target.path != STDIO:
        if job.source.manifest == "off":
            raise UsageError("a backup in S3 needs a manifest, which marks it as finished", "leave out source.manifest")
        if job.s3.max_object_size < MIN_PART_BYTES:
            raise UsageError("s3.max_object_size is smaller than one part", 'set at least "5MiB"')
    if job.source.compression and plan.recovery.signal_name:
        raise UsageError(
            "recovery settings cannot be added to an archive that the server compresses",
            "use target.compression instead, or add them at the restore",
        )
    if job.source.compression and job.target.path == STDIO and job.source.manifest != "off":
        raise UsageError(
            "cannot inject manifest into a compressed tar file",
            "use target.compression instead, or back up to a folder",
        )
    return _Tar(plan)
