"""The store for a local folder. It streams files with direct I/O where the settings and the filesystem allow."""

import errno
import io
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO

from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import RunError, os_problem
from bbpipe.pipeline.files import lock_directory, opened, sync_path
from bbpipe.pipeline.host.filesystem import filesystem_type
from bbpipe.pipeline.read_ahead import ReadAhead
from bbpipe.pipeline.reads import Piece, ReadSettings, Unreadable
from bbpipe.repository.names import UNFINISHED
from bbpipe.repository.stores.base import AbsentError, ClosedError, Content, Item, Store

_ONE_HOST_FILESYSTEMS = ("ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "zfs")
_READ_ERRORS = {errno.ENOENT: AbsentError, errno.EACCES: ClosedError, errno.EPERM: ClosedError}


class Folder(Store):
    def __init__(self, location: str, *, is_link: bool = False, syncs: bool = True) -> None:
        """With `syncs` false, as for a job with io.sync off, new files are not made durable."""
        self._syncs = syncs
        self.location = location
        self.is_link = is_link
        self.path = os.fsencode(location)

    def items(self) -> dict[bytes, Item]:
        items = {}
        for entry in self._entries():
            # A file may vanish after the listing, since a run that finishes here renames and removes files.
            with _reading(entry.path), suppress(FileNotFoundError):
                if entry.is_file():
                    items[entry.name] = Item(entry.stat().st_size, entry.stat().st_mtime)
        return items

    def folders(self) -> list[Store]:
        with _reading(self.path):
            return [Folder(os.fsdecode(entry.path)) for entry in self._entries() if entry.is_dir(follow_symlinks=False)]

    def linked_folders(self) -> list[Store]:
        links = (entry.path for entry in self._entries() if entry.is_symlink())
        return [Folder(os.fsdecode(path), is_link=True) for path in links if os.path.isdir(path)]

    def parent(self) -> Store:
        return Folder(os.path.dirname(self.location))

    def read(self, piece: Piece) -> bytes:
        path = os.path.join(self.path, piece.name)
        with _reading(path), open(path, "rb") as file:
            file.seek(piece.offset)
            return file.read(piece.length)

    def put(self, name: bytes, content: Content) -> None:
        # A kill can leave a draft behind, so one is used only where there is something to replace.
        if not self.put_if_absent(name, content):
            draft = b"%b.%b%b" % (name, os.urandom(4).hex().encode(), UNFINISHED)
            self.put_if_absent(draft, content)
            with _changing(path := os.path.join(self.path, name)):
                os.rename(os.path.join(self.path, draft), path)
                if self._syncs:
                    sync_path(self.path)

    def put_if_absent(self, name: bytes, content: Content) -> bool:
        with _changing(os.path.join(self.path, name)), opened(self.path) as folder:
            try:
                self._create(folder, name, io.BytesIO(content) if isinstance(content, bytes) else content)
                is_made = True
            except FileExistsError:
                is_made = False
            # Sync even if the name was taken: the run that took it may have been killed before it was durable.
            if self._syncs:
                os.fsync(folder)
        return is_made

    def remove(self, names: Sequence[bytes]) -> None:
        for name in names:
            path = os.path.join(self.path, name)
            with _changing(path):
                with suppress(FileNotFoundError):
                    os.unlink(path)
                with suppress(FileNotFoundError):
                    sync_path(self.path)

    def exists(self) -> bool:
        return os.path.isdir(self.path)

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
        self, pieces: Iterator[Piece], settings: ReadSettings, context: Context
    ) -> Iterator[memoryview | Unreadable]:
        return ReadAhead(self.path, settings, context).stream(pieces)

    def _create(self, folder: int, name: bytes, content: IO[bytes]) -> None:
        """Write a new file that gets its name only when it is whole, so that no reader and no crash finds it short.

        That takes O_TMPFILE. On a filesystem that lacks it, such as NFS, the file is written under its name.
        """
        try:
            fd, is_nameless = os.open(".", os.O_TMPFILE | os.O_WRONLY, 0o600, dir_fd=folder), True
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.EISDIR):
                raise
            fd, is_nameless = os.open(name, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600, dir_fd=folder), False
        try:
            with open(fd, "wb") as file:
                content.seek(0)
                shutil.copyfileobj(content, file)
                file.flush()
                if self._syncs:
                    os.fsync(fd)
                if is_nameless:
                    os.link(f"/proc/self/fd/{fd}", name, dst_dir_fd=folder)
        except OSError:
            if not is_nameless:
                os.unlink(name, dir_fd=folder)
            raise

    def _entries(self) -> list[os.DirEntry[bytes]]:
        with _reading(self.path), os.scandir(self.path) as entries:
            return list(entries)


@contextmanager
def _changing(path: bytes) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        problem = os_problem("change", path, error)
        raise (AbsentError if error.errno == errno.ENOENT else RunError)(problem.message, problem.hint) from None


@contextmanager
def _reading(path: bytes) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        problem = os_problem("read", path, error)
        raise _READ_ERRORS.get(error.errno or 0, RunError)(problem.message, problem.hint) from None
