"""The stage that streams WAL beside the backup."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, Full, Queue

from pgformats.errors import FormatError
from pgformats.lsn import format_lsn
from pgformats.tar import Kind
from pgformats.wal import (
    Keepalive,
    WalData,
    done_marker,
    history_name,
    parse_stream_message,
    segment_name,
    segment_start,
    status_message,
)
from pipeline.context import TICK_SECONDS, Context
from pipeline.errors import RunError, TransientError
from pipeline.messages import Fact, Facts, Notice
from pipeline.stage import Stage
from stages.facts import BackupEnded, BackupStarted, ClusterInfo, Durable, Journaled, SlotSettled, WalHeld
from stages.files.sink import WAL, Entry, FileSink, SinkFactory, put_file, write_zeros
from stages.server import commands
from stages.server.connection import Connection
from stages.server.endpoint import Endpoint
from stages.server.errors import SEE_THE_LOG, UNDEFINED_OBJECT, ServerError

QUEUED_MESSAGES = 32
BLOCKED_STATUS_SECONDS = 0.25
"""While the target holds us up, the server's requests for a reply go unread, so replies go out unasked."""
POLL_SECONDS = 0.02


class SlotCreated(Fact, frozen=True):
    pass


@dataclass(frozen=True)
class _Timeline:
    number: int
    history: bytes | None


_Item = _Timeline | WalData | None


@dataclass(kw_only=True)
class Wal(Stage):
    """Gives its sink whole segments from the backup's start to its end, on a connection of its own."""

    endpoint: Endpoint
    slot: str | None
    creates_slot: bool
    adopts_slot: bool
    """An earlier run into the same target has made it, or was about to."""
    waits_for_journal: bool
    temporary_slot: bool
    status_interval_seconds: float
    sink: SinkFactory
    name: str = "wal"

    def prepare(self, context: Context) -> None:
        self._connection = connection = Connection(self.endpoint, context)
        self._slot_exists = False
        if self.slot:
            self._check_slot(self.slot)
        if commands.identify(connection).system_id != context.wait(ClusterInfo).system_id:
            raise RunError("the two connections reached different clusters", "name just one server in source.dsn")

    def _check_slot(self, slot: str) -> None:
        try:
            commands.probe_slot(self._connection, slot)
            self._slot_exists = True
        except ServerError as error:
            if not ((self.creates_slot or self.adopts_slot) and error.sqlstate == UNDEFINED_OBJECT):
                raise
        else:
            if self.creates_slot and not self.adopts_slot:
                raise RunError(
                    f'replication slot "{slot}" already exists',
                    "use it as it is, without wal.create_slot, or choose another name",
                )

    def run(self, context: Context) -> None:
        slot = self.slot
        if slot and not self._slot_exists:
            if self.waits_for_journal:
                context.wait(Journaled)
            commands.create_slot(self._connection, slot)
            context.post(SlotCreated())
        elif not slot and self.temporary_slot:
            slot = commands.create_temporary_slot(self._connection)
        context.post(WalHeld(slot))
        cluster, started = context.wait(ClusterInfo), self._await_start(context)
        queue: Queue[_Item] = Queue(QUEUED_MESSAGES)
        stream = _Stream(self._connection, slot, self.status_interval_seconds, queue, context)
        join = context.spawn(lambda: stream.follow(started, cluster.wal_segment_bytes), "stream")
        segments = _Segments(sink := self.sink(context), cluster)
        while item := _next_item(queue, sink, context):
            segments.take(item)
            if isinstance(item, WalData):
                context.meter.add_bytes(len(item.data))
        join()
        segments.finish()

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
        if (
            self.slot
            and (facts.latest(SlotCreated) or (self.adopts_slot and keep_files))
            and not facts.latest(SlotSettled)
        ):
            commands.drop_slot_of_cluster(self.endpoint, self.slot, None)


def _next_item(queue: Queue[_Item], sink: FileSink, context: Context) -> _Item:
    while True:
        since = time.monotonic()
        try:
            with suppress(Empty):
                return queue.get(timeout=TICK_SECONDS)
        finally:
            context.starved(time.monotonic() - since)
        sink.pause()


class _Stream:
    """Talks to the WAL sender. It has a thread that never waits on a ring, so a slow disk causes no timeout."""

    def __init__(
        self,
        connection: Connection,
        slot: str | None,
        status_interval_seconds: float,
        queue: Queue[_Item],
        context: Context,
    ) -> None:
        self._connection = connection
        self._slot = slot
        self._interval_seconds = status_interval_seconds or float("inf")
        self._queue = queue
        self._context = context
        self._first_lsn = self._lsn = 0
        self._replied = 0.0

    def follow(self, started: BackupStarted, segment_bytes: int) -> None:
        self._first_lsn = segment_start(started.lsn, segment_bytes)
        position: tuple[int, int] | None = (started.timeline, started.lsn)
        while position:
            timeline, self._lsn = position[0], segment_start(position[1], segment_bytes)
            history = commands.timeline_history(self._connection, timeline) if timeline > 1 else None
            self._put(_Timeline(timeline, history), streaming=False)
            position = commands.start_replication(self._connection, self._slot, self._lsn, timeline)
            try:
                position = position or self._copy()
            except FormatError as error:
                raise RunError(f"the WAL stream is broken: {error}", SEE_THE_LOG) from None
        self._connection.pgconn.finish()
        self._put(None, streaming=False)

    def _copy(self) -> tuple[int, int] | None:
        """Stream up to the backup's end. If the timeline ends first, give the next one and its start."""
        connection = self._connection
        heard = time.monotonic()
        while not ((ended := self._context.latest(BackupEnded)) and self._lsn >= ended.lsn):
            payload = connection.copy_data()
            if payload is None:
                return self._end_of_copy()
            if payload:
                self._handle(parse_stream_message(payload))
                heard = time.monotonic()
            elif not connection.wait_for_input(POLL_SECONDS):
                connection.check_silence(heard)
            now, patience_seconds = time.monotonic(), connection.endpoint.timeout_seconds / 3
            if patience_seconds and now - max(heard, self._replied) > patience_seconds:
                self._reply(wants_reply=True)
            elif now - self._replied > self._interval_seconds:
                self._reply(wants_reply=now - heard > self._interval_seconds / 2)
        return None

    def _end_of_copy(self) -> tuple[int, int]:
        commands.next_timeline(self._connection)
        with suppress(RunError):
            self._connection.put_copy_end()
        if position := commands.next_timeline(self._connection):
            return position
        raise TransientError("the server ended the WAL stream before the backup's end", SEE_THE_LOG)

    def _handle(self, message: WalData | Keepalive) -> None:
        if isinstance(message, Keepalive):
            if message.wants_reply:
                self._reply()
        elif message.lsn != self._lsn:
            raise FormatError(f"it jumps from {format_lsn(self._lsn)} to {format_lsn(message.lsn)}")
        else:
            self._put(message, streaming=True)
            self._lsn += len(message.data)

    def _put(self, item: _Item, *, streaming: bool) -> None:
        while True:
            if streaming and self._queue.full() and time.monotonic() - self._replied > BLOCKED_STATUS_SECONDS:
                self._reply()
            with suppress(Full):
                return self._queue.put(item, timeout=TICK_SECONDS)
            self._context.check()

    def _reply(self, *, wants_reply: bool = False) -> None:
        durable = self._context.latest(Durable, "wal") or self._context.latest(Durable, "wal-compress")
        flushed_lsn = durable.token if durable else self._first_lsn
        message = status_message(self._lsn, flushed_lsn if self._slot else 0, time.time(), wants_reply=wants_reply)
        self._connection.put_copy_data(message)
        self._replied = time.monotonic()


class _Segments:
    """Cuts the stream into files. A segment that was not received whole is filled up with zeros."""

    def __init__(self, sink: FileSink, cluster: ClusterInfo) -> None:
        self._sink = sink
        self._cluster = cluster
        self._timeline = 0
        self._name = ""
        self._missing_bytes = 0

    def take(self, item: _Timeline | WalData) -> None:
        if isinstance(item, WalData):
            self._write(item.lsn, item.data)
            return
        self._fill_up()
        self._timeline = item.number
        if item.history is not None:
            name = history_name(item.number)
            put_file(self._sink, WAL, name.encode(), item.history, self._cluster.file_mode)
            self._mark_done(name)

    def finish(self) -> None:
        self._fill_up()
        self._sink.finish()

    def _write(self, lsn: int, data: memoryview) -> None:
        segment_bytes = self._cluster.wal_segment_bytes
        while data:
            if not self._missing_bytes:
                self._name = segment_name(self._timeline, lsn, segment_bytes)
                self._sink.open(Entry(WAL, Kind.FILE, self._name.encode(), segment_bytes, self._cluster.file_mode))
                self._missing_bytes = segment_bytes
            piece, data = data[: self._missing_bytes], data[self._missing_bytes :]
            self._sink.write([piece])
            self._missing_bytes -= len(piece)
            lsn += len(piece)
            if not self._missing_bytes:
                self._sink.close()
                self._mark_done(self._name)
                self._sink.mark(lsn)

    def _fill_up(self) -> None:
        if self._missing_bytes:
            write_zeros(self._sink, self._missing_bytes)
            self._sink.close()
            self._missing_bytes = 0

    def _mark_done(self, name: str) -> None:
        put_file(self._sink, WAL, done_marker(name).encode(), b"", self._cluster.file_mode)
