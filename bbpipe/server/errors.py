"""Turns what a server or libpq says into errors with a next step. It goes by SQLSTATE, as messages are translated."""

from collections.abc import Iterator
from contextlib import contextmanager

from bbpipe.pgformats.versions import KNOWN_RANGE, NEWEST
from bbpipe.pgformats.wire import ServerReport
from bbpipe.pipeline.errors import RunError, TransientError, spell

DATA_CORRUPTED = "XX001"
UNDEFINED_OBJECT = "42704"
UNDEFINED_FILE = "58P01"
OBJECT_IN_USE = "55006"
NOT_IN_PREREQUISITE_STATE = "55000"
INSUFFICIENT_PRIVILEGE = "42501"
SYNTAX_ERROR = "42601"
BAD_ENCODING = "22021"
CONFLICT_WITH_RECOVERY = "40001"
CANCELLED = "57014"
FEATURE_NOT_SUPPORTED = "0A000"
_DUPLICATE_OBJECT = "42710"
_CONFIGURATION_LIMIT_EXCEEDED = "53400"
_ADMIN_SHUTDOWN = "57P01"
# The SQLSTATEs of errors that may pass: a lost connection (08), a shutdown or a kill (57P), a promotion or a standby
# that is behind (55000), and a replication slot that has not been released yet.
_PASSING = ("08", "57P", NOT_IN_PREREQUISITE_STATE, OBJECT_IN_USE)

SEE_THE_LOG = "look in the server's log, then run again"
MPTCP_HINT = "start the server under `mptcpize run`, and check sysctl net.mptcp.enabled on both hosts"


def pooler_hint() -> str:
    dsn = spell("source.dsn")
    return f"in {dsn}, name the host and port of PostgreSQL itself, and not those of a connection pooler"


def _hints() -> dict[str, str]:
    return {
        INSUFFICIENT_PRIVILEGE: "connect as a role that has the needed privilege",
        _DUPLICATE_OBJECT: f"use the replication slot as it is, {spell('without wal.create_slot')}, "
        "or choose another name",
        _CONFIGURATION_LIMIT_EXCEEDED: "drop a replication slot, or raise max_replication_slots",
        _ADMIN_SHUTDOWN: "the server's log says why (a shutdown, an administrator, or a limit on replication slots "
        "such as max_slot_wal_keep_size or idle_replication_slot_timeout); then run again",
        UNDEFINED_FILE: f"the server has recycled WAL that the backup needs; use {spell('wal.method', 'stream')} "
        "with a replication slot, and check max_slot_wal_keep_size",
        OBJECT_IN_USE: "stop whatever uses that replication slot, or choose another one",
        UNDEFINED_OBJECT: f"correct {spell('wal.slot')}, or {spell('set wal.create_slot = true')}",
    }


class ServerError(RunError):
    def __init__(self, failed_to: str, report: ServerReport) -> None:
        detail = f" ({report.detail})" if report.detail else ""
        super().__init__(
            f"{failed_to}: {report.severity}:  {report.message}{detail}",
            _hints().get(report.sqlstate) or report.hint or SEE_THE_LOG,
        )
        self.sqlstate = report.sqlstate


class _PassingServerError(ServerError, TransientError):
    pass


def server_error(failed_to: str, report: ServerReport) -> ServerError:
    if report.sqlstate.startswith(_PASSING):
        return _PassingServerError(failed_to, report)
    return ServerError(failed_to, report)


@contextmanager
def suppress_sqlstate(sqlstate: str) -> Iterator[None]:
    """As `contextlib.suppress`, for the server's errors of one kind."""
    try:
        yield
    except ServerError as error:
        if error.sqlstate != sqlstate:
            raise


def unknown_version(major: int) -> RunError:
    if major > NEWEST.major:
        return RunError(
            f"the server is PostgreSQL {major}, which is newer than this bbpipe; it knows {KNOWN_RANGE}",
            f"install a later bbpipe, or use the pg_basebackup of PostgreSQL {major}",
        )
    return RunError(
        f"the server is PostgreSQL {major}, which is too old; bbpipe knows {KNOWN_RANGE}",
        "use that version's pg_basebackup",
    )


def behind_pooler() -> RunError:
    return RunError(
        "the connection leads to a connection pooler, such as PgBouncer, whose sessions are shared with others",
        pooler_hint(),
    )


def lost_connection(cause: str) -> RunError:
    return TransientError(
        f"lost the connection to the server: {cause}",
        "check the server's log, and the network and any proxy in between, then run again",
    )


def silent_server(seconds: float) -> RunError:
    return TransientError(
        f"the server has sent nothing for {seconds:g} s",
        "check the server and the network, or raise source.timeout_seconds",
    )
