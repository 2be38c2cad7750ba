"""The session's view of a running server's files, through pg_ls_dir and pg_stat_file."""

import hashlib
import os
import re
import secrets
import stat
import struct
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice

from bbpipe.contracts.facts import WalHeld
from bbpipe.pgformats.backup_warnings import SkippedNames
from bbpipe.pgformats.errors import shown
from bbpipe.pgformats.statements import text_array
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import DamageError, RunError
from bbpipe.pipeline.memory import anonymous_shared_memory
from bbpipe.repository.findings import Code, Finding
from bbpipe.server.connection import Connection
from bbpipe.server.endpoint import Endpoint
from bbpipe.server.errors import BAD_ENCODING, ServerError
from bbpipe.server.file_reads import IN_FLIGHT_HINT, FileQuery, call_despite_conflicts, read_failure
from bbpipe.server.page_hashes import PageHash
from bbpipe.server.transport import heed_mptcp, transport_on
from bbpipe.stages.sources.live.files import ClusterFiles, FileReader
from bbpipe.stages.sources.live.session import Session
from bbpipe.stages.sources.live.sql.comparer import Comparing
from bbpipe.stages.sources.live.sql.lane import Connections, LaneReader, SessionLock
from bbpipe.stages.sources.live.sql.lender import Lender
from bbpipe.stages.sources.live.sql.links import LibpqLink
from bbpipe.stages.sources.live.sql.reader import SqlReader
from bbpipe.stages.sources.live.sql.symlinks import ask_for_links
from bbpipe.stages.verdicts.late_findings import weigh_late

STATUSES_AT_ONCE = 2000

# Each of these takes paths, and gives one bytea.
_NUL = "decode('00', 'hex')"
_NAMES = f"SELECT string_agg(textsend(name) || {_NUL}, '') FROM pg_ls_dir(($1::text[])[1], true, false) AS name"
_TABLESPACES = (
    f"SELECT string_agg(textsend(name) || {_NUL} || textsend(pg_tablespace_location(name::oid)) || {_NUL}, '') "
    "FROM pg_ls_dir(($1::text[])[1], true, false) AS name "
    "WHERE CASE WHEN name ~ '^[1-9][0-9]{0,9}$' THEN name::int8 < 4294967296 END"
)
_STATUSES = (
    "SELECT string_agg(int8send(coalesce(size, -1)) || int8send(coalesce(extract(epoch FROM modification)::int8, 0)) "
    "|| boolsend(coalesce(isdir, false)), '' ORDER BY number) "
    "FROM unnest($1::text[]) WITH ORDINALITY AS t (path, number), pg_stat_file(path, true)"
)
_STATUS = struct.Struct(">qq?")
_TABLESPACE = re.compile(rb"pg_tblspc/\d+")
_SOCKET = re.compile(rb"(.*/)?\.s\.PGSQL\.\d+")


class SqlFiles(ClusterFiles):
    """A server's files as SQL shows them. It shows no modes, so every file and directory gets the cluster's own."""

    name = b"the server"
    follows_links = True
    are_read_by_server = True

    def __init__(
        self,
        endpoint: Endpoint,
        *,
        lanes: int,
        window_bytes: int,
        wants_check: bool,
        streams_wal: bool,
        page_hash: PageHash | None,
        comparing: Comparing | None,
        fast_checkpoint: bool,
        accepted: Collection[str],
    ) -> None:
        lender = Lender(lanes)
        self.requests = lender.requests
        self._streams_wal = streams_wal
        self._fast_checkpoint = fast_checkpoint
        self._accepted = accepted
        self._shared = Connections(
            endpoint=endpoint,
            window_bytes=window_bytes,
            wants_check=wants_check,
            page_hash=page_hash,
            comparing=comparing,
            lender=lender,
            are_connected=anonymous_shared_memory(lanes),
        )

    def open(self, session: Session, context: Context) -> FileReader:
        self._connection = connection = session.connection
        self._context = context
        transport = transport_on(connection)
        heed_mptcp(connection, transport, context)
        context.post(transport)
        self._directory_mode = 0o750 if int(connection.show("data_directory_mode"), 8) & 0o070 else 0o700
        self._query = self._shared.query_for(connection)
        lock = SessionLock(secrets.randbits(31), secrets.randbits(31))
        connection.query(f"SELECT pg_advisory_lock({lock.high}, {lock.low})", "could not take an advisory lock")
        context.post(lock)
        return _SessionReader(connection, self._query, self._shared.window_bytes, context)

    def lane_reader(self, lane: int, context: Context) -> FileReader:
        # Where connections are scarce, those that the backup cannot do without must come first.
        context.wait(WalHeld if self._streams_wal else SessionLock)
        return LaneReader(self._shared, lane, context)

    def serve(self) -> None:
        self._shared.lender.serve(lambda chunk: self._query.fetch(self._connection, [chunk])[0])

    def tablespaces(self) -> dict[int, bytes]:
        return {int(name): location for name, location in self._locations().items() if location != b"pg_tblspc/" + name}

    def is_location(self, folder: bytes, locations: Collection[bytes], version_folder: bytes) -> bool:
        # The role may not know where the data directory is. But no other folder in it has a tablespace's content.
        is_alike = any(location.rstrip(b"/").endswith(b"/" + folder) for location in locations)
        return is_alike and not folder.startswith(b"pg_tblspc") and bool(self.status(folder + b"/" + version_folder))

    def names_in(self, folder: bytes) -> list[bytes]:
        return self._ask(_NAMES, [folder or b"."]).split(b"\0")[:-1]

    def statuses(self, paths: Iterable[bytes], *, follow: bool = False) -> Iterator[os.stat_result | None]:
        upcoming = iter(paths)
        while batch := list(islice(upcoming, STATUSES_AT_ONCE)):
            for path, (size, seconds, is_directory) in zip(
                batch, _STATUS.iter_unpack(self._ask(_STATUSES, batch)), strict=True
            ):
                # SQL gives no inode, device, links, owner or other times.
                mode = self._mode_of(path, size, is_directory)
                yield None if size < 0 else os.stat_result((mode, 0, 0, 0, 0, 0, size, 0, seconds, 0))

    def links_among(self, folder: bytes, names: Sequence[bytes]) -> Collection[bytes]:
        return self._links.among(folder, names)

    @cached_property
    def _links(self) -> SkippedNames:
        try:
            return ask_for_links(self._shared.endpoint, self._context, fast_checkpoint=self._fast_checkpoint)
        except RunError as error:
            self._connection.notice_loss(0)
            finding = Finding(
                Code.UNCHECKED_LINKS,
                "the data directory has files that are not PostgreSQL's own, "
                f"and the server could not be asked whether they are links to somewhere else: {error.message}",
                "that takes a role with REPLICATION, and one more free WAL sender",
                if_accepted="copy whatever such links lead to",
            )
        weigh_late(finding, self._accepted, self._context)
        return SkippedNames([])

    def _mode_of(self, path: bytes, size: int, is_directory: bool) -> int:
        if not is_directory:
            if not size and _SOCKET.fullmatch(path):
                return stat.S_IFSOCK
            # Any other special file looks like an empty regular one, and so is never opened.
            return stat.S_IFREG | (self._directory_mode & 0o666)
        # This is asked anew, since a tablespace may have been made after the backup's start.
        is_link = _TABLESPACE.fullmatch(path) and path not in self._locations().values()
        return stat.S_IFLNK if is_link else stat.S_IFDIR | self._directory_mode

    def _locations(self) -> dict[bytes, bytes]:
        """Where each name in pg_tblspc leads. A real directory has its own path."""
        fields = self._ask(_TABLESPACES, [b"pg_tblspc"]).split(b"\0")[:-1]
        return dict(zip(fields[::2], fields[1::2], strict=True))

    def _ask(self, query: str, paths: Sequence[bytes]) -> bytes:
        """Run a query that takes paths and gives one bytea, and check that neither was changed in flight.

        Nothing else would notice a wrong name or size, since no manifest comes from the server.
        """
        checked = f"SELECT answer, sha256(coalesce(answer, '') || array_send($1::text[])) FROM ({query}) AS t (answer)"
        parameter = text_array(paths)
        try:
            [[answer, digest]] = call_despite_conflicts(self._connection, checked, [parameter])
        except ServerError as error:
            if error.sqlstate == BAD_ENCODING and (odd := [path for path in paths if not path.isascii()]):
                raise RunError(
                    f"SQL cannot name a file that is not in the database's encoding, such as perhaps {shown(odd[0])}",
                    "rename it on the server, or use the replication source",
                ) from None
            raise read_failure(error) from None
        if digest != hashlib.sha256((answer or b"") + parameter).digest():
            raise DamageError("a list of files was changed on its way from the server", IN_FLIGHT_HINT)
        return answer or b""


class _SessionReader(SqlReader):
    def __init__(self, connection: Connection, query: FileQuery, window_bytes: int, context: Context) -> None:
        super().__init__(LibpqLink(connection, query, context), window_bytes)
        self._connection = connection
        self._query = query

    def read(self, path: bytes, offset: int = 0, length: int = -1) -> bytes | None:
        return self._query.read(self._connection, path, offset, length)
