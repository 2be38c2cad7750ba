"""Gets the nonce in a server's pg_control, which is the key to the maps of its encrypted backups."""

import os
import time
from collections.abc import Callable
from contextlib import suppress

from bbpipe.formats.unpack import Unpacker
from bbpipe.pgformats import backup_reply as reply
from bbpipe.pgformats.archives import MAIN, Entry
from bbpipe.pgformats.control import CONTROL_PATH, nonce_in, parse_control
from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.wire import Data, ServerReport
from bbpipe.pipeline.errors import DamageError, RunError, TransientError
from bbpipe.pipeline.files import read_if_present
from bbpipe.pipeline.host.state import state_folder
from bbpipe.pipeline.quantities import MIB
from bbpipe.server.channels import open_channel
from bbpipe.server.commands import BackupRequest
from bbpipe.server.connection import Connection
from bbpipe.server.endpoint import Endpoint
from bbpipe.server.errors import server_error
from bbpipe.server.file_reads import IN_FLIGHT_HINT, FileQuery
from bbpipe.server.lineage.proof import Server

_NONCE_BYTES = 32


def nonce_at_hand(server: Server, pgdata: str | None) -> bytes | None:
    """From the data directory, from this host's memo, or over SQL. None if the role may not read files."""
    if pgdata:
        return nonce_in(read_if_present(os.path.join(os.fsencode(pgdata), CONTROL_PATH)) or b"")
    with suppress(OSError), open(memo_path(server.cluster.system_id), "rb") as file:
        if len(nonce := file.read()) == _NONCE_BYTES:
            return nonce
    if server.sql:
        try:
            return nonce_in(FileQuery.suiting(server.sql, wants_check=True).read(server.sql, CONTROL_PATH) or b"")
        except TransientError:
            raise
        except RunError:
            pass
    return None


def nonce_from_base_backup(
    endpoint: Endpoint, max_rate: int | None, notice: Callable[[str], None], *, fast_checkpoint: bool
) -> bytes:
    """A replication connection can fetch no single file. So take a whole backup, and keep only its pg_control."""
    request = BackupRequest.throwaway(
        "bbpipe fetches pg_control", fast_checkpoint=fast_checkpoint, estimate_size=False, max_rate=max_rate
    )
    with Connection(endpoint, None) as connection:
        channel, reader = open_channel(connection, notice), _ReplyReader(connection.major)
        with channel.socket:
            channel.start(request.command(connection.major))
            area, heard = memoryview(bytearray(MIB)), time.monotonic()
            try:
                while not reader.has_ended:
                    count, _, error = channel.fill(area)
                    reader.feed(area[:count])
                    if error and not reader.has_ended:
                        raise error
                    if count or not reader.has_started:
                        heard = time.monotonic()
                    connection.check_silence(heard)
                parse_control(reader.control)
            except FormatError as error:
                raise DamageError(f"the server's reply is damaged: {error}", IN_FLIGHT_HINT) from None
    return nonce_in(reader.control)


def memo_path(system_id: int) -> str:
    return os.path.join(state_folder(), f"bbpipe-{system_id}.nonce-1")


def remember(nonce: bytes, system_id: int) -> None:
    """Raises OSError. A memo that a crash has cut short is ignored."""
    os.makedirs(state_folder(), 0o700, exist_ok=True)
    with open(os.open(memo_path(system_id), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(nonce)


class _ReplyReader:
    """Drops all of a base backup but its pg_control."""

    def __init__(self, major: int) -> None:
        self._decoder = reply.ReplyDecoder(major)
        self._unpacker: Unpacker | None = None
        self._is_control = self.has_started = self.has_ended = False
        self.control = b""

    def feed(self, view: memoryview) -> None:
        for event in self._decoder.feed(view):
            match event:
                case reply.ArchiveBegins(oid=oid):
                    self._unpacker, self.has_started = Unpacker(oid, None, self, lambda count: None), True
                case Data(pieces) if self._unpacker:
                    self._unpacker.feed(pieces)
                case reply.Succeeded():
                    self.has_ended = True
                case ServerReport(is_error=True):
                    raise server_error("could not fetch pg_control with a base backup", event)

    def add(self, entry: Entry) -> None:
        pass

    def open(self, entry: Entry) -> None:
        self._is_control = (entry.archive, entry.path) == (MAIN, CONTROL_PATH)

    def write(self, pieces: list[memoryview]) -> None:
        if self._is_control:
            self.control += b"".join(pieces)

    def close(self) -> None:
        pass
