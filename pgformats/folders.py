"""The folders and files that a data directory cannot do without."""

import re

from bbpipe.pgformats.layout import is_postgres_path

RARELY_EMPTY = b"pg_multixact/members"
"""A server can start with this folder empty, but a backup that lacks it has probably lost its files."""
MAY_BE_EMPTY = (
    b"pg_commit_ts",
    b"pg_dynshmem",
    b"pg_logical/mappings",
    b"pg_logical/snapshots",
    RARELY_EMPTY,
    b"pg_notify",
    b"pg_replslot",
    b"pg_serial",
    b"pg_snapshots",
    b"pg_stat",
    b"pg_stat_tmp",
    b"pg_subtrans",
    b"pg_tblspc",
    b"pg_twophase",
)
"""The server needs these folders even if they are empty, and does not create them."""
NEVER_EMPTY = (b"pg_xact", b"pg_multixact/offsets")
"""Every cluster has files in these, so an empty folder cannot take the place of one that is lost."""

_DISPENSABLE = re.compile(rb"pg_stat(/.*)?|(backup_label|tablespace_map)\.old|backup_manifest.*", re.DOTALL)
LINK_HINT = "put the real files in its place, or mount their disk there; only pg_wal and tablespaces may be links"


def holds_data(path: bytes) -> bool:
    """Whether a backup that leaves out this file or folder has lost part of the cluster."""
    return is_postgres_path(path) and not _DISPENSABLE.fullmatch(path)


def lost_folder_finding(folder: bytes) -> str:
    return f'it has nothing in "{folder.decode()}", which may have been a link that the backup skipped'
