"""The store for a local folder. It streams files with direct I/O where the settings and the filesystem allow."""

import errno
import io
import os
import shutil
import stat
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import IO

from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import RunError, os_failure
from bbpipe.pipeline.files import lock_directory, open_nameless, opened, sync_path
from bbpipe.pipeline.host.filesystem import filesystem_type
from bbpipe.pipeline.quantities import MIB
from bbpipe.pipeline.read_ahead import ReadAhead
from bbpipe.pipeline.reads import Piece, ReadSettings, Unreadable
from bbpipe.repository.names import UNFINISHED_SUFFIX, WAL_ARCHIVE_NAME
from bbpipe.repository.stores.base import AbsentError, ClosedError, Content, Item, Store, Turn
from bbpipe.repository.stores.volume import Volume, require_no_broken_link

_ONE_HOST_FILESYSTEMS = ("ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "zfs")
_READ_ERRORS: dict[int, type[RunError]] = {
    errno.ENOENT: AbsentError,
    errno.EACCES: ClosedError,
    errno.EPERM: ClosedError,
}
_FRESH_MODE = stat.S_ISVTX | 0o700
"""Marks a directory that bbpipe has made, until it has the owner and the rights that it inherits."""


class Folder(Store):
    def __init__(
        self,
        location: str,
        *,
        is_link: bool = False,
        syncs: bool = True,
        turn: Turn = nullcontext,
        volume: Volume | None = None,
    ) -> None:
        """With `syncs` false, as for a job with io.sync off, no change is made durable."""
        self._syncs = syncs
        self._turn = turn
        self._volume = volume or Volume(location)
        self.location = location
        self.is_link = is_link
        self.path = os.fsencode(location)

    def items(self, prefix: str = "") -> dict[str, Item]:
        items = {}
        with self._reading(self.location):
            for entry in self._entries():
                # A file may vanish after the listing, since a run that finishes here renames and removes files.
                with suppress(FileNotFoundError):
                    if entry.name.startswith(prefix) and entry.is_file():
                        items[entry.name] = Item(entry.stat().st_size, entry.stat().st_mtime)
        return items

    def folders(self) -> list[Store]:
        with self._reading(self.location):
            return [self._at(entry.path) for entry in self._entries() if entry.is_dir(follow_symlinks=False)]

    def linked_folders(self) -> list[Store]:
        with self._reading(self.location):
            links = [entry.path for entry in self._entries() if entry.is_symlink()]
        # A link to a backup may outlive it. One to archived WAL must not pass for the end of the WAL.
        for path in links:
            if WAL_ARCHIVE_NAME in path.split("/")[-3:]:
                require_no_broken_link(path)
        return [self._at(path, is_link=True) for path in links if os.path.isdir(path)]

    def parent(self) -> Store:
        return self._at(os.path.dirname(self.location))

    def child(self, name: str) -> Store:
        return self._at(os.path.join(self.location, name))

    def get(self, name: str, most_bytes: int | None = None) -> bytes:
        return self.read(Piece(os.fsencode(name), 0, -1 if most_bytes is None else most_bytes))

    def read(self, piece: Piece) -> bytes:
        path = os.path.join(self.location, os.fsdecode(piece.name))
        with self._reading(path), open(path, "rb") as file:
            file.seek(piece.offset)
            return file.read(piece.length)

    def put(self, name: str, content: Content) -> None:
        # A kill can leave a draft behind, so one is used only where there is something to replace.
        if not self.put_if_absent(name, content):
            draft = _draft_name(name)
            self.put_if_absent(draft, content)
            with self._changing(path := os.path.join(self.location, name)):
                os.rename(os.path.join(self.location, draft), path)
                self._sync(self.path)

    def put_if_absent(self, name: str, content: Content) -> bool:
        with self._changing(os.path.join(self.location, name)), opened(self.path) as folder:
            try:
                self._create(folder, name, io.BytesIO(content) if isinstance(content, bytes) else content)
                is_made = True
            except FileExistsError:
                is_made = False
            # Sync even if the name was taken: the run that took it may have been killed before it was durable.
            if self._syncs:
                os.fsync(folder)
        return is_made

    def remove(self, names: Sequence[str]) -> None:
        for name in names:
            path = os.path.join(self.location, name)
            with self._changing(path):
                try:
                    os.unlink(path)
                except FileNotFoundError:
                    require_no_broken_link(path)
                with suppress(FileNotFoundError):
                    self._sync(self.path)

    def exists(self) -> bool:
        is_there = os.path.isdir(self.path)
        self._volume.require_mounted()
        if not is_there:
            require_no_broken_link(self.location)
        return is_there

    def make(self) -> None:
        with self._changing(self.location):
            require_no_broken_link(self.location)
            _make_directory(self.path, self._sync)
            self._sync(self.path)

    def remember_volume(self) -> None:
        self._volume.remember()

    def without_syncs(self) -> Store:
        return Folder(self.location, is_link=self.is_link, syncs=False, volume=self._volume)

    def in_turn(self, turn: Turn) -> Store:
        return Folder(self.location, is_link=self.is_link, syncs=self._syncs, turn=turn, volume=self._volume)

    def has_one_host(self) -> bool:
        return filesystem_type(self.path) in _ONE_HOST_FILESYSTEMS

    @contextmanager
    def locked(self) -> Iterator[None]:
        fd = lock_directory(self.path)
        try:
            yield
        finally:
            os.close(fd)

    def remove_if_empty(self) -> None:
        with suppress(OSError):
            os.rmdir(self.path)

    def stream(
        self, pieces: Iterator[Piece | None], settings: ReadSettings, context: Context
    ) -> Iterator[memoryview | Unreadable]:
        return ReadAhead(self.path, settings, context).stream(pieces)

    def _create(self, folder: int, name: str, content: IO[bytes]) -> None:
        """Write a new file that gets its name only when it is whole, so that no reader and no crash finds it short.

        On a filesystem without nameless files, such as NFS, it is a draft until then, which a kill can leave behind.
        """
        fd, draft = open_nameless(self.path), None
        if fd is None:
            draft = _draft_name(name)
            fd = os.open(draft, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600, dir_fd=folder)
        try:
            with open(fd, "wb") as file:
                _inherit(fd, os.fstat(folder), 0o660)
                content.seek(0)
                shutil.copyfileobj(content, file, MIB)
                file.flush()
                if self._syncs:
                    os.fsync(fd)
                if not draft:
                    with self._turn():
                        os.link(f"/proc/self/fd/{fd}", name, dst_dir_fd=folder)
            if draft:
                with self._turn():
                    _name_draft(folder, draft, name)
        finally:
            if draft:
                with suppress(FileNotFoundError):
                    os.unlink(draft, dir_fd=folder)

    def _sync(self, path: bytes) -> None:
        if self._syncs:
            sync_path(path)

    def _at(self, location: str, *, is_link: bool = False) -> "Folder":
        volume = self._volume
        if os.path.basename(location) == WAL_ARCHIVE_NAME:
            volume = volume.or_own_of(location)
        return Folder(location, is_link=is_link, volume=volume)

    def _entries(self) -> list[os.DirEntry[str]]:
        with os.scandir(self.location) as entries:
            return list(entries)

    def _reading(self, path: str) -> AbstractContextManager[None]:
        return self._answered("read", path, _READ_ERRORS)

    def _changing(self, path: str) -> AbstractContextManager[None]:
        self._volume.require_mounted()
        return self._answered("change", path, {errno.ENOENT: AbsentError})

    @contextmanager
    def _answered(self, action: str, path: str, errors: Mapping[int, type[RunError]]) -> Iterator[None]:
        """What the block has found or done counts only if the volume is still there at its end."""
        try:
            yield
        except OSError as error:
            if error.errno == errno.ENOENT:
                require_no_broken_link(path)
            raise os_failure(action, path, error, errors.get(error.errno or 0, RunError)) from None
        finally:
            self._volume.require_mounted()


def _draft_name(name: str) -> str:
    return f"{name}.{os.urandom(4).hex()}{UNFINISHED_SUFFIX}"


def _name_draft(folder: int, draft: str, name: str) -> None:
    """Raises FileExistsError if the name is taken."""
    try:
        os.link(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS):
            raise
        # Without hard links, only making a file can take a name. A crash just here leaves that file empty.
        os.close(os.open(name, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600, dir_fd=folder))
        os.rename(draft, name, src_dir_fd=folder, dst_dir_fd=folder)


def _make_directory(path: bytes, sync: Callable[[bytes], None]) -> None:
    """Make a directory and its missing parents. One that exists may be another process's, and not be durable yet."""
    parent = os.path.dirname(path)
    if not os.path.isdir(path):
        _make_directory(parent, sync)
        with suppress(FileExistsError):
            os.mkdir(path, _FRESH_MODE)
    # Its maker may be another thread that has not come this far, or a run that was killed. Whoever finds the mark
    # finishes the directory, or what is made in it would inherit the wrong owner.
    if _is_fresh(os.stat(path)):
        with suppress(PermissionError), opened(path) as fd:
            _inherit(fd, os.stat(parent), 0o2770)
            if _is_fresh(status := os.fstat(fd)):
                os.fchmod(fd, status.st_mode & ~stat.S_ISVTX)
    # If this user may not read the parent, bbpipe has not made it, and need not sync it.
    with suppress(PermissionError):
        sync(parent)


def _is_fresh(directory: os.stat_result) -> bool:
    return stat.S_IMODE(directory.st_mode) & ~stat.S_ISGID == _FRESH_MODE


def _inherit(fd: int, folder: os.stat_result, most_mode: int) -> None:
    """Let whoever shares a folder use what is made in it, as the server must when root or a service has made it.

    Root hands it to the folder's owner. A folder with the setgid bit passes on its group's rights too.
    """
    with suppress(PermissionError):
        if os.geteuid() == 0:
            os.fchown(fd, folder.st_uid, folder.st_gid)
        if folder.st_mode & stat.S_ISGID:
            os.fchmod(fd, folder.st_mode & most_mode)
