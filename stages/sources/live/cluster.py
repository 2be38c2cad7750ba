"""A running server, as its backup session and its files show it together."""

import time

from bbpipe.pgformats.control import CONTROL_PATH, ControlFile, parse_control
from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.lsn import WalPoint
from bbpipe.pgformats.wal import History
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import DamageError
from bbpipe.repository.record import Witness
from bbpipe.server.endpoint import Endpoint
from bbpipe.server.grants import require_grants
from bbpipe.server.history import history_through
from bbpipe.server.lineage.wal_sources import wal_in_directory
from bbpipe.server.lineage.witness import server_witness, with_wal
from bbpipe.stages.sources.live.files import ClusterFiles, FileReader
from bbpipe.stages.sources.live.session import Session

CONTROL_ATTEMPTS = 20


class LiveCluster:
    """The planner makes it, and the session's stage and its filters share it once it is open."""

    session: Session
    reader: FileReader
    control: ControlFile
    """The server's pg_control as it was when the session began."""

    def __init__(self, endpoint: Endpoint, files: ClusterFiles, *, needs_replication: bool) -> None:
        self.files = files
        self._endpoint = endpoint
        self._needs_replication = needs_replication
        self._is_open = False
        self._timeline_without_history: int | None = None

    def open(self, context: Context) -> None:
        if not self._is_open:
            by_server = self.files.are_read_by_server
            self.session = Session(self._endpoint, context, carries_data=by_server)
            # It takes a replication slot to show that a directory on this host is this server's.
            needs_replication = self._needs_replication or not by_server
            require_grants(self.session.connection, reads_files=by_server, needs_replication=needs_replication)
            self.reader = self.files.open(self.session, context)
            _, self.control = self.read_control()
            self._is_open = True

    def read_control(self) -> tuple[bytes, ControlFile]:
        """Return pg_control, as bytes and parsed. The server overwrites it in place, so a torn read is repeated."""
        for attempt in range(CONTROL_ATTEMPTS):
            time.sleep(0.01 if attempt else 0)
            data = self.reader.read(CONTROL_PATH) or b""
            try:
                return data, parse_control(data)
            except FormatError as error:
                cause = str(error)
        raise DamageError(f"the source is damaged: {cause}", "copy from another server")

    def history(self, timeline: int) -> History:
        """The timeline's history. Raises MissingHistory if its file is gone, except after `do_without_history`."""
        if timeline == self._timeline_without_history:
            return History.parse(timeline, b"")
        return history_through(self.reader.read, self.files.name, timeline)

    def do_without_history(self, timeline: int) -> None:
        self._timeline_without_history = timeline

    def witness(self, start: WalPoint, end: WalPoint, context: Context) -> Witness:
        history, segment_bytes = self.history(end.timeline), self.control.wal_segment_bytes
        with self.session.connection.patiently():
            witness = server_witness(self.session.connection, history, end.lsn)
        read_wal = wal_in_directory(b"pg_wal", history, segment_bytes, self.reader.read)
        return with_wal(witness, read_wal, history, start, end, segment_bytes)
