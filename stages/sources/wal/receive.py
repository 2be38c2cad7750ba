"""The stage that streams WAL beside the backup."""

import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from queue import Empty, Queue

from bbpipe.contracts.facts import (
    BackupEnded,
    BackupStarted,
    ClusterInfo,
    WalHeld,
    delivered_token,
    durable_token,
)
from bbpipe.contracts.news import NeededWal
from bbpipe.contracts.roles import Role
from bbpipe.contracts.sink import FileSink
from bbpipe.pgformats.lsn import WalPoint
from bbpipe.pgformats.wal import History, WalData
from bbpipe.pipeline.context import TICK_SECONDS, Context
from bbpipe.pipeline.errors import RunError, spell
from bbpipe.pipeline.stage import Stage
from bbpipe.server import commands
from bbpipe.server.connection import Connection
from bbpipe.server.endpoint import Endpoint
from bbpipe.server.errors import ServerError
from bbpipe.server.landmark import LandmarkSeen, can_see_slots, landmark_of
from bbpipe.server.named_slot import NamedSlot
from bbpipe.server.wal_hold import SlotLimits
from bbpipe.stages.sinks.chain import Chain
from bbpipe.stages.sources.wal.segments import Segments
from bbpipe.stages.sources.wal.stream import Stream, StreamItem
from bbpipe.stages.verdicts.stall import bounded_stall

QUEUED_MESSAGES = 32
POLL_SECONDS = 0.02


@dataclass(kw_only=True)
class ReceiveWal(Stage):
    """Gives its sink whole segments from the backup's start to its end, on a connection of its own."""

    endpoint: Endpoint
    beside_sql: bool
    """Whether the backup runs on an SQL connection, which can see replication slots in every version."""
    named_slot: NamedSlot | None
    temporary_slot: bool
    """Whether a temporary replication slot may be made."""
    status_interval_seconds: float
    awaits_durable: bool
    """Let the replication slot move on only past WAL that is durable, and not as soon as the target has it."""
    stall_seconds: float
    sink: Chain
    role: Role = Role.WAL

    def prepare(self, context: Context) -> None:
        self._connection = Connection(self.endpoint, context)
        system_id = commands.identify(self._connection).system_id
        if self.named_slot:
            self.named_slot.check(self._connection, system_id, context)
        if system_id != context.wait(ClusterInfo).system_id:
            hint = f"name just one server in {spell('source.dsn')}"
            raise RunError("the two connections reached different clusters", hint)

    def run(self, context: Context) -> None:
        slot = self._hold_wal(context)
        context.post(WalHeld(slot))
        cluster, started = context.wait(ClusterInfo), self._await_start(context)
        queue: Queue[StreamItem] = Queue(QUEUED_MESSAGES)
        flushed = partial(durable_token if self.awaits_durable else delivered_token, self.name, context)
        stream = Stream(self._connection, slot, self.status_interval_seconds, flushed, queue, context)

        def follow() -> None:
            with bounded_stall(self.stall_seconds, context):
                stream.follow(started, cluster.wal_segment_bytes)

        join = context.spawn(follow, "stream")
        sink = self.sink.build(context)
        segments = Segments(sink, cluster, self.name)
        while item := _next_item(queue, sink, context):
            segments.take(item)
            if isinstance(item, WalData):
                context.meter.add_bytes(len(item.data))
            else:
                history = History.parse(item.number, item.history or b"")
        join()
        segments.fill_up()
        ranges = history.ranges(WalPoint(started.timeline, started.lsn), context.wait(BackupEnded).lsn)
        sink.tell(NeededWal(ranges))
        sink.finish()

    def _hold_wal(self, context: Context) -> str | None:
        """Put the replication slot in place, if there is to be one, and give its name."""
        # Under a limit, the backup's own checkpoint could take away a replication slot that reserved WAL before it.
        reserves_wal = not SlotLimits.of(self._connection).names
        if self.named_slot:
            self._show_server_with_spare_slot(context)
            self.named_slot.make(self._connection, context, reserves_wal=reserves_wal)
            return self.named_slot.name
        slot = None
        if self.temporary_slot:
            slot = commands.create_temporary_slot(self._connection, reserves_wal=reserves_wal)
        self._show_server(slot, context)
        return slot

    def _show_server(self, temporary_slot: str | None, context: Context) -> None:
        """Wait until the backup's connection has made sure that it is on the same server."""
        context.post(landmark_of(self._connection, temporary_slot, for_sql=self.beside_sql))
        context.wait(LandmarkSeen)

    def _show_server_with_spare_slot(self, context: Context) -> None:
        """As `_show_server`, with a temporary replication slot that is made just for that, if one can be.

        The named one cannot serve: another server may have its name, and it must not be made on a server that the
        clean-up may never reach again.
        """
        spare = None
        if self.temporary_slot and (self.beside_sql or can_see_slots(self._connection)):
            # The named replication slot may have used up max_replication_slots.
            with suppress(ServerError):
                spare = commands.create_temporary_slot(self._connection, reserves_wal=False)
        self._show_server(spare, context)
        if spare:
            commands.drop_slot(self._connection, spare)

    def _await_start(self, context: Context) -> BackupStarted:
        """Wait for the backup to start, and keep the connection in use meanwhile.

        A replication connection cannot turn idle_session_timeout off, and would take its temporary replication slot
        with it.
        """
        if idle_seconds := commands.idle_timeout_seconds(self._connection):
            asked = time.monotonic()
            while not context.latest(BackupStarted):
                if time.monotonic() - asked > idle_seconds / 3:
                    asked = time.monotonic()
                    commands.identify(self._connection)
                with context.timed(context.starved):
                    time.sleep(POLL_SECONDS)
        return context.wait(BackupStarted)


def _next_item(queue: Queue[StreamItem], sink: FileSink, context: Context) -> StreamItem:
    while True:
        since = time.monotonic()
        try:
            with suppress(Empty):
                return queue.get(timeout=TICK_SECONDS)
        finally:
            context.starved(time.monotonic() - since)
        sink.pause()
