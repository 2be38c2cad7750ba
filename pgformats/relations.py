"""The names of relation files, whole and incremental."""

import re
from collections.abc import Container, Iterable

import msgspec

PAGE_BYTES = 8192
SEGMENT_BLOCKS = 131072
MAIN_FORK, FREE_SPACE_FORK, VISIBILITY_FORK, INIT_FORK = range(4)

_INCREMENTAL_PREFIX = b"INCREMENTAL."
_DEFAULT_TABLESPACE, _GLOBAL_TABLESPACE = 1663, 1664
_FORKS = {None: MAIN_FORK, b"fsm": FREE_SPACE_FORK, b"vm": VISIBILITY_FORK, b"init": INIT_FORK}
_PATH = re.compile(
    rb"(?:global|(?:base|pg_tblspc/(\d{1,10})/PG_[^/]+)/(\d{1,10}))/"
    rb"(?P<prefix>INCREMENTAL\.)?([1-9]\d{0,9})(?:_(fsm|vm|init))?(?:\.([1-9]\d{0,9}))?"
)

_MAIN_FORK_PATH = re.compile(rb"(?:global|(?:base|pg_tblspc/\d+/PG_[^/]+)/\d+)/[1-9]\d{0,9}(?:\.[1-9]\d{0,9})?")
_TEMPORARY = re.compile(rb"t\d+_\d+(_fsm|_vm|_init)?(\.\d+)?")
_DATA_FORK = re.compile(rb"([1-9]\d*)(?:_fsm|_vm)?(?:\.[1-9]\d*)?")
_LEFT_OUT = frozenset(
    b"postmaster.pid postmaster.opts backup_label tablespace_map backup_manifest "
    b"postgresql.auto.conf.tmp current_logfiles.tmp .DS_Store".split()
)


class RelationFork(msgspec.Struct, frozen=True):
    """One fork of a relation, identified by the same numbers as in a WAL summary."""

    tablespace: int
    database: int
    filenode: int
    fork: int


class RelationFile(msgspec.Struct, frozen=True):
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
    return _INCREMENTAL_PREFIX in path and bool((match := _PATH.fullmatch(path)) and match["prefix"])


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


def is_main_fork(path: bytes) -> bool:
    """Whether the path is a whole file (not an incremental one) of a relation's main fork.

    This is much quicker than `parse_relation_path`.
    """
    return _MAIN_FORK_PATH.fullmatch(path) is not None


def is_temporary_relation(name: bytes) -> bool:
    return name.startswith(b"t") and bool(_TEMPORARY.fullmatch(name))


def unlogged_filenodes(names: Iterable[bytes]) -> set[bytes]:
    """The filenodes of the unlogged relations among the names in one database's directory. They have an init fork."""
    return {name.removesuffix(b"_init") for name in names if name.endswith(b"_init")}


def is_left_out(name: bytes, unlogged: Container[bytes]) -> bool:
    """Whether a backup skips a file or directory of this name. `unlogged` is what `unlogged_filenodes` gave."""
    if name in _LEFT_OUT or name.startswith((b"pg_internal.init", b"pgsql_tmp")):
        return True
    return bool(unlogged and (match := _DATA_FORK.fullmatch(name)) and match[1] in unlogged)
