"""The files of a backup that is a directory."""

import os
import stat
from collections.abc import Iterator
from typing import TYPE_CHECKING

from bbpipe.pgformats.errors import FormatError, shown
from bbpipe.pgformats.tar import Kind
from bbpipe.pipeline.errors import os_failure
from bbpipe.pipeline.reads import Piece
from bbpipe.repository.files.base import BackupFiles, FoundFile

if TYPE_CHECKING:
    from bbpipe.repository.backup import Backup


class PlainFiles(BackupFiles):
    def __init__(self, backup: "Backup") -> None:
        super().__init__(backup)
        self._home = os.fsencode(backup.store.location)

    def find(self, path: bytes, *, may_scan: bool = True) -> FoundFile | None:
        if b"\0" in path or {b"", b".."} & set(path.split(b"/")):
            return None
        try:
            status = os.stat(os.path.join(self._home, path))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise os_failure("read", os.fsdecode(os.path.join(self._home, path)), error) from None
        return FoundFile(path, status.st_size, status.st_mode & 0o777) if stat.S_ISREG(status.st_mode) else None

    def read(self, file: FoundFile, offset: int, length: int) -> bytes:
        length = max(0, min(length, file.size - offset))
        data = self._backup.store.read(Piece(file.path, offset, length))
        if len(data) != length:
            raise FormatError(f"{shown(file.path)} has become shorter")
        return data

    def paths(self) -> Iterator[bytes]:
        return (entry.manifest_path for entry in self._backup.walk() if entry.kind is Kind.FILE)

    def tablespace_links(self) -> dict[int, bytes]:
        folder, links = os.path.join(self._home, b"pg_tblspc"), {}
        for name in os.listdir(folder) if os.path.isdir(folder) else []:
            if name.isdigit() and os.path.islink(link := os.path.join(folder, name)):
                links[int(name)] = os.path.normpath(os.path.join(folder, os.readlink(link)))
        return links
