"""Lists what a backup takes from a live data directory, by the server's own rules."""

import os
import re
import stat
from collections.abc import Callable, Iterator, Mapping

import msgspec

from bbpipe.pgformats.archives import MAIN
from bbpipe.pgformats.control import CONTROL_PATH
from bbpipe.pgformats.errors import shown
from bbpipe.pgformats.relations import is_left_out, is_temporary_relation, unlogged_filenodes
from bbpipe.pgformats.tar import Kind
from bbpipe.stages.skipped import judge_skipped

EMPTIED = frozenset(b"pg_stat_tmp pg_replslot pg_dynshmem pg_notify pg_serial pg_snapshots pg_subtrans".split())
_DATABASE = re.compile(rb"(base|(pg_tblspc/\d+/)?PG_[^/]+)/\d+")


class Found(msgspec.Struct, gc=False):
    archive: int
    kind: Kind
    path: bytes
    status: os.stat_result


class DataDirectory(msgspec.Struct, frozen=True):
    path: bytes
    major: int
    catalog_version: int
    tablespaces: Mapping[int, bytes]
    """The locations of the linked ones. One that is a real directory is part of the main archive."""

    def walk(self, warn: Callable[[str], None]) -> Iterator[Found]:
        """Tablespaces first. It leaves out pg_control, which must be read last, and the tablespaces' links."""
        version_folder = b"PG_%d_%d" % (self.major, self.catalog_version)
        for oid in self.tablespaces:
            root = os.path.join(self.path, b"pg_tblspc/%d" % oid)
            if status := _status(os.path.join(root, version_folder), follow=True):
                yield Found(oid, Kind.DIRECTORY, version_folder, status)
                yield from self._walk(oid, root, version_folder, warn)
        yield from self._walk(MAIN, self.path, b"", warn)

    def _walk(self, archive: int, root: bytes, folder: bytes, warn: Callable[[str], None]) -> Iterator[Found]:
        try:
            names = os.listdir(os.path.join(root, folder))
        except FileNotFoundError:
            return
        in_database = bool(_DATABASE.fullmatch(folder))
        unlogged = unlogged_filenodes(names) if in_database else set()
        for name in names:
            path = folder + b"/" + name if folder else name
            if is_left_out(name, unlogged) or (in_database and is_temporary_relation(name)):
                continue
            is_emptied = name in EMPTIED or (archive == MAIN and path == b"pg_wal")
            status = _status(root + b"/" + path, follow=is_emptied)
            if status is None or (archive == MAIN and path == CONTROL_PATH):
                continue
            if stat.S_ISREG(status.st_mode):
                yield Found(archive, Kind.FILE, path, status)
            elif not stat.S_ISDIR(status.st_mode):
                if not (stat.S_ISLNK(status.st_mode) and folder == b"pg_tblspc"):
                    whole_path = path if archive == MAIN else b"pg_tblspc/%d/%b" % (archive, path)
                    warn(f"skipping special file {shown(whole_path)}")
                    judge_skipped(whole_path, warn)
            elif name != b"lost+found":
                yield Found(archive, Kind.DIRECTORY, path, status)
                if path == b"pg_wal":
                    for inner in [b"archive_status", b"summaries"][: 1 + (self.major >= 17)]:
                        yield Found(archive, Kind.DIRECTORY, b"pg_wal/" + inner, status)
                elif not is_emptied and root + b"/" + path not in self.tablespaces.values():
                    yield from self._walk(archive, root, path, warn)


def linked_tablespaces(path: bytes) -> dict[int, bytes]:
    with os.scandir(os.path.join(path, b"pg_tblspc")) as entries:
        return {int(each.name): os.readlink(each.path) for each in entries if each.name.isdigit() and each.is_symlink()}


def _status(path: bytes, *, follow: bool = False) -> os.stat_result | None:
    try:
        return os.stat(path, follow_symlinks=follow)
    except FileNotFoundError:
        return None
