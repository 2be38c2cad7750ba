"""Holds the WAL that a backup has yet to fetch, on a server that limits what a replication slot may hold.

Such a server takes a replication slot away by ending the connection that owns it. It counts a backup's replication slot
as idle, and measures the WAL that it holds from the checkpoint before the backup's own. So here the replication slot
gets a connection to itself, which keeps it in use, moves it up to what the backup still needs, and makes another if it
is taken away before the backup has started.
"""

import threading
import time
from collections.abc import Callable
from typing import Self

import msgspec

from bbpipe.pgformats.versions import Since
from bbpipe.pipeline.context import TICK_SECONDS, Context
from bbpipe.pipeline.errors import RunError, TransientError
from bbpipe.server import commands
from bbpipe.server.connection import Connection
from bbpipe.server.errors import CONFLICT_WITH_RECOVERY, ServerError
from bbpipe.server.landmark import landmark_of, sees

RENEW_SECONDS = 10.0
"""The longest time between two uses of the replication slot."""


class SlotLimits(msgspec.Struct, frozen=True):
    idle_seconds: float
    """idle_replication_slot_timeout, or 0 if there is none."""
    kept_size: str | None
    """max_slot_wal_keep_size, as the server shows it, or None if there is no limit."""

    @classmethod
    def of(cls, connection: Connection) -> Self:
        has_timeout = connection.major >= Since.IDLE_REPLICATION_SLOT_TIMEOUT
        idle_seconds = connection.show_seconds("idle_replication_slot_timeout") if has_timeout else 0
        kept_size = connection.show("max_slot_wal_keep_size")
        return cls(idle_seconds, None if kept_size == "-1" else kept_size)

    @property
    def names(self) -> list[str]:
        """The names of the limits that are in force."""
        values = {"idle_replication_slot_timeout": self.idle_seconds, "max_slot_wal_keep_size": self.kept_size}
        return [name for name, value in values.items() if value]


def renewal_seconds(connection: Connection) -> float:
    """How often an idle connection and its replication slot must be used, for the server to leave them alone."""
    timeouts = filter(None, [SlotLimits.of(connection).idle_seconds, commands.idle_timeout_seconds(connection)])
    return min([RENEW_SECONDS, *(seconds / 4 for seconds in timeouts)])


def hold_wal_apart(
    backup: Connection,
    limits: SlotLimits,
    connect: Callable[[], Connection],
    needed_lsn: Callable[[], int | None],
    context: Context,
) -> "WalHold | None":
    """Hold the WAL from `needed_lsn` on, on a second connection, until it is released or the stage ends.

    `needed_lsn` gives None before the backup has started, and once it has ended.

    Return None if that is not possible. The backup's own connection then has to hold the WAL.
    """
    try:
        hold = WalHold(backup, limits, connect, needed_lsn)
    except RunError as error:
        context.warn(
            f"{' or '.join(limits.names)} can end this backup, "
            f"since no second connection can look after its replication slot: {error.message}",
            "allow one more connection, or turn that setting off",
        )
        return None
    context.spawn(hold.maintain, "hold")
    context.cleanup.callback(hold.await_release)
    return hold


class WalHold:
    """A connection of its own with a temporary replication slot, which `maintain` keeps alive on a thread."""

    def __init__(
        self,
        backup: Connection,
        limits: SlotLimits,
        connect: Callable[[], Connection],
        needed_lsn: Callable[[], int | None],
    ) -> None:
        self._limits = limits
        self._connect = connect
        self._needed_lsn = needed_lsn
        self._renew_seconds = renewal_seconds(backup)
        self._held_lsn: int | None = None
        self._released, self._ended = threading.Event(), threading.Event()
        self._take_slot()
        if not sees(backup, landmark_of(self._connection, self._slot)):
            self._connection.close()
            raise RunError("it reached another server")

    def maintain(self) -> None:
        try:
            while not self._released.is_set():
                try:
                    self._keep_in_use()
                except RunError as error:
                    self._replace_slot(error)
        finally:
            commands.close_with_slot(self._connection, self._slot)
            self._ended.set()

    def release(self) -> None:
        self._released.set()

    def await_release(self) -> None:
        self.release()
        # If the server is slow to answer, the temporary replication slot is dropped when this process ends.
        self._ended.wait(1)

    def _take_slot(self) -> None:
        self._connection = self._connect()
        try:
            self._slot = commands.create_temporary_slot(self._connection)
        except RunError:
            self._connection.close()
            raise

    def _keep_in_use(self) -> None:
        renewed = time.monotonic()
        while not self._released.is_set():
            self._connection.notice_loss(TICK_SECONDS)
            needed_lsn = self._needed_lsn()
            if needed_lsn != self._held_lsn or time.monotonic() - renewed > self._renew_seconds:
                commands.renew_slot(self._connection, self._slot, needed_lsn)
                self._held_lsn, renewed = needed_lsn, time.monotonic()

    def _replace_slot(self, error: RunError) -> None:
        """Take a new replication slot in place of a lost one, or fail the run if WAL that it needs went with it.

        The backup's own checkpoint may cause a loss, since until the replication slot is moved to the backup's start,
        it holds more WAL than is needed. And a standby may cancel any query, which costs the slot but no WAL.
        """
        is_conflict = isinstance(error, ServerError) and error.sqlstate == CONFLICT_WITH_RECOVERY
        if self._held_lsn and self._needed_lsn() and not is_conflict:
            raise (TransientError if isinstance(error, TransientError) else RunError)(
                f"the replication slot that held the backup's WAL is lost: {error.message}",
                f"the server's log says why; if it names {' or '.join(self._limits.names)}, raise that",
            )
        self._connection.close()
        # A server that ends every connection at once must not be asked in a tight loop.
        if not self._released.wait(TICK_SECONDS):
            self._take_slot()
