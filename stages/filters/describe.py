"""The filter that makes the record of a backup from a running server."""

import os
import time
from contextlib import suppress
from typing import Protocol

import msgspec

from bbpipe.contracts.facts import BackupEnded, BackupStarted, ClusterInfo
from bbpipe.contracts.sink import FileSink
from bbpipe.pgformats._native import tar_modified_seconds
from bbpipe.pgformats.archives import MAIN, Entry
from bbpipe.pgformats.control import parse_control
from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.label import LABEL_PATH
from bbpipe.pgformats.lsn import WalPoint
from bbpipe.pgformats.versions import Since
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import RunError, encodable
from bbpipe.repository.record import BackupRecord, FullReading, LastCheckpoint, Miss, ParentLink, Witness
from bbpipe.stages.comparing.audit import Audited
from bbpipe.stages.deferred.described import Described
from bbpipe.stages.filters.control import WatchControl


class Lineage(msgspec.Struct, frozen=True, kw_only=True):
    """The part of a backup's record that the planner knows."""

    label: str
    parent: ParentLink | None
    doubt: str | None
    reading: FullReading | None
    """The parent's."""
    has_wal: bool
    follows_seconds: float | None
    is_needed_first: bool
    """Whether the record must be posted before the onward sink is finished, because that sink stores it."""


class WitnessSource(Protocol):
    """A way to ask the server what shows, later on, that it descends from the backup."""

    def open(self, context: Context) -> None:
        """Connect, if that is needed. This is called before the first file comes."""

    def witness(self, start: WalPoint, end: WalPoint, context: Context) -> Witness:
        """Collect the evidence, once the backup has ended. It may raise RunError."""


class Describe(WatchControl):
    """Passes everything on, and posts the backup's record as `Described` when it is finished."""

    def __init__(self, onward: FileSink, context: Context, *, lineage: Lineage, source: WitnessSource) -> None:
        super().__init__(onward, context)
        self._lineage = lineage
        self._source = source
        self._client_seconds = self._started_seconds = self._ahead_seconds = 0.0
        source.open(context)

    def open(self, entry: Entry) -> None:
        self._client_seconds = self._client_seconds or time.time()
        if entry.path == LABEL_PATH and entry.archive == MAIN:
            if entry.header:
                # The server stamps the label as it sends it, so this is how far its clock is ahead of ours.
                self._ahead_seconds = tar_modified_seconds(entry.header) - int(time.time())
            self._started_seconds = entry.modified_seconds or self._client_seconds + self._ahead_seconds
        super().open(entry)

    def finish(self) -> None:
        ended_seconds = time.time() + self._ahead_seconds
        if self._lineage.is_needed_first:
            self._post(ended_seconds)
            self.context.wait(Described)
            self.onward.finish()
        else:
            # The target syncs meanwhile.
            self.onward.finish()
            self._post(ended_seconds)

    def _post(self, ended_seconds: float) -> None:
        context, lineage = self.context, self._lineage
        cluster = context.wait(ClusterInfo)
        started, ended = context.wait(BackupStarted), context.wait(BackupEnded)
        start, end = WalPoint(started.timeline, started.lsn), WalPoint(ended.timeline, ended.lsn)
        witness = Witness()
        try:
            if cluster.major >= Since.INCREMENTAL_BACKUP:
                witness = self._source.witness(start, end, context)
        except RunError as error:
            context.notice(f"a later backup may not be able to build on this one: {error.message}")
        last_checkpoint = None
        with suppress(FormatError):
            last_checkpoint = LastCheckpoint.of(parse_control(self.control or b""))
        parent = lineage.parent
        if parent and lineage.reading and (audited := context.latest(Audited)) and audited.missed_lsn:
            parent = msgspec.structs.replace(parent, miss=Miss(lineage.reading, audited.missed_lsn))
        record = BackupRecord(
            id=os.urandom(16).hex(),
            system_id=cluster.system_id,
            major=cluster.major,
            has_page_checksums=cluster.has_page_checksums,
            label=encodable(lineage.label),
            start=start,
            end=end,
            started_seconds=int(self._started_seconds),
            ended_seconds=int(ended_seconds) + 1,
            client_seconds=self._client_seconds,
            follows_seconds=lineage.follows_seconds,
            parent=parent,
            doubt=lineage.doubt,
            has_wal=lineage.has_wal,
            archives=cluster.archives,
            reading=self._reading(start, end, last_checkpoint),
            witness=witness,
            last_checkpoint=last_checkpoint,
        )
        context.post(Described(record))

    def _reading(self, start: WalPoint, end: WalPoint, last_checkpoint: LastCheckpoint | None) -> FullReading:
        timeline = start.timeline if last_checkpoint and not last_checkpoint.is_in_recovery else None
        earlier, parent = self._lineage.reading, self._lineage.parent
        if not (earlier and parent) or parent.is_compared:
            return FullReading(int(self._client_seconds), end.lsn, timeline)
        return FullReading(earlier.seconds, earlier.end_lsn, timeline if timeline == earlier.primary_timeline else None)
