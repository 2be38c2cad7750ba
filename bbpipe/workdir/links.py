"""Tells whether the links of a data directory may lead to another directory's WAL and tablespaces, as after `cp -a`."""

import ctypes
import os
import re
import struct
from collections.abc import Container, Iterator
from contextlib import suppress

from bbpipe.pgformats.archives import MAIN
from bbpipe.pipeline.files import lies_below, read_if_present
from bbpipe.repository.findings import Code, Finding
from bbpipe.workdir.tree import link_of, roots_of

_OPTIONS_NAME = b"postmaster.opts"
_DIRECTORY_OPTION = re.compile(rb'"-D(?:" ")?(/[^"]*)"')
_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _STATX_BTIME = -100, 0x100, 0x800
_STATX = struct.Struct("=I76xqI164x")
"""The mask of the fields that are filled in, and the time of the file's birth."""


def shared_folders(directory: bytes, named: Container[bytes]) -> Iterator[Finding]:
    """A finding for each doubtful link, unless the user has `named` the real path to which it leads."""
    started_in, home = _started_in(directory), os.path.realpath(directory)
    has_run_here = started_in is not None and _is_same(started_in, directory)
    theirs: set[bytes] = set()
    if started_in and not has_run_here:
        with suppress(OSError):
            theirs = set(map(os.path.realpath, roots_of(started_in).values()))
    for root, path in roots_of(directory).items():
        link = link_of(directory, root)
        if root == MAIN or not os.path.islink(link) or path in named or lies_below(path, home):
            continue
        if started_in and path in theirs:
            why = f"which {os.fsdecode(started_in)} uses too"
        elif not has_run_here and _is_unused_copy(link, directory):
            why = "and was copied from a directory that may still use that"
        else:
            continue
        yield Finding(
            Code.SHARED_FOLDER,
            f"{os.fsdecode(link)} leads to {os.fsdecode(path)}, {why}",
            "copy that folder too, or make an empty one, and lead the link there",
            "overwrite what is in that folder",
            {"folder": os.fsdecode(path)},
        )


def _started_in(directory: bytes) -> bytes | None:
    """The data directory of the last server that ran on these files, if its command line named one."""
    found = _DIRECTORY_OPTION.search(read_if_present(os.path.join(directory, _OPTIONS_NAME)) or b"")
    return found[1] if found else None


def _is_same(one: bytes, other: bytes) -> bool:
    with suppress(OSError):
        return os.path.samefile(one, other)
    return False


def _is_unused_copy(link: bytes, directory: bytes) -> bool:
    """Whether the link is a copy with its original's time, and no server has started here since it was made."""
    born_ns, started_ns = _birth_ns(link), 0
    with suppress(FileNotFoundError):
        started_ns = os.stat(os.path.join(directory, _OPTIONS_NAME)).st_mtime_ns
    return born_ns > max(os.lstat(link).st_mtime_ns, started_ns)


def _birth_ns(path: bytes) -> int:
    """When the file was made, or 0 if its filesystem or the C library cannot tell."""
    answer, statx = ctypes.create_string_buffer(_STATX.size), getattr(ctypes.CDLL(None), "statx", None)
    if not statx or statx(_AT_FDCWD, path, _AT_SYMLINK_NOFOLLOW, _STATX_BTIME, answer):
        return 0
    mask, seconds, nanoseconds = _STATX.unpack(answer.raw)
    return int(seconds * 10**9 + nanoseconds) if mask & _STATX_BTIME else 0
