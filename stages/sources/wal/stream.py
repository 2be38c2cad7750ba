"""The conversation with a WAL sender."""

import select
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Full, Queue

import msgspec

from bbpipe.contracts.facts import BackupEnded, BackupStarted, TimelineHistory
from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.lsn import format_lsn
from bbpipe.pgformats.wal import (
    Keepalive,
    WalData,
    parse_stream_message,
    segment_start,
    status_message,
)
from bbpipe.pipeline.context import TICK_SECONDS, Context
from bbpipe.pipeline.errors import RunError, TransientError
from bbpipe.server import commands
from bbpipe.server.connection import Connection
from bbpipe.server.errors import SEE_THE_LOG
from bbpipe.server.wal_hold import renewal_seconds

BLOCKED_STATUS_SECONDS = 0.25
"""While the target holds us up, the server's requests for a reply go unread, so replies go out unasked."""
BLOCKED_SECONDS = 2.0
"""The stream is broken off each time that the target has held it up for this long in all.

A server that shuts down waits until a streaming WAL sender has sent all, and what it says meanwhile is stuck behind
the WAL that we have not read. A WAL sender that is not streaming just ends.
"""
ROOM_SECONDS = 0.01


class Timeline(msgspec.Struct, frozen=True):
    """Says that the WAL which follows is of this timeline. `history` is its history file, if it has one."""

    number: int
    history: bytes | None


StreamItem = Timeline | WalData | None
"""None ends the stream."""


class Stream:
    """Talks to the WAL sender. It has a thread that never waits on a ring, so a slow disk causes no timeout."""

    def __init__(
        self,
        connection: Connection,
        slot: str | None,
        status_interval_seconds: float,
        flushed_lsn: Callable[[], int | None],
        queue: Queue[StreamItem],
        context: Context,
    ) -> None:
        self._connection = connection
        self._socket = connection.pgconn.socket
        self._slot = slot
        self._interval_seconds = status_interval_seconds or float("inf")
        self._flushed_lsn = flushed_lsn
        self._queue = queue
        self._context = context
        self._first_lsn = self._lsn = 0
        self._reported_lsn = 0
        self._replied = self._blocked_seconds = 0.0
        self._has_heard_end = False

    def follow(self, started: BackupStarted, segment_bytes: int) -> None:
        self._first_lsn = segment_start(started.lsn, segment_bytes)
        position: tuple[int, int] | None = (started.timeline, started.lsn)
        while position:
            timeline, start_lsn = position
            self._lsn = segment_start(start_lsn, segment_bytes)
            self._put(Timeline(timeline, self._history_of(timeline)))
            position = commands.start_replication(self._connection, self._slot, self._lsn, timeline)
            try:
                position = position or self._copy(timeline)
            except FormatError as error:
                raise RunError(f"the WAL stream is broken: {error}", SEE_THE_LOG) from None
        self._connection.pgconn.finish()
        self._put(None)

    def _history_of(self, timeline: int) -> bytes | None:
        """The timeline's history file, or None if there is none.

        A file that is known to be gone is not asked for, since the error would drop the temporary replication slot.
        """
        if timeline == 1:
            return None
        known = self._context.wait(TimelineHistory)
        if timeline == known.timeline:
            return known.content or None
        return commands.timeline_history(self._connection, timeline)

    def _copy(self, timeline: int) -> tuple[int, int] | None:
        """Stream up to the backup's end. If the timeline ends first, give the next one and its start."""
        connection = self._connection
        heard = time.monotonic()
        # A replication slot that has reserved no WAL holds it from this report on.
        self._reply()
        while not self._has_reached_end(timeline):
            payload = connection.copy_data()
            if payload is None:
                return self._end_of_copy()
            if payload:
                self._handle(parse_stream_message(payload))
                if self._blocked_seconds > BLOCKED_SECONDS and (position := self._break_off(timeline)):
                    return position
                heard = time.monotonic()
            elif not self._wait_for_input():
                connection.check_silence(heard)
            now, patience_seconds = time.monotonic(), connection.endpoint.timeout_seconds / 3
            if patience_seconds and now - max(heard, self._replied) > patience_seconds:
                self._reply(wants_reply=True)
            elif now - self._replied > self._interval_seconds:
                self._reply(wants_reply=now - heard > self._interval_seconds / 2)
            elif self._slot and self._safe_lsn() != self._reported_lsn:
                self._reply()
        return None

    def _break_off(self, timeline: int) -> tuple[int, int] | None:
        """End the stream, and take it up again once there is room. If the timeline has ended, give the next one."""
        connection = self._connection
        commands.end_stream(connection)
        pause_seconds, renewed = renewal_seconds(connection), time.monotonic()
        while self._queue.full():
            connection.notice_loss(ROOM_SECONDS)
            if time.monotonic() - renewed > pause_seconds:
                if self._slot:
                    commands.renew_slot(connection, self._slot, self._safe_lsn())
                else:
                    commands.identify(connection)
                renewed = time.monotonic()
        self._blocked_seconds, lsn = 0, self._lsn
        if commands.identify(connection).timeline != timeline:
            # A standby may have sent WAL from past the point where it then left the timeline.
            lsn = min(lsn, commands.current_history(connection).ends.get(timeline, lsn))
        if position := commands.start_replication(connection, self._slot, lsn, timeline):
            return position
        self._reply()
        return None

    def _wait_for_input(self) -> bool:
        """Wait for a tick at most. News of the backup's end cuts the wait short, since no more WAL may be needed."""
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        if not self._has_heard_end:
            poller.register(self._context.alarm_for(BackupEnded), select.POLLIN)
        poller.poll(1000 * TICK_SECONDS)
        self._has_heard_end = self._context.latest(BackupEnded) is not None
        return self._connection.wait_for_input(0)

    def _has_reached_end(self, timeline: int) -> bool:
        """Whether all of the backup's WAL has come.

        The LSN alone does not tell, since a standby may send WAL of an old timeline from past the point where it left
        it.
        """
        ended = self._context.latest(BackupEnded)
        return bool(ended and timeline >= ended.timeline and self._lsn >= ended.lsn)

    def _end_of_copy(self) -> tuple[int, int]:
        if position := commands.after_stream(self._connection):
            return position
        raise TransientError("the server ended the WAL stream before the backup's end", SEE_THE_LOG)

    def _handle(self, message: WalData | Keepalive) -> None:
        if isinstance(message, Keepalive):
            if message.wants_reply:
                # A server that shuts down asks until all is flushed, which a segment's first part never is. Where
                # a reply names no such position, it goes by what was received.
                self._send_status(0, wants_reply=False)
        elif message.lsn != self._lsn:
            raise FormatError(f"it jumps from {format_lsn(self._lsn)} to {format_lsn(message.lsn)}")
        elif self._offer(message):
            self._lsn += len(message.data)

    def _offer(self, message: WalData) -> bool:
        """Queue the message, unless the stream is to be broken off first."""
        while self._queue.full():
            if self._blocked_seconds > BLOCKED_SECONDS:
                return False
            since = time.monotonic()
            if since - self._replied > BLOCKED_STATUS_SECONDS:
                self._reply()
            try:
                self._queue.put(message, timeout=TICK_SECONDS)
            except Full:
                self._context.check()
            else:
                return True
            finally:
                self._blocked_seconds += time.monotonic() - since
        self._queue.put(message)
        return True

    def _put(self, item: Timeline | None) -> None:
        while True:
            with suppress(Full):
                return self._queue.put(item, timeout=TICK_SECONDS)
            self._context.check()

    def _safe_lsn(self) -> int:
        """The point before which the server may remove its WAL."""
        return self._flushed_lsn() or self._first_lsn

    def _reply(self, *, wants_reply: bool = False) -> None:
        self._reported_lsn = self._safe_lsn()
        self._send_status(self._reported_lsn if self._slot else 0, wants_reply=wants_reply)

    def _send_status(self, flushed_lsn: int, *, wants_reply: bool) -> None:
        self._connection.put_copy_data(status_message(self._lsn, flushed_lsn, time.time(), wants_reply=wants_reply))
        self._replied = time.monotonic()
