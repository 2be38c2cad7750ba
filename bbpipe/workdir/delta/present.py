"""The inventory of a directory whose pages are to be compared."""

import os
import stat
from collections.abc import Iterator

from bbpipe.pgformats.layout import is_paged
from bbpipe.pipeline.memory import anonymous_shared_memory
from bbpipe.pipeline.path_map import PathMap
from bbpipe.workdir.journal_format import State
from bbpipe.workdir.tree import locate, own_files

_STRAY, _AWAITED, _SEEN = range(3)
_SIZE_BYTES = 6
_READ_AND_WRITE = stat.S_IRUSR | stat.S_IWUSR


class Present:
    """The files that can be patched in place, with their sizes. Nothing is known of their content.

    Make it before the fork. The source says which files it is going to send, and only those count from then on. The
    target removes the others before it writes, and at the end those that did not come after all.
    """

    def __init__(self, state: State, uid: int) -> None:
        """`uid` is the user who is to own the files. Another user's file cannot be patched."""
        self._roots = state.roots
        self._sizes = PathMap()
        # A killed run may have given a dropped tablespace's location to a new one. Then no file there counts.
        places = [os.path.realpath(path) for path in state.roots.values()]
        shared = tuple(path + b"/" for path in places if places.count(path) > 1)
        for path, entry in own_files(state):
            if is_paged(path) and not entry.path.startswith(shared) and _may_patch(status := entry.stat(), uid):
                self._sizes[path] = status.st_size.to_bytes(_SIZE_BYTES)
        self._flags = anonymous_shared_memory(len(self._sizes))

    def __bool__(self) -> bool:
        return bool(self._sizes)

    def __contains__(self, path: object) -> bool:
        return isinstance(path, bytes) and self.size(path) is not None

    def size(self, path: bytes) -> int | None:
        """The size that the file had before this run, or None if it does not count."""
        packed = self._sizes.get(path)
        return None if packed is None or self._flags[self._sizes.number(path)] == _STRAY else int.from_bytes(packed)

    def location(self, path: bytes) -> bytes:
        return locate(self._roots, path)

    def expect(self, path: bytes) -> None:
        """The source is going to send this file. It must say so before it posts `BackupStarted`."""
        if path in self._sizes:
            self._flags[self._sizes.number(path)] = _AWAITED

    def expect_all(self) -> None:
        self._flags[:] = bytes([_AWAITED]) * len(self._flags)

    def drop_below(self, folders: tuple[bytes, ...]) -> None:
        if not folders:
            return
        for path in self._sizes:
            if path.startswith(folders):
                self._flags[self._sizes.number(path)] = _STRAY

    def see(self, path: bytes) -> None:
        self._flags[self._sizes.number(path)] = _SEEN

    @property
    def seen_files(self) -> int:
        return bytes(self._flags).count(_SEEN)

    def unseen(self) -> Iterator[bytes]:
        """The files that were expected, and have not come."""
        if _AWAITED in bytes(self._flags):
            yield from (path for path, flag in zip(self._sizes, self._flags, strict=True) if flag == _AWAITED)


def _may_patch(status: os.stat_result, uid: int) -> bool:
    """Whether the file is this user's to read and write, and has only one name.

    A file with a second name, as pg_upgrade --link and `cp -l` leave it, is also another cluster's.
    """
    return status.st_nlink == 1 and status.st_uid == uid and status.st_mode & _READ_AND_WRITE == _READ_AND_WRITE
