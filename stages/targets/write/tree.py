"""Makes and opens a writer's files and directories. It follows no link, and removes only what a directive names."""

import errno
import fcntl
import os
import signal
import stat
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Literal

import msgspec

from bbpipe.contracts.directives import Cut, Directory, Extent, Removal, Roots
from bbpipe.pgformats.archives import UNKNOWN_SIZE
from bbpipe.pipeline._native import fallocate, set_parent_death_signal
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import BbpipeError, RunError, os_failure
from bbpipe.pipeline.files import turn_direct
from bbpipe.pipeline.ledger import Ledger, Made
from bbpipe.pipeline.memory import round_up
from bbpipe.pipeline.messages import IoMode
from bbpipe.pipeline.quantities import MIB

GROWTH_BYTES = 128 * MIB
"""The largest step by which a file of unknown size is preallocated."""

_EXISTING = os.O_WRONLY | os.O_NOFOLLOW | os.O_CLOEXEC
_NEW = _EXISTING | os.O_CREAT | os.O_EXCL


class OpenFile(msgspec.Struct):
    root: int
    path: bytes
    fd: int
    allocated_bytes: int = 0
    users: int = 1
    """One for each write in flight, and one while this is the tree's current file. At 0, the file is closed."""


class Tree:
    """One writer's view of the target. It calls `idle` while it waits for another writer to create a file."""

    def __init__(
        self,
        roots: Roots,
        ledger: Ledger,
        direct: Literal["auto", "on", "off"],
        engine_name: str,
        context: Context,
        idle: Callable[[], None],
    ) -> None:
        os.umask(0)
        self._roots = roots
        self._fds = {root: os.open(path, os.O_PATH | os.O_DIRECTORY) for root, path in roots.paths.items()}
        self._owner = None if _become_owner(roots) else roots.owner
        self._ledger = ledger
        self._direct = direct
        self._engine_name = engine_name
        self._context = context
        self._idle = idle
        self._buffered_roots = set(roots.paths) if direct == "off" else set()
        self._current: OpenFile | None = None
        context.post(IoMode(engine_name, direct=direct != "off"))

    def make_directory(self, directive: Directory) -> None:
        try:
            if not self._make_directory(directive.root, directive.path, directive.mode):
                os.chmod(directive.path, directive.mode, dir_fd=self._fds[directive.root])
        except OSError as error:
            raise self._failure("create", directive.root, directive.path, error) from None

    def remove(self, directive: Removal) -> None:
        remove = os.rmdir if directive.is_directory else os.unlink
        try:
            remove(directive.path, dir_fd=self._fds[directive.root])
        except OSError as error:
            # A directory may hold a stranger's file, or be a mount point.
            is_in_use = directive.is_directory and error.errno in (errno.ENOTEMPTY, errno.EEXIST, errno.EBUSY)
            if error.errno != errno.ENOENT and not is_in_use:
                raise self._failure("remove", directive.root, directive.path, error) from None

    def cut(self, directive: Cut) -> None:
        try:
            fd = os.open(directive.path, _EXISTING, dir_fd=self._fds[directive.root])
            try:
                os.ftruncate(fd, directive.size)
            finally:
                os.close(fd)
        except OSError as error:
            raise self._failure("shorten", directive.root, directive.path, error) from None

    def put_small(self, extent: Extent, content: memoryview) -> None:
        try:
            fd = self._create(extent)
            try:
                while content:
                    content = content[os.write(fd, content) :]
            finally:
                os.close(fd)
        except OSError as error:
            raise self._failure("write", extent.root, extent.path, error) from None

    def file_for(self, extent: Extent) -> OpenFile:
        """The open file, with room for the extent."""
        file = self._current
        try:
            if file is None or extent.opens or file.path != extent.path or file.root != extent.root:
                self.leave_file()
                file = self._current = self._open(extent)
            if extent.offset + extent.length > file.allocated_bytes:
                self._grow(file, extent)
        except OSError as error:
            raise self._failure("write", extent.root, extent.path, error) from None
        return file

    def is_buffered(self, file: OpenFile) -> bool:
        return file.root in self._buffered_roots

    def leave_file(self) -> None:
        file, self._current = self._current, None
        if file:
            self.end_write(file, 0)

    def end_write(self, file: OpenFile, error_number: int) -> None:
        file.users -= 1
        try:
            if error_number:
                raise OSError(error_number, os.strerror(error_number))
            if not file.users:
                os.close(file.fd)
        except OSError as error:
            raise self._failure("write", file.root, file.path, error) from None

    def _open(self, extent: Extent) -> OpenFile:
        is_patch = extent.keep_bytes is not None
        fd = self._create(extent) if extent.opens and not is_patch else self._open_existing(extent)
        file = OpenFile(extent.root, extent.path, fd, max(0, extent.size))
        if extent.root not in self._buffered_roots and not turn_direct(fd):
            self._give_up_direct(file, "direct I/O")
        if extent.opens:
            kept_bytes = 0
            if extent.keep_bytes is not None:
                old_bytes = os.fstat(fd).st_size
                kept_bytes = min(extent.keep_bytes, old_bytes)
                if kept_bytes < old_bytes:
                    os.ftruncate(fd, kept_bytes)
            self._allocate(file, kept_bytes, round_up(extent.size))
        return file

    def _open_existing(self, extent: Extent) -> int:
        while True:
            try:
                return os.open(extent.path, _EXISTING, dir_fd=self._fds[extent.root])
            except FileNotFoundError:
                if extent.keep_bytes is not None:
                    raise
                self._idle()

    def _grow(self, file: OpenFile, extent: Extent) -> None:
        end = round_up(extent.offset + extent.length)
        file.allocated_bytes = end + (min(end, GROWTH_BYTES) if extent.size == UNKNOWN_SIZE else 0)
        self._allocate(file, extent.offset, file.allocated_bytes)

    def _allocate(self, file: OpenFile, start: int, end: int) -> None:
        """Preallocate the range. Otherwise the filesystem takes the direct writes that extend a file one at a time."""
        if end > start:
            try:
                fallocate(file.fd, start, end - start)
            except OSError as error:
                if error.errno not in (errno.EOPNOTSUPP, errno.ENOSYS, errno.EINVAL):
                    raise
                if self._direct != "on":
                    self._give_up_direct(file, "preallocation")

    def _give_up_direct(self, file: OpenFile, lacking: str) -> None:
        if file.root in self._buffered_roots:
            return
        cause = f"the target's filesystem does not support {lacking}"
        if self._direct == "on":
            where = os.fsdecode(self._roots.paths[file.root])
            raise RunError(f"{cause} at {where}", 'set io.direct = "auto", or choose another filesystem')
        fcntl.fcntl(file.fd, fcntl.F_SETFL, 0)
        self._buffered_roots.add(file.root)
        self._context.notice(f"{cause}; writing through the page cache instead")
        self._context.post(IoMode(self._engine_name, direct=False))

    def _create(self, extent: Extent) -> int:
        root, path = extent.root, extent.path
        fd = self._make(root, path, partial(os.open, path, _NEW, extent.mode, dir_fd=self._fds[root]))
        if owner := self._owner:
            os.fchown(fd, owner.uid, owner.gid)
        return fd

    def _make_directory(self, root: int, path: bytes, mode: int) -> bool:
        """Make the directory. Return False if it exists, as a mount point or because another writer needed it first."""
        fd, made = self._fds[root], False
        with suppress(FileExistsError):
            self._make(root, path, partial(os.mkdir, path, mode, dir_fd=fd), directory=True)
            made = True
        if not made and not stat.S_ISDIR(os.lstat(path, dir_fd=fd).st_mode):
            raise OSError(errno.EEXIST, os.strerror(errno.EEXIST))
        if owner := self._owner:
            os.chown(path, owner.uid, owner.gid, dir_fd=fd, follow_symlinks=False)
        return made

    def _make(self, root: int, path: bytes, maker: Callable[[], Made], *, directory: bool = False) -> Made:
        """The directive for its parent may be with another writer, which has not come to it yet."""
        try:
            return self._ledger.make(root, path, maker, directory=directory)
        except FileNotFoundError:
            if parent := os.path.dirname(path):
                self._make_directory(root, parent, self._roots.directory_mode)
            return self._ledger.make(root, path, maker, directory=directory)

    def _failure(self, action: str, root: int, path: bytes, error: OSError) -> BbpipeError:
        return os_failure(action, os.path.join(self._roots.paths[root], path), error)


def _become_owner(roots: Roots) -> bool:
    """Switch from root to the files' owner, which saves a chown for each file.

    Returns False, and changes nothing, unless the owner has all the directories already.
    """
    owner, supervisor = roots.owner, os.getppid()
    if not owner or os.geteuid():
        return False
    for status in map(os.stat, (*roots.paths.values(), *roots.mount_points)):
        # A set-group-id directory would hand down its own group.
        if status.st_uid != owner.uid or status.st_mode & (stat.S_IRWXU | stat.S_ISGID) != stat.S_IRWXU:
            return False
    os.setegid(owner.gid)
    os.seteuid(owner.uid)
    # The kernel forgets the parent-death signal at a change of user, and the supervisor may have died meanwhile.
    set_parent_death_signal(signal.SIGKILL)
    if os.getppid() != supervisor:
        os._exit(1)
    return True
