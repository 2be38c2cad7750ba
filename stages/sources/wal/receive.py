"""The stage that streams WAL beside the backup."""

import time
from collections.abc import Callable, Container
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, Queue

from bbpipe.pgformats.lsn import WalPoint
from bbpipe.pgformats.wal import History, WalData
from bbpipe.pipeline.context import TICK_SECONDS, Context
from bbpipe.pipeline.errors import RunError
from bbpipe.pipeline.messages import Facts, Notice
from bbpipe.pipeline.stage import Stage
from bbpipe.stages.facts import BackupEnded, BackupStarted, ClusterInfo, Recorded, SlotOwned, SlotSettled, WalHeld
from bbpipe.stages.filters.wal_check import WatchWal
from bbpipe.stages.server import commands
from bbpipe.stages.server.connection import Connection
from bbpipe.stages.server.endpoint import Endpoint
from bbpipe.stages.server.errors import UNDEFINED_OBJECT, ServerError
from bbpipe.stages.server.landmark import LandmarkSeen, can_see_slots, landmark_of
from bbpipe.stages.server.wal_hold import SlotLimits
from bbpipe.stages.sink import FileSink, SinkFactory
from bbpipe.stages.sources.wal.segments import Segments
from bbpipe.stages.sources.wal.stream import POLL_SECONDS, Stream, StreamItem

QUEUED_MESSAGES = 32


@dataclass(kw_only=True)
class ReceiveWal(Stage):
    """Gives its sink whole segments from the backup's start to its end, on a connection of its own."""

    endpoint: Endpoint
    slot: str | None
    creates_slot: bool
    left_on: Container[int | None]
    """The clusters on which an earlier run into the same target has made it, or was about to."""
    waits_for_record: bool
    temporary_slot: bool
    status_interval_seconds: float
    verifies: bool
    sink: SinkFactory
    name: str = "wal"

    def prepare(self, context: Context) -> None:
        self._connection = connection = Connection(self.endpoint, context)
        system_id = commands.identify(connection).system_id
        self._slot_exists, self._adopts_slot = False, system_id in self.left_on
        if self.slot:
            self._check_slot(self.slot)
        if system_id != context.wait(ClusterInfo).system_id:
            raise RunError("the two connections reached different clusters", "name just one server in source.dsn")

    def _check_slot(self, slot: str) -> None:
        try:
            commands.probe_slot(self._connection, slot)
            self._slot_exists = True
        except ServerError as error:
            if not ((self.creates_slot or self._adopts_slot) and error.sqlstate == UNDEFINED_OBJECT):
                raise
        else:
            if self.creates_slot and not self._adopts_slot:
                raise RunError(
                    f'replication slot "{slot}" already exists',
                    "use it as it is, without wal.create_slot, or choose another name",
                )

    def run(self, context: Context) -> None:
        # Under a limit, the backup's own checkpoint could take away a slot that reserved WAL before it.
        self._reserves_wal = not SlotLimits.of(self._connection).names
        slot = self.slot
        if slot:
            self._show_server_with_spare_slot(context)
            if self.creates_slot or self._adopts_slot:
                self._own_slot(slot, context)
        else:
            if self.temporary_slot:
                slot = commands.create_temporary_slot(self._connection, reserves_wal=self._reserves_wal)
            self._show_server(slot, context)
        context.post(WalHeld(slot))
        cluster, started = context.wait(ClusterInfo), self._await_start(context)
        queue: Queue[StreamItem] = Queue(QUEUED_MESSAGES)
        stream = Stream(self._connection, slot, self.status_interval_seconds, queue, context)
        join = context.spawn(lambda: stream.follow(started, cluster.wal_segment_bytes), "stream")
        sink = WatchWal(self.sink(context), verifies=self.verifies)
        segments = Segments(sink, cluster)
        while item := _next_item(queue, sink, context):
            segments.take(item)
            if isinstance(item, WalData):
                context.meter.add_bytes(len(item.data))
            else:
                history = History.parse(item.number, item.history or b"")
        join()
        segments.fill_up()
        ranges = history.ranges(WalPoint(started.timeline, started.lsn), context.wait(BackupEnded).lsn)
        sink.require(ranges, cluster.wal_segment_bytes, cluster.system_id)
        sink.finish()

    def _show_server(self, temporary_slot: str | None, context: Context) -> None:
        """Wait until the backup's connection has made sure that it is on the same server."""
        context.post(landmark_of(self._connection, temporary_slot))
        context.wait(LandmarkSeen)

    def _show_server_with_spare_slot(self, context: Context) -> None:
        """A named slot proves nothing, and must not be made on a server that the clean-up may never reach again."""
        spare = None
        if self.temporary_slot and can_see_slots(self._connection):
            # The named slot may have taken the last place.
            with suppress(ServerError):
                spare = commands.create_temporary_slot(self._connection, reserves_wal=False)
        self._show_server(spare, context)
        if spare:
            commands.drop_slot(self._connection, spare)

    def _own_slot(self, slot: str, context: Context) -> None:
        """It is noted before it is made, so that no kill can leave one that nobody knows of."""
        if self.waits_for_record:
            context.wait(Recorded)
        context.post(SlotOwned(True))
        context.wait(SlotOwned)
        try:
            if not self._slot_exists:
                commands.create_slot(self._connection, slot, reserves_wal=self._reserves_wal)
        except ServerError:
            context.post(SlotOwned(False))
            raise

    def _await_start(self, context: Context) -> BackupStarted:
        """A replication connection cannot turn idle_session_timeout off, and would lose its slot to it."""
        if idle_seconds := commands.idle_timeout_seconds(self._connection):
            asked = time.monotonic()
            while not context.latest(BackupStarted):
                if time.monotonic() - asked > idle_seconds / 3:
                    asked = time.monotonic()
                    commands.identify(self._connection)
                with context.timed(context.starved):
                    time.sleep(POLL_SECONDS)
        return context.wait(BackupStarted)

    def undo(self, facts: Facts, tell: Callable[[Notice], None], *, keep_files: bool) -> None:
        owned = facts.latest(SlotOwned)
        if self.slot and owned and owned.is_ours and not facts.latest(SlotSettled):
            commands.drop_slot_of_cluster(self.endpoint, self.slot, None)


def _next_item(queue: Queue[StreamItem], sink: FileSink, context: Context) -> StreamItem:
    while True:
        since = time.monotonic()
        try:
            with suppress(Empty):
                return queue.get(timeout=TICK_SECONDS)
        finally:
            context.starved(time.monotonic() - since)
        sink.pause()
