"""A list of the files and directories that a run makes, so that a failure removes those and no others."""

import errno
import fcntl
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

from bbpipe.pipeline._native import memory_file
from bbpipe.pipeline.errors import os_failure

Made = TypeVar("Made")

ABSOLUTE = -99
"""The root number to give with an absolute path."""

_FILE, _DIRECTORY, _RETRACTED = b"f", b"d", b"-"


class Ledger:
    """The list, kept in a memory file. It is created before the fork, so that any stage can append to it.

    Each path is relative to a numbered root. A path is entered before it is made, so even a stage that is killed leaves
    nothing unlisted.
    """

    def __init__(self) -> None:
        self._fd = memory_file()
        fcntl.fcntl(self._fd, fcntl.F_SETFL, os.O_APPEND)

    def make(self, root: int, path: bytes, maker: Callable[[], Made], *, directory: bool = False) -> Made:
        """List the path, and call `maker` to create it. If that raises OSError, the entry is retracted.

        `maker` must fail rather than replace something that exists, or the clean-up would remove what the run did not
        make.
        """
        entry = b"%b%d %b\0" % (_DIRECTORY if directory else _FILE, root, path)
        os.write(self._fd, entry)
        try:
            return maker()
        except OSError:
            os.write(self._fd, _RETRACTED + entry)
            raise

    def remove_all(self, roots: Mapping[int, bytes]) -> None:
        """Remove all that is listed. A directory that holds something else stays."""
        directories = []
        trouble: list[OSError] = []
        for path, is_directory in self.listed(roots):
            if is_directory:
                directories.append(os.path.realpath(path))
            else:
                _remove(os.unlink, path, trouble)
        for path in sorted(directories, key=len, reverse=True):
            _remove(os.rmdir, path, trouble)
        if trouble:
            raise os_failure("remove", trouble[0].filename, trouble[0])

    def listed(self, roots: Mapping[int, bytes]) -> Iterator[tuple[bytes, bool]]:
        """Yield the whole path of all that is listed, and whether it is a directory."""
        retracted = Counter(entry[1:] for entry in self._entries() if entry.startswith(_RETRACTED))
        for entry in self._entries():
            if retracted[entry]:
                retracted[entry] -= 1
            elif not entry.startswith(_RETRACTED):
                root, _, name = entry[1:].partition(b" ")
                path = name if int(root) == ABSOLUTE else os.path.join(roots[int(root)], name)
                yield path, entry.startswith(_DIRECTORY)

    def _entries(self) -> Iterator[bytes]:
        offset, rest = 0, b""
        while chunk := os.pread(self._fd, 1 << 20, offset):
            offset += len(chunk)
            *entries, rest = (rest + chunk).split(b"\0")
            yield from entries


def _remove(remove: Callable[[bytes], None], path: bytes, trouble: list[OSError]) -> None:
    try:
        remove(path)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTEMPTY) and not trouble:
            trouble.append(error)
