"""Lists what a backup takes from a live data directory, by the server's own rules."""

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
from bbpipe.stages.sources.live.files import ClusterFiles, Status

EMPTIED = frozenset(b"pg_stat_tmp pg_replslot pg_dynshmem pg_notify pg_serial pg_snapshots pg_subtrans".split())
_DATABASE = re.compile(rb"(base|(pg_tblspc/\d+/)?PG_[^/]+)/\d+")


class Found(msgspec.Struct, gc=False):
    archive: int
    kind: Kind
    path: bytes
    status: Status


class DataDirectory(msgspec.Struct, frozen=True):
    files: ClusterFiles
    major: int
    catalog_version: int
    tablespaces: Mapping[int, bytes]
    """The location of each tablespace that is a link, as it was when the backup started."""

    def walk(self, warn: Callable[[str], None]) -> Iterator[Found]:
        """Tablespaces first. It leaves out pg_control, which must be read last, and the tablespaces' links."""
        version_folder = b"PG_%d_%d" % (self.major, self.catalog_version)
        for oid in self.tablespaces:
            root = b"pg_tblspc/%d/" % oid
            if status := self.files.status(root + version_folder, follow=True):
                yield Found(oid, Kind.DIRECTORY, version_folder, status)
                yield from self._walk(oid, root, version_folder, warn)
        yield from self._walk(MAIN, b"", b"", warn)

    def _walk(self, archive: int, root: bytes, folder: bytes, warn: Callable[[str], None]) -> Iterator[Found]:
        """`folder` is relative to the archive, whose own path in the data directory is `root`."""
        names = self.files.names_in(root + folder)
        in_database = bool(_DATABASE.fullmatch(folder))
        unlogged = unlogged_filenodes(names) if in_database else set()
        for name in names:
            path = folder + b"/" + name if folder else name
            if is_left_out(name, unlogged) or (in_database and is_temporary_relation(name)):
                continue
            whole_path = root + path
            is_emptied = name in EMPTIED or whole_path == b"pg_wal"
            status = self.files.status(whole_path, follow=is_emptied)
            if status is None or whole_path == CONTROL_PATH:
                continue
            if stat.S_ISREG(status.st_mode):
                yield Found(archive, Kind.FILE, path, status)
            elif not stat.S_ISDIR(status.st_mode):
                if not (stat.S_ISLNK(status.st_mode) and folder == b"pg_tblspc"):
                    warn(f"skipping special file {shown(whole_path)}")
                    judge_skipped(whole_path, warn)
            elif name != b"lost+found":
                yield Found(archive, Kind.DIRECTORY, path, status)
                if path == b"pg_wal":
                    yield Found(archive, Kind.DIRECTORY, b"pg_wal/archive_status", status)
                    if self.major >= 17:
                        yield Found(archive, Kind.DIRECTORY, b"pg_wal/summaries", status)
                elif not is_emptied and self.files.path + b"/" + whole_path not in self.tablespaces.values():
                    yield from self._walk(archive, root, path, warn)
