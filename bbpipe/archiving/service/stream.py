"""Cuts a server's WAL stream into segments for the archive, and reports as flushed only what is durable there."""

import math
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from bbpipe.archiving.service.shutdown import ShutdownWatch
from bbpipe.config import Job
from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.lsn import WalPoint, format_lsn
from bbpipe.pgformats.wal import (
    NO_END,
    History,
    Keepalive,
    parse_stream_message,
    segment_name,
    segment_start,
    status_message,
)
from bbpipe.pgformats.wal.reader import HEADER_BYTES
from bbpipe.pipeline.context import TICK_SECONDS
from bbpipe.pipeline.errors import RunError, TransientError
from bbpipe.plan.intake import open_intake
from bbpipe.repository.wal.archive import WalArchive
from bbpipe.repository.wal.intake import Offer, Ticket, copy_into
from bbpipe.server import commands
from bbpipe.server.connection import Connection
from bbpipe.server.errors import SEE_THE_LOG, ServerError
from bbpipe.stages.sources.wal.stream import BLOCKED_STATUS_SECONDS

BUSY_TICK_SECONDS = 0.01
"""How often to check whether the store has taken a pending segment."""
STOP_SECONDS = 10.0
"""How long the service still waits for the store after a stop signal."""


@dataclass(frozen=True)
class _Submitted:
    ticket: Ticket
    end_lsn: int


class SegmentStream:
    """Archives the WAL that comes over one connection.

    It reads no more WAL while the intake is full, which bounds its memory. The replication slot holds the rest.
    """

    def __init__(self, connection: Connection, slot: str, archive: WalArchive, job: Job, segment_bytes: int) -> None:
        self.flushed_lsn = 0
        self._connection = connection
        self._replication_slot = slot
        self._intake = open_intake(archive, job, segment_bytes)
        self._segment_bytes = segment_bytes
        self._partial_seconds = job.archive.partial_seconds
        self._status_seconds = job.wal.status_interval_seconds or math.inf
        self._start = WalPoint(0, 0)
        """The start of the segment that is being received."""
        self._received = bytearray()
        self._until_lsn = NO_END
        self._pending: deque[_Submitted] = deque()
        """The segments that the intake has not finished, oldest first."""
        self._last_complete: Ticket | None = None
        self._unfinished: Ticket | None = None
        self._offered_lsn = 0
        self._offered_at = self._replied_at = -math.inf
        self._is_copying = self._server_wants_flush = False
        self._stop_by = math.inf
        self._shutdown = ShutdownWatch(connection)

    @property
    def is_stopping(self) -> bool:
        return self._stop_by < math.inf

    @property
    def flushed(self) -> WalPoint:
        return WalPoint(self._start.timeline, self.flushed_lsn)

    def stop(self) -> None:
        """Make `follow` store what it has received, and return. A signal handler may call this."""
        self._stop_by = min(self._stop_by, time.monotonic() + STOP_SECONDS)

    def close(self) -> None:
        self._intake.close()

    def follow(self, position: WalPoint, history: History) -> WalPoint | None:
        """Archive one timeline. Return where the next one starts, or None once the service is to stop.

        An ancestor in the server's `history` is left at the segment in which it ends, which its child has too. A server
        that was recovered to before an earlier fork would otherwise stream on to that fork.
        """
        end_lsn = history.ends.get(position.timeline, NO_END)
        self._until_lsn = segment_start(end_lsn, self._segment_bytes) if end_lsn < NO_END else NO_END
        self._start = WalPoint(position.timeline, segment_start(position.lsn, self._segment_bytes))
        self._received, self._offered_lsn = bytearray(), self._start.lsn
        following = commands.start_replication(
            self._connection, self._replication_slot, self._start.lsn, position.timeline
        )
        if not following:
            try:
                has_ended = self._copy()
            except FormatError as error:
                raise RunError(f"the WAL stream is broken: {error}", SEE_THE_LOG) from None
            except (TransientError, ServerError):
                # What has come may be the last that a lost server ever sent.
                self._is_copying = False
                self._connection.close()
                self._store_all()
                raise
            self._store_all()
            if self.is_stopping:
                return None
            if not has_ended:
                with suppress(ServerError):
                    commands.end_stream(self._connection)
                return WalPoint(history.timeline_at(self._lsn + self._segment_bytes - 1), self._lsn)
            if not (following := commands.after_stream(self._connection)):
                raise TransientError("the server has ended the WAL stream", SEE_THE_LOG)
        return WalPoint(*following)

    @property
    def _lsn(self) -> int:
        return self._start.lsn + len(self._received)

    def _copy(self) -> bool:
        """Receive WAL until a stop or the timeline's end. Return True if it was the server that ended the stream."""
        connection, heard_at = self._connection, time.monotonic()
        self._is_copying = True
        while not self.is_stopping and self._lsn < self._until_lsn:
            if (payload := connection.copy_data()) is None:
                self._is_copying = False
                return True
            if payload:
                self._handle(payload)
                heard_at = time.monotonic()
            elif not connection.wait_for_input(BUSY_TICK_SECONDS if self._pending else TICK_SECONDS):
                connection.check_silence(heard_at)
            if not (payload or self._pending):
                self._shutdown.note_caught_up()
            self._shutdown.check()
            self._collect()
            now, patience_seconds = time.monotonic(), connection.endpoint.timeout_seconds / 3 or math.inf
            # A server that is shutting down asks again and again, until all that it has sent is flushed.
            if not self._pending and (self._server_wants_flush or now - self._offered_at > self._partial_seconds):
                self._offer_unfinished()
            if now - max(heard_at, self._replied_at) > patience_seconds:
                self._reply(wants_reply=True)
            elif now - self._replied_at > self._status_seconds:
                self._reply()
        return False

    def _handle(self, payload: memoryview) -> None:
        message = parse_stream_message(payload)
        if isinstance(message, Keepalive):
            if message.wants_reply:
                self._server_wants_flush = True
                # Answered at once, a server that is shutting down would ask so often as to take a whole CPU.
                self._await(lambda: not self._pending)
                self._reply()
            return
        if message.lsn != self._lsn:
            raise FormatError(f"it jumps from {format_lsn(self._lsn)} to {format_lsn(message.lsn)}")
        data = message.data[: min(len(message.data), self._until_lsn - self._lsn)]
        while data:
            room = self._segment_bytes - len(self._received)
            self._received += data[:room]
            data = data[room:]
            if len(self._received) == self._segment_bytes:
                self._offer_complete()

    def _offer_complete(self) -> None:
        # An unfinished state that was stored after the complete segment would not be removed.
        unfinished = self._unfinished
        self._await(
            lambda: len(self._pending) <= self._intake.parallel and (not unfinished or unfinished.stored.done())
        )
        self._last_complete = self._offer(self._received)
        self._start, self._received = WalPoint(self._start.timeline, self._lsn), bytearray()

    def _offer_unfinished(self) -> None:
        self._server_wants_flush = False
        if self._lsn > self._offered_lsn and len(self._received) >= HEADER_BYTES:
            self._unfinished = self._offer(bytes(self._received))
            self._offered_at = time.monotonic()

    def _offer(self, content: bytes | bytearray) -> Ticket:
        name = segment_name(self._start.timeline, self._start.lsn, self._segment_bytes)
        ticket = self._intake.add(Offer(name, partial(copy_into, content)), self._last_complete)
        self._offered_lsn = self._lsn
        self._pending.append(_Submitted(ticket, self._lsn))
        return ticket

    def _store_all(self) -> None:
        if unfinished := self._unfinished:
            self._await(unfinished.stored.done)
        self._offer_unfinished()
        self._await(lambda: not self._pending)

    def _await(self, condition: Callable[[], bool]) -> None:
        while not condition():
            wait([self._pending[0].ticket.stored], TICK_SECONDS)
            self._collect()
            if time.monotonic() - self._replied_at > BLOCKED_STATUS_SECONDS:
                self._reply()
            if self._is_copying:
                self._shutdown.check()
            if time.monotonic() > self._stop_by:
                raise RunError(
                    "stopped by a signal, while the store did not take the last WAL",
                    "the replication slot holds that WAL for the next start",
                )

    def _collect(self) -> None:
        """Advance `flushed_lsn` past the segments that have become durable. Raise the error of one that has failed."""
        flushed_lsn = self.flushed_lsn
        while self._pending and self._pending[0].ticket.stored.done():
            finished = self._pending.popleft()
            finished.ticket.stored.result()
            self.flushed_lsn = finished.end_lsn
        if self.flushed_lsn != flushed_lsn:
            self._reply()

    def _reply(self, *, wants_reply: bool = False) -> None:
        """Report only durable WAL even as written, since synchronous_commit = remote_write relies on that position."""
        self._replied_at = time.monotonic()
        if self._is_copying:
            message = status_message(self.flushed_lsn, self.flushed_lsn, time.time(), wants_reply=wants_reply)
            # A lost connection shows at the next read, after all that the server did send.
            with suppress(RunError):
                self._connection.put_copy_data(message)
