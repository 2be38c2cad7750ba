"""Finds what a role lacks for a backup over SQL, before anything is asked of the server."""

import os

from bbpipe.pgformats.versions import Since
from bbpipe.pipeline.errors import Problem, RunError
from bbpipe.server.connection import Connection

_FILE_FUNCTIONS = (
    "pg_ls_dir(text, boolean, boolean)",
    "pg_stat_file(text, boolean)",
    "pg_read_binary_file(text, bigint, bigint, boolean)",
)
_CONTROL_FUNCTIONS = ("pg_control_system()", "pg_control_checkpoint()", "pg_control_recovery()")


def missing_grants(connection: Connection, *, reads_files: bool, needs_replication: bool) -> list[Problem]:
    """Each problem's hint has the statement that mends it."""
    functions = [*(_FILE_FUNCTIONS if reads_files else ()), *_backup_functions(connection.major), *_CONTROL_FUNCTIONS]
    tests = ", ".join(f"has_function_privilege('{function}', 'EXECUTE')" for function in functions)
    [row] = connection.query(
        f"SELECT quote_ident(rolname), quote_ident(current_database()), rolsuper OR rolreplication, {tests} "
        "FROM pg_roles WHERE rolname = current_user",
        "could not look up this role's privileges",
    )
    role, database, may_replicate, *answers = (os.fsdecode(value or b"") for value in row)
    problems = []
    if lacking := [function for function, answer in zip(functions, answers, strict=True) if answer != "t"]:
        names = ", ".join(function.partition("(")[0] for function in lacking)
        grant = f"GRANT EXECUTE ON FUNCTION {', '.join(lacking)} TO {role};"
        hint = f"as a superuser, in database {database} on the primary, run: {grant}"
        problems.append(Problem(f"role {role} may not execute {names}", hint))
    if needs_replication and may_replicate != "t":
        hint = f"as a superuser, on the primary, run: ALTER ROLE {role} REPLICATION;"
        problems.append(Problem(f"role {role} may not hold the backup's WAL with a replication slot", hint))
    return problems


def may_read_files(connection: Connection) -> bool:
    """Whether a role that has made a replication connection could also use the sql source."""
    return not missing_grants(connection, reads_files=True, needs_replication=False)


def may_execute_file_functions(connection: Connection) -> bool:
    tests = " AND ".join(f"has_function_privilege('{function}', 'EXECUTE')" for function in _FILE_FUNCTIONS)
    return bool(connection.query(f"SELECT WHERE {tests}"))


def require_grants(connection: Connection, *, reads_files: bool, needs_replication: bool) -> None:
    RunError.raise_for(missing_grants(connection, reads_files=reads_files, needs_replication=needs_replication))


def _backup_functions(major: int) -> tuple[str, str]:
    if major >= Since.PG_BACKUP_START:
        return "pg_backup_start(text, boolean)", "pg_backup_stop(boolean)"
    return "pg_start_backup(text, boolean, boolean)", "pg_stop_backup(boolean, boolean)"
