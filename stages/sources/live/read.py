"""The stage that reads a running server's data directory on its own host."""

import os
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from bbpipe.pgformats.archives import MAIN
from bbpipe.pgformats.checksums import Algorithm
from bbpipe.pgformats.control import CONTROL_PATH, ControlFile, parse_control
from bbpipe.pgformats.errors import FormatError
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
from bbpipe.pipeline.errors import DamageError, RunError
from bbpipe.pipeline.messages import Phase
from bbpipe.pipeline.reads import ReadSettings
from bbpipe.pipeline.stage import Stage
from bbpipe.pipeline.throttle import Throttle
from bbpipe.repository.listing import Listing
from bbpipe.repository.record import Witness
from bbpipe.repository.stores.folder import Folder
from bbpipe.stages.facts import BackupEnded, BackupStarted, PrimaryConninfo, Tablespace
from bbpipe.stages.filters.describe import Describe, Lineage
from bbpipe.stages.filters.wal_check import WatchWal
from bbpipe.stages.server import summaries
from bbpipe.stages.server.commands import describe_cluster
from bbpipe.stages.server.endpoint import Endpoint
from bbpipe.stages.server.history import MissingHistory, read_history
from bbpipe.stages.server.lineage.proof import require_same_run
from bbpipe.stages.server.lineage.wal_sources import wal_in_directory
from bbpipe.stages.server.lineage.witness import server_witness, with_wal
from bbpipe.stages.sink import FileSink, SinkFactory, put_file
from bbpipe.stages.sources.live.copier import Copier
from bbpipe.stages.sources.live.pages import PageCheck
from bbpipe.stages.sources.live.session import Session
from bbpipe.stages.sources.live.walk import DataDirectory, Found, linked_tablespaces

CONTROL_ATTEMPTS = 20


@dataclass(kw_only=True)
class ReadLocal(Stage):
    """Gives its sink the tablespaces, the tree, the WAL, and then the label, pg_control and the manifest."""

    endpoint: Endpoint
    pgdata: bytes
    label: str
    fast_checkpoint: bool
    estimate_size: bool
    verify_pages: bool
    manifest: Literal["on", "off", "force-encode"]
    checksums: Algorithm
    includes_wal: bool
    verifies_wal: bool
    includes_map: bool
    posts_conninfo: bool
    max_rate: int | None
    parent: Listing | None
    lineage: Lineage | None
    """None if the copy gets no record."""
    judged_postmaster: str | None
    """The one that was held against the parent."""
    settings: ReadSettings
    sink: SinkFactory
    name: str = "read"

    def prepare(self, context: Context) -> None:
        self._session = Session(self.endpoint, self.pgdata, context)
        _, self._control = self._read_control()
        self._timeline_without_history: int | None = None
        context.post(describe_cluster(self._session.connection))
        if self.parent:
            require_same_run(self._session.connection, self.judged_postmaster)
        if self.posts_conninfo:
            context.post(PrimaryConninfo(self._session.connection.standby_conninfo()))

    def run(self, context: Context) -> None:
        session, began_seconds = self._session, time.time()
        if not self.includes_wal:
            session.release_wal()
        context.post(Phase(f"waiting for the server's {'' if self.fast_checkpoint else 'spread '}checkpoint"))
        start_lsn = session.start(self.label, fast=self.fast_checkpoint)
        timeline = int(session.value("SELECT timeline_id FROM pg_control_checkpoint()"))
        history = self._history_at_start(timeline, context)
        start = WalPoint(history.timeline_at(start_lsn), start_lsn)
        directory = DataDirectory(
            self.pgdata, session.major, self._control.catalog_version, linked_tablespaces(self.pgdata)
        )
        sink = self.sink(context)
        if self.lineage:
            sink = Describe(sink, self.lineage, self._witness, context)
        watch = WatchWal(sink, verifies=self.verifies_wal)
        copier = self._copier(start, history, watch, context)
        mode = self._announce(directory, start, context) & 0o666
        with session.watched():
            copier.copy(directory.walk(context.warn))
        # On a standby, recovery takes its end from this copy, so it must be later than every other file.
        control, _ = self._read_control()
        stopped = session.stop(wait_for_archiving=not self.includes_wal)
        if parse_label(stopped.label).start != start:
            raise RunError("the server's timeline changed while the backup was starting", "run again")
        newest = session.value(
            "SELECT greatest(timeline_id, min_recovery_end_timeline) "
            "FROM pg_control_checkpoint(), pg_control_recovery()"
        )
        ranges = self._history(int(newest)).ranges(start, stopped.lsn)
        if self.includes_wal:
            self._copy_wal(copier, ranges, mode)
            watch.require(ranges, self._control.wal_segment_bytes, self._control.system_id)
        label = with_incremental_lines(stopped.label, self.parent.summary.start) if self.parent else stopped.label
        copier.put(LABEL_PATH, label, mode, began_seconds)
        if self.includes_map:
            copier.put(TABLESPACE_MAP_PATH, format_tablespace_map(directory.tablespaces), mode, began_seconds)
        copier.put(CONTROL_PATH, control, mode, time.time())
        if self.manifest != "off":
            copier.put_manifest(ranges[::-1], mode)
        context.post(BackupEnded(stopped.lsn, ranges[-1].timeline))
        context.post(Phase("finishing"))
        copier.sink.finish()

    def _copier(self, start: WalPoint, history: History, sink: FileSink, context: Context) -> Copier:
        changes = None
        if self.parent:
            spans = summaries.spans_since(self.parent.summary, start, history)
            changes = summaries.read_changes(self._session.connection, history, spans, context)
        checks_pages = self.verify_pages and self._control.checksum_version
        system_id = self._control.system_id if self._session.major >= 17 else None
        return Copier(
            folder=Folder(os.fsdecode(self.pgdata)),
            settings=self.settings,
            sink=sink,
            algorithm="none" if self.manifest == "off" else self.checksums,
            encoder=ManifestEncoder(system_id, encode_paths=self.manifest == "force-encode"),
            pages=PageCheck(self.pgdata, start.lsn, context) if checks_pages else None,
            changes=changes,
            parent_paths=self.parent or (),
            throttle=Throttle(self.max_rate, context),
            context=context,
        )

    def _witness(self, start: WalPoint, end: WalPoint) -> Witness:
        history, segment_bytes = self._history(end.timeline), self._control.wal_segment_bytes
        read_wal = wal_in_directory(os.path.join(self.pgdata, b"pg_wal"), history, segment_bytes)
        witness = server_witness(self._session.connection, history, end.lsn)
        return with_wal(witness, read_wal, history, start, end, segment_bytes)

    def _announce(self, directory: DataDirectory, start: WalPoint, context: Context) -> int:
        """Gives the mode of the cluster's directories."""
        sizes: Counter[int] = Counter()
        for found in directory.walk(lambda text: None) if self.estimate_size and not self.parent else ():
            sizes[found.archive] += found.status.st_size
        mode = 0o750 if os.stat(self.pgdata).st_mode & 0o070 else 0o700
        spaces = [Tablespace(oid, location, sizes[oid]) for oid, location in directory.tablespaces.items()]
        context.post(BackupStarted(start.lsn, start.timeline, spaces, sizes[MAIN] or None, mode))
        context.post(Phase("copying"))
        return mode

    def _copy_wal(self, copier: Copier, ranges: list[WalRange], mode: int) -> None:
        segment_bytes = self._control.wal_segment_bytes
        names = list(segments_of(ranges, segment_bytes))
        names += [name for name in os.listdir(os.fsdecode(self.pgdata) + "/pg_wal") if name.endswith(".history")]

        def found() -> Iterator[Found]:
            for name in names:
                path = b"pg_wal/" + name.encode()
                try:
                    yield Found(MAIN, Kind.FILE, path, os.stat(os.path.join(self.pgdata, path)))
                except FileNotFoundError:
                    hint = "raise max_slot_wal_keep_size, so that the temporary replication slot may hold it"
                    raise RunError(f"the server has removed WAL segment {name}, which the backup needs", hint) from None

        with self._session.watched():
            copier.copy(found(), must_stay=True)
        # A segment is recycled by renaming it, so one that still has its name was not reused while it was read.
        for _ in found():
            pass
        for name in names:
            put_file(copier.sink, MAIN, b"pg_wal/" + done_marker(name).encode(), b"", mode)

    def _history_at_start(self, timeline: int, context: Context) -> History:
        """A full backup needs nothing of the timelines before the one on which it starts."""
        try:
            return self._history(timeline)
        except MissingHistory as missing:
            if self.parent:
                raise
            missing.warn_of_copy(context)
            self._timeline_without_history = timeline
            return self._history(timeline)

    def _history(self, timeline: int) -> History:
        if timeline == self._timeline_without_history:
            return History.parse(timeline, b"")
        return read_history(self.pgdata, timeline)

    def _read_control(self) -> tuple[bytes, ControlFile]:
        """The server overwrites it in place, so a read can be torn."""
        for attempt in range(CONTROL_ATTEMPTS):
            time.sleep(0.01 if attempt else 0)
            with open(os.path.join(self.pgdata, CONTROL_PATH), "rb") as file:
                data = file.read()
            try:
                return data, parse_control(data)
            except FormatError as error:
                cause = str(error)
        raise DamageError(f"the source is damaged: {cause}", "copy from another server")
