"""Keeps aside the user's files, such as configuration, that a delta replaces with its source's.

Each run moves what may be in its way into an unfinished folder of its own. The run that succeeds settles them all.
"""

import errno
import filecmp
import os
import re
import shutil
from collections.abc import Callable, Container
from contextlib import suppress

from bbpipe.pgconf.files import DirectoryFiles
from bbpipe.pgformats.archives import EDITABLE, MAIN
from bbpipe.pgformats.layout import is_in_database
from bbpipe.pgformats.settings import CONF_PATH, read_configuration
from bbpipe.pipeline._native import syncfs
from bbpipe.pipeline.files import opened, sync_path
from bbpipe.repository.names import JOURNAL_NAME, UNFINISHED, time_stamp
from bbpipe.workdir.journal_format import State
from bbpipe.workdir.tree import RootPaths, is_own, locate, walk

_PREFIX = b"bbpipe.replaced."
_UNFINISHED_FOLDER = re.compile(re.escape(_PREFIX) + rb"[^/]+" + re.escape(UNFINISHED))


class Replaced:
    def __init__(self, roots: RootPaths, make_directory: Callable[[bytes], None]) -> None:
        self._roots = roots
        self._directory = roots[MAIN]
        self._make_directory = make_directory
        stamp = time_stamp().encode()
        self._folder = os.path.join(self._directory, b"%b%b-%d%b" % (_PREFIX, stamp, os.getpid(), UNFINISHED))

    def make_way(self, state: State, may_come: Callable[[bytes], bool]) -> None:
        """Move the user's files that `may_come`, and all their links, since no writer follows one.

        Other files in a database's folder go in any case, since an extension's would not fit the new tables. A refresh
        moves only those.
        """

        def is_in_way(path: bytes, entry: os.DirEntry[bytes]) -> bool:
            if entry.is_dir(follow_symlinks=False) or is_own(state, path):
                return False
            if path.startswith(JOURNAL_NAME) or _UNFINISHED_FOLDER.match(path):
                return False
            if path.startswith(b"pg_tblspc/") and b"/PG_%d_" % (state.origin.major if state.origin else 0) not in path:
                return False
            may_be_replaced = path in EDITABLE or entry.is_symlink() or may_come(path)
            return is_in_database(path) or (may_be_replaced and not state.has_own_configuration)

        self._move_aside([path for path, entry in walk(self._roots) if is_in_way(path, entry)])

    def put_back(self, brought: Container[bytes]) -> None:
        """Put back what nothing has replaced, unless it would change how the result starts.

        `brought` has the files that came from the source, and are not PostgreSQL's own.
        """
        self.give_back(unless=lambda path: path in EDITABLE or is_in_database(path))
        if CONF_PATH in brought:
            read = {each.file for each in read_configuration(DirectoryFiles(self._directory), self._directory).settings}
            # The walk follows no link, so what lies behind one stays.
            self._move_aside([path for path, _ in walk(self._roots) if path in read and path not in brought])

    def give_back(self, unless: Callable[[bytes], bool] = lambda path: False) -> None:
        """Put back the user's files whose place is free."""
        for folder in self._unfinished_folders():
            for path, aside in _files_in(folder):
                if not unless(path) and not os.path.lexists(location := locate(self._roots, path)):
                    self._move(aside, location)

    def settle(self) -> list[bytes]:
        """Drop what was replaced by its equal, and return the final names of the folders that still hold something."""
        finished = []
        for folder in self._unfinished_folders():
            for path, aside in _files_in(folder):
                if _is_same_file(aside, locate(self._roots, path)):
                    os.unlink(aside)
            for below, _, _ in os.walk(folder, topdown=False):
                with suppress(OSError):
                    os.rmdir(below)
            if os.path.lexists(folder):
                name = folder.removesuffix(UNFINISHED)
                os.rename(folder, name)
                finished.append(name)
        return finished

    def _unfinished_folders(self) -> list[bytes]:
        names = sorted(filter(_UNFINISHED_FOLDER.fullmatch, os.listdir(self._directory)))
        return [os.path.join(self._directory, name) for name in names]

    def _move_aside(self, paths: list[bytes]) -> None:
        for path in paths:
            self._move(locate(self._roots, path), os.path.join(self._folder, path))

    def _move(self, old: bytes, new: bytes) -> None:
        """The file is durable in its new place before it leaves the old one, even if that is another filesystem."""
        self._make_directory(os.path.dirname(new))
        try:
            os.rename(old, new)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            status = os.lstat(old)
            shutil.copy2(old, new, follow_symlinks=False)
            os.chown(new, status.st_uid, status.st_gid, follow_symlinks=False)
            with opened(os.path.dirname(new)) as fd:
                syncfs(fd)
            os.unlink(old)
        sync_path(os.path.dirname(new))


def _files_in(folder: bytes) -> list[tuple[bytes, bytes]]:
    """The path that each had in the data directory, and where it is now."""
    return [(path, entry.path) for path, entry in walk({MAIN: folder}) if not entry.is_dir(follow_symlinks=False)]


def _is_same_file(one: bytes, other: bytes) -> bool:
    are_files = all(os.path.isfile(path) and not os.path.islink(path) for path in (one, other))
    return are_files and filecmp.cmp(one, other, shallow=False)
