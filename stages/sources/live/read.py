"""The stage that backs up a running server file by file, inside a backup session."""

import os
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from bbpipe.pgformats.archives import MAIN
from bbpipe.pgformats.checksums import Algorithm
from bbpipe.pgformats.control import CONTROL_PATH
from bbpipe.pgformats.label import (
    LABEL_PATH,
    TABLESPACE_MAP_PATH,
    format_tablespace_map,
    parse_label,
    with_incremental_lines,
)
from bbpipe.pgformats.lsn import WalPoint, WalRange
from bbpipe.pgformats.manifest import ManifestEncoder
from bbpipe.pgformats.tar import Kind
from bbpipe.pgformats.wal import History, done_marker, segments_of
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import RunError
from bbpipe.pipeline.roles import Role
from bbpipe.pipeline.stage import Stage
from bbpipe.pipeline.throttle import Throttle
from bbpipe.repository.listing import Listing
from bbpipe.stages.chain import Chain
from bbpipe.stages.facts import BackupEnded, BackupStarted, Phase, PrimaryConninfo, Step, Tablespace
from bbpipe.stages.news import NeededWal
from bbpipe.stages.server import summaries
from bbpipe.stages.server.commands import describe_cluster
from bbpipe.stages.server.history import MissingHistory
from bbpipe.stages.server.lineage.proof import require_same_run
from bbpipe.stages.sink import FileSink, put_file
from bbpipe.stages.sources.live.cluster import LiveCluster
from bbpipe.stages.sources.live.copier import Copier
from bbpipe.stages.sources.live.pages import PageCheck
from bbpipe.stages.sources.live.walk import DataDirectory, Found


@dataclass(kw_only=True)
class ReadLive(Stage):
    """Gives its sink the tablespaces, the tree, the WAL, and then the label, pg_control and the manifest."""

    cluster: LiveCluster
    label: str
    fast_checkpoint: bool
    estimate_size: bool
    verify_pages: bool
    manifest: Literal["on", "off", "force-encode"]
    checksums: Algorithm
    includes_wal: bool
    includes_map: bool
    posts_conninfo: bool
    max_rate: int | None
    parent: Listing | None
    """The manifest of the backup that an incremental one builds on."""
    judged_postmaster: str | None
    """The postmaster that the planner has held against that backup."""
    count_bytes: int
    """The step in which progress is counted and the rate is limited."""
    sink: Chain
    role: Role = Role.READ

    def prepare(self, context: Context) -> None:
        self.cluster.open(context)
        connection = self.cluster.session.connection
        context.post(describe_cluster(connection))
        if self.parent:
            require_same_run(connection, self.judged_postmaster)
        if self.posts_conninfo:
            context.post(PrimaryConninfo(connection.standby_conninfo()))

    def run(self, context: Context) -> None:
        cluster, session, began_seconds = self.cluster, self.cluster.session, time.time()
        if not self.includes_wal:
            session.release_wal()
        context.post(Phase(Step.CHECKPOINT if self.fast_checkpoint else Step.SPREAD_CHECKPOINT))
        start_lsn = session.start(self.label, fast=self.fast_checkpoint)
        timeline = int(session.value("SELECT timeline_id FROM pg_control_checkpoint()"))
        history = self._history_at_start(timeline, context)
        start = WalPoint(history.timeline_at(start_lsn), start_lsn)
        directory = DataDirectory(
            cluster.files, session.major, cluster.control.catalog_version, cluster.files.tablespaces()
        )
        copier = self._copier(start, history, self.sink.build(context), context)
        mode = self._announce(directory, start, context) & 0o666
        with session.watched():
            copier.copy(directory.walk(context.warn))
        # On a standby, recovery takes its end from this copy, so it must be later than every other file.
        control, _ = cluster.read_control()
        stopped = session.stop(wait_for_archiving=not self.includes_wal)
        if parse_label(stopped.label).start != start:
            raise RunError("the server's timeline changed while the backup was starting", "run again")
        newest = session.value(
            "SELECT greatest(timeline_id, min_recovery_end_timeline) "
            "FROM pg_control_checkpoint(), pg_control_recovery()"
        )
        ranges = cluster.history(int(newest)).ranges(start, stopped.lsn)
        if self.includes_wal:
            self._copy_wal(copier, ranges, mode)
        label = with_incremental_lines(stopped.label, self.parent.summary.start) if self.parent else stopped.label
        copier.put(LABEL_PATH, label, mode, began_seconds)
        if self.includes_map:
            copier.put(TABLESPACE_MAP_PATH, format_tablespace_map(directory.tablespaces), mode, began_seconds)
        copier.put(CONTROL_PATH, control, mode, time.time())
        if self.manifest != "off":
            copier.put_manifest(ranges[::-1], mode)
        context.post(BackupEnded(stopped.lsn, ranges[-1].timeline))
        context.post(Phase(Step.FINISHING))
        copier.sink.finish()

    def _copier(self, start: WalPoint, history: History, sink: FileSink, context: Context) -> Copier:
        session, control, changes = self.cluster.session, self.cluster.control, None
        if self.parent:
            spans = summaries.spans_since(self.parent.summary, start, history)
            changes = summaries.read_changes(session.connection, history, spans, context)
        checks_pages = self.verify_pages and control.checksum_version
        system_id = control.system_id if session.major >= 17 else None
        return Copier(
            files=self.cluster.files,
            count_bytes=self.count_bytes,
            sink=sink,
            algorithm="none" if self.manifest == "off" else self.checksums,
            encoder=ManifestEncoder(system_id, encode_paths=self.manifest == "force-encode"),
            pages=PageCheck(self.cluster.files, start.lsn, context) if checks_pages else None,
            changes=changes,
            parent_paths=self.parent or (),
            throttle=Throttle(self.max_rate, context),
            context=context,
        )

    def _announce(self, directory: DataDirectory, start: WalPoint, context: Context) -> int:
        """Post `BackupStarted`, and give the mode of the cluster's directories."""
        sizes: Counter[int] = Counter()
        if self.estimate_size and not self.parent:
            for found in directory.walk(lambda text: None):
                sizes[found.archive] += found.status.st_size
        status = directory.files.status(b".")
        mode = 0o750 if status and status.st_mode & 0o070 else 0o700
        spaces = [Tablespace(oid, location, sizes[oid]) for oid, location in directory.tablespaces.items()]
        context.post(BackupStarted(start.lsn, start.timeline, spaces, sizes[MAIN] or None, mode))
        context.post(Phase(Step.COPYING))
        return mode

    def _copy_wal(self, copier: Copier, ranges: list[WalRange], mode: int) -> None:
        files = self.cluster.files
        names = list(segments_of(ranges, self.cluster.control.wal_segment_bytes))
        names += [os.fsdecode(name) for name in files.names_in(b"pg_wal") if name.endswith(b".history")]

        def found() -> Iterator[Found]:
            for name in names:
                path = b"pg_wal/" + name.encode()
                if not (status := files.status(path, follow=True)):
                    hint = "raise max_slot_wal_keep_size, so that the temporary replication slot may hold it"
                    raise RunError(f"the server has removed WAL segment {name}, which the backup needs", hint)
                yield Found(MAIN, Kind.FILE, path, status)

        with self.cluster.session.watched():
            copier.copy(found(), must_stay=True)
        # A segment is recycled by renaming it, so one that still has its name was not reused while it was read.
        for _ in found():
            pass
        for name in names:
            put_file(copier.sink, MAIN, b"pg_wal/" + done_marker(name).encode(), b"", mode)
        copier.sink.tell(NeededWal(ranges))

    def _history_at_start(self, timeline: int, context: Context) -> History:
        """A full backup needs nothing of the timelines before the one on which it starts."""
        try:
            return self.cluster.history(timeline)
        except MissingHistory as missing:
            if self.parent:
                raise
            missing.warn_of_copy(context)
            self.cluster.do_without_history(timeline)
            return self.cluster.history(timeline)
