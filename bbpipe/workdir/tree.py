"""Looks at, and clears out, what a target directory holds from before."""

import os
import re
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import suppress

from msgspec.structs import replace

from bbpipe.pgformats.archives import MAIN, WAL, Entry
from bbpipe.pgformats.folders import LINK_HINT
from bbpipe.pgformats.layout import is_paged, is_postgres_path
from bbpipe.pgformats.tar import Kind
from bbpipe.pipeline.errors import RunError
from bbpipe.pipeline.files import exists, lies_below, lies_in, sync_path
from bbpipe.pipeline.path_map import PathMap
from bbpipe.workdir.journal import Journal
from bbpipe.workdir.journal_format import State

RootPaths = Mapping[int, bytes]

_VERSION_FOLDER = re.compile(rb"pg_tblspc/\d+/PG_(\d+)_")
_ROOT_LINK = re.compile(rb"pg_wal|pg_tblspc/\d+")
_FILE, _DIRECTORY = b"f", b"d"


def entry_at(roots: RootPaths, path: bytes, kind: Kind, size: int = 0) -> Entry:
    """An entry for what a manifest calls `path`, with the root that it lies under as its archive."""
    root, inner = _split(roots, path)
    return Entry(root, kind, inner, size, 0)


def locate(roots: RootPaths, path: bytes) -> bytes:
    """Where the file is that a manifest calls `path`. The links may not be there yet."""
    root, inner = _split(roots, path)
    return os.path.join(roots[root], inner)


def _split(roots: RootPaths, path: bytes) -> tuple[int, bytes]:
    first, _, rest = path.partition(b"/")
    oid, _, inner = rest.partition(b"/")
    if first == b"pg_tblspc" and inner and oid.isdigit() and int(oid) in roots:
        return int(oid), inner
    return (WAL, rest) if first == b"pg_wal" and rest else (MAIN, path)


def walk(roots: RootPaths) -> Iterator[tuple[bytes, os.DirEntry[bytes]]]:
    """Each entry with the name that a manifest would give it, children before parents. No link is followed.

    Remove nothing until the walk has ended. Some filesystems skip entries of a directory that shrinks while it is read.
    """
    tops = {os.path.realpath(path) for path in roots.values()}

    def below(folder: bytes, prefix: bytes) -> Iterator[tuple[bytes, os.DirEntry[bytes]]]:
        with suppress(FileNotFoundError), os.scandir(folder) as found:
            for entry in found:
                if entry.is_dir(follow_symlinks=False):
                    if entry.name == b"lost+found" or entry.path in tops:
                        continue
                    yield from below(entry.path, prefix + entry.name + b"/")
                yield prefix + entry.name, entry

    for root, path in roots.items():
        yield from below(os.path.realpath(path), {MAIN: b"", WAL: b"pg_wal/"}.get(root, b"pg_tblspc/%d/" % root))


def sweep(roots: RootPaths, goes: Callable[[bytes, os.DirEntry[bytes]], bool]) -> None:
    """Remove what `goes`, durably. A directory that still holds something stays."""
    doomed, changed = PathMap(), set()
    for path, entry in walk(roots):
        if goes(path, entry):
            doomed[entry.path] = _DIRECTORY if entry.is_dir(follow_symlinks=False) else _FILE
    for location, kind in doomed.pairs():
        changed.add(os.path.dirname(location))
        if kind == _DIRECTORY:
            with suppress(OSError):
                os.rmdir(location)
        else:
            os.unlink(location)
    for folder in filter(exists, changed):
        sync_path(folder)


def is_own(state: State, path: bytes) -> bool:
    """Whether the path is this cluster's: one of PostgreSQL's, or one that the journal says bbpipe wrote.

    Clusters of other versions may share a tablespace's location, each in a folder of its own.
    """
    folder = _VERSION_FOLDER.match(path)
    if folder and state.origin and state.origin.major not in (0, int(folder[1])):
        return False
    return is_postgres_path(path) or path in state.others


def link_of(directory: bytes, root: int) -> bytes:
    """Where a data directory has its link to the WAL or to a tablespace, or else the folder itself."""
    return os.path.join(directory, b"pg_wal" if root == WAL else b"pg_tblspc/%d" % root)


def roots_of(directory: bytes) -> dict[int, bytes]:
    """Where the parts of a data directory are, going by its links."""
    roots = {MAIN: directory, WAL: os.path.join(directory, b"pg_wal")}
    with suppress(FileNotFoundError), os.scandir(os.path.join(directory, b"pg_tblspc")) as entries:
        roots |= {int(entry.name): entry.path for entry in entries if entry.name.isdigit()}
    return {
        root: os.path.realpath(path) if root != MAIN and os.path.islink(path) else path for root, path in roots.items()
    }


def own_files(state: State) -> Iterator[tuple[bytes, os.DirEntry[bytes]]]:
    """The regular files that are PostgreSQL's and this cluster's.

    A link among them is refused. The writers follow no links, so they would fail at it, and by then the directory would
    have been changed.
    """
    for path, entry in walk(state.roots):
        if not is_own(state, path):
            continue
        if entry.is_symlink() and not _ROOT_LINK.fullmatch(path):
            raise RunError(f"cannot change the directory in place: {os.fsdecode(entry.path)} is a link", LINK_HINT)
        if entry.is_file(follow_symlinks=False):
            yield path, entry


def has_paged_files(roots: RootPaths) -> bool:
    """Whether there is anything that a later run could compare."""
    return any(is_paged(path) for path, _ in walk(roots))


def gone_tablespaces(state: State, roots: RootPaths) -> tuple[bytes, ...]:
    """The starts of the paths in the linked tablespaces that the directory has, and this run's `roots` lack."""
    folders = ((b"pg_tblspc/%d" % oid, state.roots[oid]) for oid in state.roots.keys() - roots.keys())
    return tuple(name + b"/" for name, location in folders if location != os.path.join(roots[MAIN], name))


def clear_out(state: State, roots: RootPaths, kept: Container[bytes], *, keeps_directories: bool) -> None:
    """Remove all of an earlier run that is not `kept`, the WAL too. It will come again, or is out of date.

    `roots` are this run's, which lack any tablespace that the source has dropped since.
    """
    mount_points, gone = {os.path.realpath(path) for path in state.mount_points}, gone_tablespaces(state, roots)

    def goes(path: bytes, entry: os.DirEntry[bytes]) -> bool:
        if entry.is_symlink():
            oid = path.removeprefix(b"pg_tblspc/")
            return oid.isdigit() and int(oid) not in roots
        if entry.is_dir():
            return not keeps_directories and is_own(state, path) and entry.path not in mount_points
        return is_own(state, path) and (path.startswith(gone) or path not in kept)

    sweep({**state.roots, **roots}, goes)
    for oid in state.roots.keys() - roots.keys():
        with suppress(OSError):
            os.rmdir(os.path.join(roots[MAIN], b"pg_tblspc/%d" % oid))


def discard(journal: Journal, state: State) -> None:
    """Remove all that bbpipe wrote in the journal's directory. If the user had that before, its configuration stays."""

    def goes(path: bytes, entry: os.DirEntry[bytes]) -> bool:
        was_there = entry.is_symlink() and (state.is_users or os.path.realpath(entry.path) in mount_points)
        return is_own(state, path) and not was_there and entry.path not in mount_points

    if state.origin and state.has_own_configuration and not state.origin.major:
        # A journal of version 1 lacks the major version. If its files do not show it, no tablespace is touched.
        majors = {int(folder[1]) for folder in map(_VERSION_FOLDER.match, state.kept) if folder}
        state.origin = replace(state.origin, major=majors.pop() if len(majors) == 1 else -1)
    mount_points = {os.path.realpath(path) for path in state.mount_points}
    sweep(state.roots, goes)
    journal.remove()
    # A root inside the data directory kept its parents from going in the sweep.
    for path in sorted([*state.made, os.path.join(journal.directory, b"pg_tblspc")], key=len, reverse=True):
        with suppress(OSError):
            if os.path.realpath(path) not in mount_points:
                os.rmdir(path)


def follow_move(state: State, directory: bytes) -> None:
    """Correct the state's paths if the directory was moved or copied, or if a link in it was changed."""
    old = state.roots.get(MAIN, directory)
    if old != directory:

        def moved(path: bytes) -> bytes:
            return directory + path[len(old) :] if lies_in(path, old) else path

        state.roots = {root: moved(path) for root, path in state.roots.items()}
        state.mount_points = list(map(moved, state.mount_points))
        state.made = [moved(path) for path in state.made if not lies_below(old, path)]
    for root, path in roots_of(directory).items():
        is_placed = root != MAIN and root in state.roots and os.path.lexists(link_of(directory, root))
        if is_placed and os.path.realpath(state.roots[root]) != os.path.realpath(path):
            state.roots[root] = path
