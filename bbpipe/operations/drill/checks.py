"""What a drill asks of its server once that is open."""

import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import psycopg
from psycopg import pq

from bbpipe.operations.drill.programs import Programs
from bbpipe.operations.drill.server import PrivateServer
from bbpipe.pgformats.versions import Since
from bbpipe.pipeline.errors import DamageError, Problem, RunError
from bbpipe.pipeline.host.limits import find_limits
from bbpipe.sizing.reading import polite_cpus

MAX_SHOWN_LINES = 20
MAX_JOBS = 16
_AMCHECK_FOUND_DAMAGE = 2
_UNKNOWN_NAME = re.compile(r"ERROR: +(function|type|operator|relation) .*does not exist")
_OPEN_DATABASES = "SELECT datname FROM pg_catalog.pg_database WHERE datallowconn AND datconnlimit <> -2"
"""That limit marks a database whose drop was interrupted."""
_ENCODINGS_WITHOUT_UTF8 = (b"SQL_ASCII", b"MULE_INTERNAL")
_EXTENSIONS_HINT = (
    "the lines below say why; this host needs amcheck and the cluster's extensions, "
    "and --setting shared_preload_libraries=NAME loads one"
)


def release_locks(server: PrivateServer) -> None:
    """Roll back the prepared transactions, whose locks the checks would wait for."""
    with _connected(server, _any_database(server), "prepared transactions could not be listed") as connection:
        prepared = connection.execute("SELECT database, gid FROM pg_catalog.pg_prepared_xacts").fetchall()
    for dbname, name in prepared:
        with _connected(server, os.fsdecode(dbname), "a prepared transaction could not be rolled back") as connection:
            connection.execute(b"ROLLBACK PREPARED E'%b'" % b"".join(b"\\x%02x" % byte for byte in name))


def _disable_event_triggers(server: PrivateServer) -> None:
    """One that is enabled ALWAYS fires even in a replica's session, and may forbid the creation of amcheck."""
    with _connected(server, _any_database(server), "the databases could not be listed") as connection:
        databases = connection.execute(_OPEN_DATABASES).fetchall()
    for [dbname] in databases:
        with _connected(server, os.fsdecode(dbname), "event triggers could not be disabled") as connection:
            connection.execute("UPDATE pg_catalog.pg_event_trigger SET evtenabled = 'D'")


def check_relations(server: PrivateServer, programs: Programs) -> str:
    """Read every table and B-tree index, and return the name of the program that did."""
    first_database = _any_database(server)
    if programs.major < Since.EVENT_TRIGGERS_SETTING:
        _disable_event_triggers(server)
    if programs.major >= Since.PG_AMCHECK:
        name, jobs = "pg_amcheck", min(MAX_JOBS, polite_cpus(find_limits()))
        options = ["--all", "--install-missing", "--heapallindexed", f"--jobs={jobs}"]
        options.append(f"--maintenance-db={first_database}")
    else:
        name, options = "pg_dumpall", ["--no-sync", f"--file={os.devnull}", f"--database={first_database}"]
    environment = {key: value for key, value in os.environ.items() if not key.startswith("PG")}
    environment |= {f"PG{key.upper()}": value for key, value in server.connection_options.items()}
    with tempfile.TemporaryFile("w+", errors="backslashreplace") as output:
        code = subprocess.call([programs.bindir / name, *options], stdout=output, stderr=output, env=environment)
        output.seek(0)
        said = [Problem(line.rstrip()) for line in islice(output, MAX_SHOWN_LINES)]
        output.seek(0)
        findings = (line for line in output if line.startswith("heap table") or line.lstrip().startswith("ERROR:"))
        lacks_only_names = all(_UNKNOWN_NAME.search(line) for line in findings)
    if code == _AMCHECK_FOUND_DAMAGE and name == "pg_amcheck":
        if lacks_only_names:
            message = "pg_amcheck could not check an index, whose function names something without its schema"
            raise RunError(message, "on the source, give that function a search_path with ALTER FUNCTION", more=said)
        raise DamageError("pg_amcheck has found damage", "run it on the source, to see if that has it too", more=said)
    if code:
        raise RunError(f"{name} could not check the copy", _EXTENSIONS_HINT, more=said)
    return name


def run_query(server: PrivateServer, dbname: str, query: str) -> list[list[str | None]]:
    """Return the first rows of the last result, as text. Raise unless its first value is there, and not false."""
    hint = "the line below says why; --dbname chooses another database"
    with _connected(server, dbname, f"the query has failed in the database {dbname}", hint) as connection:
        if connection.pgconn.parameter_status(b"server_encoding") not in _ENCODINGS_WITHOUT_UTF8:
            connection.execute("SET client_encoding = UTF8")
        cursor = connection.execute(os.fsencode(query))
        while cursor.nextset():
            pass
        rows = cursor.fetchmany(MAX_SHOWN_LINES) if cursor.rownumber is not None else []
    if not (rows and rows[0]) or rows[0][0] is None or rows[0][0] is False:
        what = "no row" if not (rows and rows[0]) else "null" if rows[0][0] is None else "false"
        raise RunError(f"the query has given {what}", "look at the copy with --keep, or correct --query")
    return [[None if value is None else _as_text(value) for value in row] for row in rows]


def _as_text(value: object) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def _any_database(server: PrivateServer) -> str:
    """Either of the usual two may have been dropped."""
    try:
        with _connected(server, "postgres", "there is no such database"):
            return "postgres"
    except RunError:
        return "template1"


@contextmanager
def _connected(
    server: PrivateServer, dbname: str, failure: str, hint: str = "the line below says why"
) -> Iterator[psycopg.Connection[tuple[Any, ...]]]:
    """Text comes as bytes, since the names that all databases share may each be in another encoding."""
    # psycopg's own `connect` takes only names that are UTF-8.
    pgconn = pq.PGconn.connect(server.conninfo(dbname))
    if pgconn.status != pq.ConnStatus.OK:
        raise RunError(failure, hint, more=[Problem(_as_text(pgconn.error_message).strip())])
    pgconn.nonblocking = 1
    try:
        with psycopg.Connection[tuple[Any, ...]](pgconn) as connection:
            connection.autocommit = True
            yield connection
    except psycopg.Error as error:
        raise RunError(failure, hint, more=[Problem(str(error).strip())]) from None
