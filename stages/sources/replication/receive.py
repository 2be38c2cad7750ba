"""The stage that owns the backup's connection."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from bbpipe.contracts.facts import (
    BackupEnded,
    BackupStarted,
    Phase,
    PrimaryConninfo,
    ReplyEnded,
    Step,
    TimelineHistory,
    Transport,
)
from bbpipe.contracts.roles import Role
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import RunError, TransientError, spell, spell_set
from bbpipe.pipeline.ring import Outbox, Ring
from bbpipe.pipeline.stage import Stage
from bbpipe.pipeline.throttle import Throttle
from bbpipe.server.cancel import cancel_command
from bbpipe.server.channels import Channel, open_channel
from bbpipe.server.commands import (
    SERVER_MAX_RATE,
    BackupRequest,
    create_temporary_slot,
    describe_cluster,
    history_content,
    identify,
)
from bbpipe.server.connection import Connection
from bbpipe.server.endpoint import Endpoint
from bbpipe.server.errors import FEATURE_NOT_SUPPORTED, ServerError
from bbpipe.server.history import MissingHistory
from bbpipe.server.landmark import await_wal_connection
from bbpipe.server.sockets import reset_on_close
from bbpipe.server.transport import heed_mptcp, transport_on
from bbpipe.server.wal_hold import SlotLimits, hold_wal_apart
from bbpipe.stages.verdicts.stall import bounded_stall

LAST_WORDS_SECONDS = 0.3
"""When the connection is lost, parse gets this long to find the server's own reason."""
TRANSPORT_SECONDS = 1.0
"""How often the state of the connection is looked at."""
_WITH_WARNINGS = "-c client_min_messages=warning"


@dataclass(kw_only=True)
class Receive(Stage):
    """Asks for the backup, and moves the reply into a bytes ring without looking at it."""

    endpoint: Endpoint
    request: BackupRequest
    ring: Ring
    waits_for_wal: bool
    holds_wal: bool
    """Keep WAL with a temporary replication slot, until the server sends it at the end."""
    stall_seconds: float
    """How long the target may stall meanwhile."""
    posts_conninfo: bool
    parent_manifest: Callable[[], Iterator[bytes]] | None
    """Gives the manifest that an incremental backup builds on."""
    role: Role = Role.RECEIVE

    def prepare(self, context: Context) -> None:
        self._connection = connection = self._connect(context)
        RunError.raise_for(self.request.unsupported(connection.major))
        self._flowing_seconds = self._silent_seconds = 0.0
        connection.relay_login_warnings(context)
        cluster = describe_cluster(connection)
        self._channel = open_channel(connection, context.notice)
        self._post_transport(context)
        if self.posts_conninfo:
            context.post(PrimaryConninfo(connection.standby_conninfo()))
        self._post_history(context)
        if self.parent_manifest:
            self._upload(self.parent_manifest())
        context.post(cluster)

    def run(self, context: Context) -> None:
        if self.waits_for_wal:
            await_wal_connection(self._connection, context)
        command = self.request.command(self._connection.major, blackhole_name=self._blackhole_name())
        if self.holds_wal:
            self._hold_wal(context)
        context.debug(command)
        if self.request.fast_checkpoint:
            context.post(Phase(Step.CHECKPOINT))
        else:
            hint = f"it can take minutes; {spell('source.checkpoint', 'fast')} starts at once"
            context.post(Phase(Step.SPREAD_CHECKPOINT, hint))
        # Within a file, a server heeds a client's leaving only when a send fails in a new way. After a reset, the
        # first two fail differently, so even a kill of this process stops it.
        reset_on_close(self._channel.socket, wanted=True)
        context.cleanup.callback(self._leave, context)
        self._channel.start(command)
        outbox = Outbox([self.ring], context)
        try:
            with bounded_stall(self.stall_seconds if self.holds_wal else 0, context):
                self._pump(self._channel, outbox, context)
        except RunError as error:
            if not self._reply_ends(context):
                in_spread_checkpoint = not (self.request.fast_checkpoint or context.latest(BackupStarted))
                if not (in_spread_checkpoint and isinstance(error, TransientError)):
                    raise
                fast = spell("source.checkpoint", "fast")
                hint = f"a spread checkpoint is silent, and a proxy may drop that; try {fast}"
                raise TransientError(error.message, hint) from None
        self._post_transport(context)
        outbox.close()

    def _connect(self, context: Context) -> Connection:
        """Only the server's warnings tell of a link that it skips, or name a damaged page. So none may be held back."""
        connection = Connection(self.endpoint, context)
        if connection.show("client_min_messages") != "error":
            return connection
        connection.close()
        options = {**self.endpoint.options, "options": f"{self.endpoint.setting('options')} {_WITH_WARNINGS}"}
        return Connection(replace(self.endpoint, options=options), context)

    def _post_history(self, context: Context) -> None:
        try:
            context.post(TimelineHistory(*history_content(self._connection)))
        except MissingHistory as missing:
            if self.parent_manifest:
                raise
            missing.warn_of_copy(context)
            context.post(TimelineHistory(identify(self._connection).timeline, b""))

    def _hold_wal(self, context: Context) -> None:
        def connect() -> Connection:
            return Connection(replace(self.endpoint, mptcp="off"), context)

        def needed_lsn() -> int | None:
            started = context.latest(BackupStarted)
            return started.lsn if started and not context.latest(BackupEnded) else None

        limits = SlotLimits.of(self._connection)
        if limits.kept_size:
            context.warn(
                f"max_slot_wal_keep_size is {limits.kept_size}, so this backup fails "
                "if the server writes more WAL than that before it ends",
                f"raise it, or {spell_set('wal.method', 'stream')}, which takes the WAL as it comes",
            )
        if limits.names and hold_wal_apart(self._connection, limits, connect, needed_lsn, context):
            return
        try:
            create_temporary_slot(self._connection)
        except ServerError as error:
            context.warn(f"nothing holds the WAL until it is fetched: {error.message}", error.hint)

    def _leave(self, context: Context) -> None:
        """Cancel the backup on the server, unless it is complete.

        Left alone, the server would go on waiting for its checkpoint or its archiver, or compressing a file.
        """
        if context.latest(ReplyEnded):
            reset_on_close(self._channel.socket, wanted=False)
        elif not cancel_command(self._connection.pgconn):
            pid = self._connection.pgconn.backend_pid
            context.warn(
                "the server did not answer the request to cancel the backup, and may go on with it for a while",
                f"if pg_stat_progress_basebackup still shows it, run SELECT pg_terminate_backend({pid}) there",
            )

    def _pump(self, channel: Channel, outbox: Outbox, context: Context) -> None:
        # The server keeps to any lower limit by itself.
        rate = self.request.max_rate
        throttle = Throttle(rate if rate and rate > SERVER_MAX_RATE else None)
        heard = looked = time.monotonic()
        while True:
            area = outbox.acquire().area
            began = time.monotonic()
            filled, waited_seconds, error = channel.fill(area)
            if filled:
                outbox.publish(filled)
            if error:
                raise error
            context.starved(waited_seconds)
            context.meter.add_bytes(filled)
            context.meter.add_source_bytes(filled)
            throttle.pace(filled, context)
            self._note_flow(filled, time.monotonic() - began)
            if filled and time.monotonic() - looked > TRANSPORT_SECONDS:
                looked = time.monotonic()
                self._post_transport(context)
            if filled or not self._should_be_sending(context):
                heard = time.monotonic()
            elif context.latest(ReplyEnded):
                return
            else:
                self._connection.check_silence(heard)

    def _note_flow(self, count: int, seconds: float) -> None:
        if count:
            self._flowing_seconds += seconds
        elif self._flowing_seconds:
            self._silent_seconds += seconds

    def _should_be_sending(self, context: Context) -> bool:
        """Whether silence means trouble. A checkpoint and a wait for the archiver are silent, and have keepalives."""
        if context.latest(ReplyEnded):
            return True
        return not self.request.wait_for_archiving and context.latest(BackupStarted) is not None

    def _reply_ends(self, context: Context) -> bool:
        """Wait for parse to read what has come, and return whether that completes the reply.

        If it holds an error from the server, this stage is cancelled meanwhile.
        """
        context.wait_until(lambda: self.ring.fill == 0 or context.latest(ReplyEnded) is not None)
        deadline = time.monotonic() + LAST_WORDS_SECONDS
        context.wait_until(lambda: time.monotonic() > deadline or context.latest(ReplyEnded) is not None)
        return context.latest(ReplyEnded) is not None

    def _upload(self, manifest: Iterator[bytes]) -> None:
        self._connection.query("UPLOAD_MANIFEST")
        for piece in manifest:
            self._connection.put_copy_data(piece)
        self._connection.put_copy_end()
        self._connection.results("could not upload the earlier backup's manifest")

    def _blackhole_name(self) -> str:
        """The server's name for its blackhole target, which some call server-blackhole.

        The probe fails either way, but with another SQLSTATE if the name is unknown.
        """
        if self.request.server_target == "blackhole":
            try:
                self._connection.query("BASE_BACKUP (TARGET 'blackhole', TARGET_DETAIL 'probe')")
            except ServerError as error:
                if error.sqlstate == FEATURE_NOT_SUPPORTED:
                    return "server-blackhole"
        return "blackhole"

    def _post_transport(self, context: Context) -> None:
        # A full link is never silent.
        transport = transport_on(self._connection, is_steady=self._silent_seconds < self._flowing_seconds / 3)
        if transport != context.latest(Transport):
            context.post(transport)
            if not context.latest(ReplyEnded):
                heed_mptcp(self._connection, transport, context)
