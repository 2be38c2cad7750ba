"""Tells why a login failed, whether it may work later, and what to do, whatever language the server speaks."""

import re
from typing import NamedTuple

from bbpipe.pipeline.errors import NoPasswordError, RunError, TransientError
from bbpipe.server.errors import POOLER_HINT

NO_PASSWORD_HINT = "give the password in ~/.pgpass, PGPASSWORD or source.password"
WAL_SENDERS_HINT = 'streaming WAL takes two WAL senders; raise max_wal_senders, or set wal.method = "fetch"'
UNREACHABLE_HINT = "check source.dsn, and that the server is running and can be reached"
TLS_HINT = "check sslmode, sslrootcert, sslcert and the host name in source.dsn"

_TOO_MANY_CONNECTIONS, _WRONG_PASSWORD = "53300", "28P01"
# The SQLSTATEs of refusals that may pass: a shortage on the server (53), and a server that is starting, stopping or
# ending sessions (57P).
_PASSING = ("53", "57P")
_NAMES_HINT = "check the names in source.dsn"
_HINTS = {
    "08P01": f"check the options, and {POOLER_HINT}",
    _WRONG_PASSWORD: "check the role's name, and its password in ~/.pgpass, PGPASSWORD or source.password",
    "3D000": _NAMES_HINT,
    _TOO_MANY_CONNECTIONS: "wait for other sessions to end, or raise the server's limit on connections",
}
# In its verbose form, libpq puts the SQLSTATE after the severity, and ends with a line for the place in the source.
_SQLSTATE = re.compile(r":  ([0-9A-Z]{5}): ")
_LOCATION = re.compile(r"[^:]+: *(\w+), [\w.-]+\.c:\d+")


class _Refusal(NamedTuple):
    sqlstate: str
    line: str
    routine: str = ""
    """The server's function that refused. It tells apart the causes that share an SQLSTATE."""


def login_failure(verbose_message: str, *, is_sql: bool, needs_password: bool, in_handshake: bool) -> RunError:
    """Turn libpq's message about a failed login into an error with a hint.

    The message may tell of several tries: one for each address, and with and without TLS.
    """
    message, refusals = _take_out_codes(verbose_message)
    if needs_password:
        return NoPasswordError(message, NO_PASSWORD_HINT)
    if wrong := next((each for each in refusals if each.sqlstate == _WRONG_PASSWORD), None):
        # libpq tries with and without TLS. That pg_hba.conf has a line for only one of them is beside the point.
        return RunError(wrong.line, _HINTS[_WRONG_PASSWORD])
    if passing := [each for each in refusals if each.sqlstate.startswith(_PASSING)]:
        return TransientError(message, _hint(passing[0], is_sql=is_sql))
    if refusals:
        return RunError(message, _hint(refusals[0], is_sql=is_sql))
    # libpq has no code that tells a bad certificate from a connection that broke during the handshake.
    return TransientError(message, TLS_HINT if in_handshake else UNREACHABLE_HINT)


def _take_out_codes(verbose_message: str) -> tuple[str, list[_Refusal]]:
    """Return the message without its verbose parts, as libpq usually words it, and the refusals found in it."""
    lines, refusals = [], list[_Refusal]()
    for line in verbose_message.split("\n"):
        if refusals and (location := _LOCATION.fullmatch(line)):
            refusals[-1] = refusals[-1]._replace(routine=location[1])
            continue
        lines.append(_SQLSTATE.sub(":  ", line, count=1))
        if code := _SQLSTATE.search(line):
            refusals.append(_Refusal(code[1], lines[-1]))
    return "\n".join(lines), refusals


def _hint(refusal: _Refusal, *, is_sql: bool) -> str:
    match refusal.sqlstate, refusal.routine:
        case (sqlstate, "InitProcess") if sqlstate == _TOO_MANY_CONNECTIONS and not is_sql:
            return WAL_SENDERS_HINT
        case ("28000", "InitializeSessionUserId"):
            return f"{_NAMES_HINT}, and that the role may log in"
        case ("28000", "ClientAuthentication"):
            database = "this database" if is_sql else 'the database "replication"'
            return (
                f"add a line for {database} to the server's pg_hba.conf, and reload it; "
                "if its line asks for a client certificate, set sslcert in source.dsn"
            )
        case ("28000", _):
            return "the server has refused these credentials; check them, and see its log for the reason"
        case ("42501", _) if is_sql:
            return "grant this role CONNECT on the database, or name another in source.dsn"
        case ("42501", _):
            return "run ALTER ROLE ... REPLICATION on the server, or connect as another role"
    return _HINTS.get(refusal.sqlstate, UNREACHABLE_HINT)
