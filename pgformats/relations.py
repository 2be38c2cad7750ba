"""The names of relation files, whole and incremental."""

import re
from dataclasses import dataclass

PAGE_BYTES = 8192
SEGMENT_BLOCKS = 131072
MAIN_FORK, FREE_SPACE_FORK, VISIBILITY_FORK, INIT_FORK = range(4)

_INCREMENTAL_PREFIX = b"INCREMENTAL."
_DEFAULT_TABLESPACE, _GLOBAL_TABLESPACE = 1663, 1664
_FORKS = {None: MAIN_FORK, b"fsm": FREE_SPACE_FORK, b"vm": VISIBILITY_FORK, b"init": INIT_FORK}
_PATH = re.compile(
    rb"(?:global|(?:base|pg_tblspc/(\d{1,10})/PG_[^/]+)/(\d{1,10}))/"
    rb"(INCREMENTAL\.)?([1-9]\d{0,9})(?:_(fsm|vm|init))?(?:\.([1-9]\d{0,9}))?"
)


@dataclass(frozen=True, slots=True)
class RelationFork:
    """With the numbers that WAL summaries use."""

    tablespace: int
    database: int
    filenode: int
    fork: int


@dataclass(frozen=True, slots=True)
class RelationFile:
    relation: RelationFork
    segment: int
    incremental: bool


def parse_relation_path(path: bytes) -> RelationFile | None:
    """Read a path as the manifest gives it. Any other kind of file gives None."""
    match = _PATH.fullmatch(path)
    if not match:
        return None
    tablespace, database, prefix, filenode, fork, segment = match.groups()
    tablespace_oid = int(tablespace or (_DEFAULT_TABLESPACE if database else _GLOBAL_TABLESPACE))
    relation = RelationFork(tablespace_oid, int(database or 0), int(filenode), _FORKS[fork])
    return RelationFile(relation, int(segment or 0), bool(prefix))


def is_incremental(path: bytes) -> bool:
    return _INCREMENTAL_PREFIX in path and bool((file := parse_relation_path(path)) and file.incremental)


def whole_path(path: bytes) -> bytes:
    """The file that an incremental file patches. Any other path comes back as it is."""
    if not is_incremental(path):
        return path
    directory, _, name = path.rpartition(b"/")
    return directory + b"/" + name.removeprefix(_INCREMENTAL_PREFIX)


def incremental_path(path: bytes) -> bytes:
    """The name under which changes to this whole relation file would be stored."""
    directory, _, name = path.rpartition(b"/")
    return directory + b"/" + _INCREMENTAL_PREFIX + name
