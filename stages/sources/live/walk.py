"""Lists what a backup takes from a live data directory, by the server's own rules."""

import os
import re
import stat
from collections.abc import Callable, Iterator, Mapping
from functools import cache

import msgspec

from bbpipe.pgformats.archives import MAIN
from bbpipe.pgformats.control import CONTROL_PATH
from bbpipe.pgformats.errors import shown
from bbpipe.pgformats.layout import is_postgres_path, is_refreshed
from bbpipe.pgformats.relations import is_left_out, is_temporary_relation, unlogged_filenodes
from bbpipe.pgformats.versions import Since
from bbpipe.pipeline.errors import RunError
from bbpipe.stages.sources.live.files import ClusterFiles
from bbpipe.stages.sources.live.work import WorkItem
from bbpipe.stages.verdicts.skipped import judge_skipped

EMPTIED = frozenset(b"pg_stat_tmp pg_replslot pg_dynshmem pg_notify pg_serial pg_snapshots pg_subtrans".split())
MAX_FOLLOWED_DEPTH = 20
_DATABASE = re.compile(rb"(base|(pg_tblspc/\d+/)?PG_[^/]+)/\d+")


def item_of(archive: int, path: bytes, status: os.stat_result) -> WorkItem:
    is_file = stat.S_ISREG(status.st_mode)
    return WorkItem(archive, is_file, path, status.st_size if is_file else 0, status.st_mode & 0o777, status.st_mtime)


def _may_be_followed(path: bytes, status: os.stat_result) -> bool:
    """Whether it does not matter if this is a link, since the copy needs whatever is behind it."""
    return is_postgres_path(path) or (stat.S_ISREG(status.st_mode) and path.endswith((b".conf", b".signal")))


class DataDirectory(msgspec.Struct, frozen=True):
    files: ClusterFiles
    major: int
    catalog_version: int
    tablespaces: Mapping[int, bytes]
    """The location of each tablespace that is a link, as it was when the backup started."""
    warn: Callable[[str], None]
    leave_out: Callable[[bytes], None] | None = None
    """If this is set, only the files that a refresh takes are listed, and it hears of each other folder."""

    @property
    def _version_folder(self) -> bytes:
        return b"PG_%d_%d" % (self.major, self.catalog_version)

    def walk(self) -> Iterator[WorkItem]:
        """Tablespaces first. It leaves out pg_control, which must be read last, and the tablespaces' links."""
        for oid in self.tablespaces:
            root = b"pg_tblspc/%d/" % oid
            if status := self.files.status(root + self._version_folder):
                yield item_of(oid, self._version_folder, status)
                yield from self._walk(oid, root, self._version_folder)
        yield from self._walk(MAIN, b"", b"")

    def _walk(self, archive: int, root: bytes, folder: bytes) -> Iterator[WorkItem]:
        """`folder` is relative to the archive, whose own path in the data directory is `root`."""
        names, prefix = self._names_to_take(root, folder), folder + b"/" if folder else b""
        links = cache(lambda: self.files.links_among(root + prefix, names))
        for name, status in zip(names, self.files.statuses(root + prefix + name for name in names), strict=True):
            path = prefix + name
            whole_path = root + path
            is_emptied = name in EMPTIED or whole_path == b"pg_wal"
            if is_emptied and status and stat.S_ISLNK(status.st_mode):
                status = self.files.status(whole_path)
            if status is None or whole_path == CONTROL_PATH:
                continue
            if self.leave_out and not is_refreshed(whole_path):
                if stat.S_ISDIR(status.st_mode) and name != b"lost+found" and not self._is_tablespace(whole_path):
                    self.leave_out(whole_path)
            elif not (name == b"lost+found" or _may_be_followed(whole_path, status)) and name in links():
                self._skip(whole_path)
            elif stat.S_ISREG(status.st_mode):
                yield item_of(archive, path, status)
            elif not stat.S_ISDIR(status.st_mode):
                if not (stat.S_ISLNK(status.st_mode) and folder == b"pg_tblspc"):
                    self._skip(whole_path)
            elif name != b"lost+found":
                yield item_of(archive, path, status)
                if path == b"pg_wal":
                    yield item_of(archive, b"pg_wal/archive_status", status)
                    if self.major >= Since.INCREMENTAL_BACKUP:
                        yield item_of(archive, b"pg_wal/summaries", status)
                elif not (is_emptied or self._is_tablespace(whole_path)):
                    yield from self._walk(archive, root, path)

    def _skip(self, path: bytes) -> None:
        self.warn(f"skipping special file {shown(path)}")
        judge_skipped(path, self.warn)

    def _names_to_take(self, root: bytes, folder: bytes) -> list[bytes]:
        if self.files.follows_links and folder.count(b"/") >= MAX_FOLLOWED_DEPTH:
            raise RunError(
                f"{shown(root + folder)} on the server is over {MAX_FOLLOWED_DEPTH} folders deep",
                "look for a link in that path that leads in a circle, and remove it, or use the replication source",
            )
        names = self.files.names_in(root + folder)
        in_database = bool(_DATABASE.fullmatch(folder))
        unlogged = unlogged_filenodes(names) if in_database else set()
        return [
            name for name in names if not (is_left_out(name, unlogged) or (in_database and is_temporary_relation(name)))
        ]

    def _is_tablespace(self, path: bytes) -> bool:
        return self.files.is_location(path, self.tablespaces.values(), self._version_folder)
