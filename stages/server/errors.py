"""Turns what a server or libpq says into errors with a next step."""

from pgformats.wire import ServerReport
from pipeline.errors import RunError, TransientError

DATA_CORRUPTED = "XX001"
UNDEFINED_OBJECT = "42704"
OBJECT_IN_USE = "55006"
# A lost connection, a shutdown or a kill, a promotion or a standby that is behind, and a slot not yet let go.
_PASSING = ("08", "57P", "55000", OBJECT_IN_USE)
_PASSING_REFUSALS = ("the database system is", "max_wal_senders", "too many", "connection slots", "terminating")

SEE_THE_LOG = "look in the server's log, then run again"
MPTCP_HINT = "start the server under `mptcpize run`, and check sysctl net.mptcp.enabled on both hosts"
_HINTS = {
    "42501": "connect as a role that has the needed privilege",
    "42710": "use the replication slot as it is, without wal.create_slot, or choose another name",
    "53400": "drop a replication slot, or raise max_replication_slots",
    "57P01": "the server or an administrator ended the connection; run again",
    "58P01": 'the server has recycled WAL that the backup needs; use wal.method = "stream" with a slot',
    OBJECT_IN_USE: "stop whatever uses that replication slot, or choose another one",
    UNDEFINED_OBJECT: "correct wal.slot, or set wal.create_slot = true",
}
# libpq gives no SQLSTATE for a failed login.
_LOGIN_HINTS = {
    "max_wal_senders": 'streaming WAL takes two WAL senders; raise max_wal_senders, or set wal.method = "fetch"',
    "pg_hba.conf": 'add a line for the database "replication" to the server\'s pg_hba.conf, and reload it',
    "password": "give the password in ~/.pgpass, PGPASSWORD or source.password",
    "wal sender": "run ALTER ROLE ... REPLICATION on the server, or connect as another role",
    "walsender": "run ALTER ROLE ... REPLICATION on the server, or connect as another role",
    "certificate": "check sslmode, sslrootcert, sslcert and the host name in source.dsn",
    "does not exist": "check the names in source.dsn",
}


class ServerError(RunError):
    def __init__(self, failed_to: str, report: ServerReport) -> None:
        detail = f" ({report.detail})" if report.detail else ""
        super().__init__(
            f"{failed_to}: {report.severity}:  {report.message}{detail}",
            _HINTS.get(report.sqlstate) or report.hint or SEE_THE_LOG,
        )
        self.sqlstate = report.sqlstate


class _PassingServerError(ServerError, TransientError):
    pass


def server_error(failed_to: str, report: ServerReport) -> ServerError:
    return (_PassingServerError if report.sqlstate.startswith(_PASSING) else ServerError)(failed_to, report)


def login_failure(message: str) -> RunError:
    hint = next((hint for word, hint in _LOGIN_HINTS.items() if word in message.lower()), None)
    is_refusal = bool(hint) or "FATAL" in message
    kind = TransientError if not is_refusal or any(words in message for words in _PASSING_REFUSALS) else RunError
    return kind(message, hint or "check source.dsn, and that the server is running and can be reached")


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
