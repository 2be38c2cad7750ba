"""Tells PostgreSQL's own files in a data directory from configuration, logs and whatever else was put there."""

import re

_DATABASE_FILE = (
    rb"(?:t\d+_)?\d+(?:_fsm|_vm|_init)?(?:\.\d+)?|PG_VERSION|pg_filenode\.map(?:\.tmp)?|pg_internal\.init[^/]*"
)
_DATABASES = rb"(?:/\d+(?:/(?:%b))?|/pgsql_tmp(?:/.*)?)?" % _DATABASE_FILE
_OWN = re.compile(
    b"|".join(
        [
            rb"base" + _DATABASES,
            rb"global(?:/(?:%b|pg_control[^/]*|config_exec_params))?" % _DATABASE_FILE,
            rb"pg_tblspc(?:/\d+(?:/PG_\d+_\d+%b)?)?" % _DATABASES,
            rb"pg_wal(?:/archive_status|/summaries)?(?:/[0-9A-F]{8}[^/]*|/RECOVERY[A-Z]+|/xlogtemp\.\d+|/temp\.summary)?",
            rb"pg_(?:commit_ts|dynshmem|logical|multixact|notify|replslot|serial|snapshots|stat|stat_tmp|subtrans"
            rb"|twophase|xact)(?:/(?!lost\+found).*)?",
            rb"PG_VERSION|postmaster\.opts|(?:backup_label|tablespace_map)(?:\.old)?|backup_manifest(?:\.\w+)?",
        ]
    ),
    re.DOTALL,
)
_PAGED = re.compile(
    rb"(?:global|(?:base|pg_tblspc/\d+/PG_\d+_\d+)/\d+)/\d+(?:_fsm|_vm|_init)?(?:\.\d+)?"
    rb"|pg_(?:xact|commit_ts|multixact/members|multixact/offsets)/[0-9A-F]+"
)


def is_postgres_path(path: bytes) -> bool:
    """Whether a file or directory is one of PostgreSQL's own. The path is as a manifest would give it."""
    return _OWN.fullmatch(path) is not None


def is_paged(path: bytes) -> bool:
    """Whether the server changes this file in place, a page at a time: a relation's, or a log of transactions."""
    return _PAGED.fullmatch(path) is not None
