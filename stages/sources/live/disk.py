"""Reads a running server's files from the disks of this host."""

import os
from collections.abc import Iterator
from contextlib import suppress

from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import RunError
from bbpipe.pipeline.files import read_if_present
from bbpipe.pipeline.read_ahead import ReadAhead
from bbpipe.pipeline.reads import Piece, ReadSettings, Unreadable
from bbpipe.stages.sources.live.files import ClusterFiles, Status


class DiskFiles(ClusterFiles):
    def __init__(self, path: bytes, settings: ReadSettings) -> None:
        self.path = path
        self._settings = settings

    def prove(self, slot: str) -> None:
        # A copy has the same system id and may have the same postmaster.pid, but it cannot have this new name.
        where = os.fsdecode(self.path)
        try:
            os.stat(os.path.join(self.path, b"pg_replslot", slot.encode()))
        except (FileNotFoundError, NotADirectoryError):
            raise RunError(
                f"{where} is not the data directory of the server that source.dsn reaches",
                "run on that server's host, and check source.pgdata",
            ) from None
        except PermissionError:
            raise RunError(f"this user may not read {where}", "run as the server's user") from None

    def tablespaces(self) -> dict[int, bytes]:
        return linked_tablespaces(self.path)

    def names_in(self, folder: bytes) -> list[bytes]:
        with suppress(FileNotFoundError):
            return os.listdir(os.path.join(self.path, folder))
        return []

    def status(self, path: bytes, *, follow: bool = False) -> Status | None:
        try:
            return os.stat(self.path + b"/" + path, follow_symlinks=follow)
        except FileNotFoundError:
            return None

    def read(self, path: bytes, offset: int = 0, length: int = -1) -> bytes | None:
        return read_if_present(os.path.join(self.path, path), offset, length)

    def stream(self, pieces: Iterator[Piece], context: Context) -> Iterator[memoryview | Unreadable]:
        return ReadAhead(self.path, self._settings, context).stream(pieces)


def linked_tablespaces(path: bytes) -> dict[int, bytes]:
    with os.scandir(os.path.join(path, b"pg_tblspc")) as entries:
        return {int(each.name): os.readlink(each.path) for each in entries if each.name.isdigit() and each.is_symlink()}
