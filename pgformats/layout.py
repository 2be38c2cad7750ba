"""Tells PostgreSQL's own files in a data directory from configuration, logs and whatever else was put there."""

import re

_DATABASE_FILE = (
    rb"(?:t\d+_)?\d+(?:_fsm|_vm|_init)?(?:\.\d+)?|PG_VERSION|pg_filenode\.map(?:\.tmp)?|pg_internal\.init[^/]*"
)
_DATABASES = rb"(?:/\d+(?:/(?:%b))?|/pgsql_tmp(?:/.*)?)?" % _DATABASE_FILE
_WAL_FILE = (
    rb"(?:[0-9A-F]{8}\.history|[0-9A-F]{24}(?:\.partial|\.[0-9A-F]{8}\.backup)?)(?:\.ready|\.done)?(?:\.tmp)?"
    rb"|(?:[0-9A-F]{40}|temp)\.summary|RECOVERY[A-Z]+|xlogtemp\.\d+"
)
_OWN = re.compile(
    b"|".join(
        [
            rb"base" + _DATABASES,
            rb"global(?:/(?:%b|pg_control(?:\.unfinished)?|config_exec_params))?" % _DATABASE_FILE,
            rb"pg_tblspc(?:/\d+(?:/PG_\d+_\d+%b)?)?" % _DATABASES,
            rb"pg_wal(?:/archive_status|/summaries)?(?:/(?:%b))?" % _WAL_FILE,
            rb"pg_(?:commit_ts|multixact(?:/members|/offsets)?|notify|serial|subtrans|twophase|xact)(?:/[0-9A-F]+)?",
            rb"pg_logical(?:/replorigin_checkpoint(?:\.tmp)?|/(?:mappings|snapshots)(?:/.*)?)?",
            rb"pg_(?:dynshmem|replslot|snapshots|stat|stat_tmp)(?:/(?!lost\+found).*)?",
            rb"PG_VERSION|postmaster\.opts|(?:backup_label|tablespace_map)(?:\.old)?|backup_manifest(?:\.tmp|\.unfinished)?",
        ]
    ),
    re.DOTALL,
)
_PAGED = re.compile(
    rb"(?:global|(?:base|pg_tblspc/\d+/PG_\d+_\d+)/\d+)/\d+(?:_fsm|_vm|_init)?(?:\.\d+)?"
    rb"|pg_(?:xact|commit_ts|multixact/members|multixact/offsets)/[0-9A-F]+"
)
_IN_DATABASE = re.compile(rb"(?:base|pg_tblspc/\d+/PG_\d+_\d+)/\d+/.+", re.DOTALL)


def is_postgres_path(path: bytes) -> bool:
    """Whether a file or directory is one of PostgreSQL's own. The path is as a manifest would give it."""
    return _OWN.fullmatch(path) is not None


def is_in_database(path: bytes) -> bool:
    """Whether it lies in a database's folder, where an extension keeps files that belong with the tables."""
    return _IN_DATABASE.fullmatch(path) is not None


def is_refreshed(path: bytes) -> bool:
    """Whether a refresh takes it from the source. All else, such as configuration and logs, stays the standby's own."""
    return is_postgres_path(path) or is_in_database(path)


def is_paged(path: bytes) -> bool:
    """Whether the server changes this file in place, a page at a time: a relation's, or a log of transactions."""
    return _PAGED.fullmatch(path) is not None
