"""Tells why a login failed, whether it may work later, and what to do, whatever language the server speaks."""

import re
from typing import NamedTuple

from bbpipe.pipeline.errors import NoPasswordError, RunError, TransientError, spell, spell_set
from bbpipe.server.errors import pooler_hint

_WRONG_PASSWORD = "28P01"
# The SQLSTATEs of refusals that may pass: a shortage on the server (53), and a server that is starting, stopping or
# ending sessions (57P).
_PASSING = ("53", "57P")
# In its verbose form, libpq puts the SQLSTATE after the severity, and ends with a line for the place in the source.
_SQLSTATE = re.compile(r":  ([0-9A-Z]{5}): ")
_LOCATION = re.compile(r"[^:]+: *(\w+), [\w.-]+\.c:\d+")


class UnreachableError(TransientError):
    """No server has answered."""

    def __init__(self, message: str) -> None:
        super().__init__(message, _reach_hint())


class NoWalSenderError(TransientError):
    """All of the server's WAL senders are in use."""


class NoReplicationRightError(RunError):
    """The role may log in, but lacks REPLICATION."""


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
    password_places = spell("~/.pgpass, PGPASSWORD or source.password")
    if needs_password:
        return NoPasswordError(message, f"give the password in {password_places}")
    if wrong := next((each for each in refusals if each.sqlstate == _WRONG_PASSWORD), None):
        # libpq tries with and without TLS. That pg_hba.conf has a line for only one of them is beside the point.
        return RunError(wrong.line, f"check the role's name, and its password in {password_places}")
    if refusals := [each for each in refusals if each.sqlstate.startswith(_PASSING)] or refusals:
        return _error_for(refusals[0], message, is_sql=is_sql)
    # libpq has no code that tells a bad certificate from a connection that broke during the handshake.
    if in_handshake:
        return TransientError(
            message, f"check sslmode, sslrootcert, sslcert and the host name in {spell('source.dsn')}"
        )
    return UnreachableError(message)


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


def _error_for(refusal: _Refusal, message: str, *, is_sql: bool) -> RunError:
    match refusal.sqlstate, refusal.routine:
        case ("53300", "InitProcess") if not is_sql:
            hint = f"streaming WAL takes two WAL senders; raise max_wal_senders, or {spell_set('wal.method', 'fetch')}"
            return NoWalSenderError(message, hint)
        case ("53300", _):
            return TransientError(message, "wait for other sessions to end, or raise the server's limit on connections")
        case (sqlstate, _) if sqlstate.startswith(_PASSING):
            return UnreachableError(message)
        case ("28000", "InitializeSessionUserId"):
            hint = f"check the names in {spell('source.dsn')}, and that the role may log in"
        case ("28000", "ClientAuthentication"):
            database = "this database" if is_sql else 'the database "replication"'
            hint = (
                f"add a line for {database} to the server's pg_hba.conf, and reload it; "
                f"if its line asks for a client certificate, set sslcert in {spell('source.dsn')}"
            )
        case ("28000", _):
            hint = "the server has refused these credentials; check them, and see its log for the reason"
        case ("42501", _) if is_sql:
            hint = f"grant this role CONNECT on the database, or name another in {spell('source.dsn')}"
        case ("42501", _):
            hint = "run ALTER ROLE ... REPLICATION on the server, or connect as another role"
            return NoReplicationRightError(message, hint)
        case ("3D000", _):
            hint = f"check the names in {spell('source.dsn')}"
        case ("08P01", _):
            hint = f"check the options, and {pooler_hint()}"
        case _:
            hint = _reach_hint()
    return RunError(message, hint)


def _reach_hint() -> str:
    return f"check {spell('source.dsn')}, and that the server is running and can be reached"
