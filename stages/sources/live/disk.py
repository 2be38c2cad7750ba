"""Reads a running server's files from the disks of this host."""

import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import tee

from bbpipe.formats.map.tables import HASH_BYTES
from bbpipe.pgformats.relations import PAGE_BYTES
from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import RunError, spell
from bbpipe.pipeline.files import read_if_present
from bbpipe.pipeline.read_ahead import ReadAhead
from bbpipe.pipeline.reads import Piece, ReadSettings, Unreadable
from bbpipe.stages.comparing.comparison import differing_pages
from bbpipe.stages.sources.live.files import ClusterFiles, Compared, FileReader, KnownPages
from bbpipe.stages.sources.live.session import Session


class DiskFiles(ClusterFiles):
    def __init__(self, path: bytes, settings: ReadSettings) -> None:
        self.name = self._path = path
        self._settings = settings

    def open(self, session: Session, context: Context) -> FileReader:
        # A copy has the same system identifier and may have the same postmaster.pid, but not this new replication slot.
        slot, where = session.hold_wal(), os.fsdecode(self._path)
        try:
            os.stat(os.path.join(self._path, b"pg_replslot", slot.encode()))
        except (FileNotFoundError, NotADirectoryError):
            raise RunError(
                f"{where} is not the data directory of the server that {spell('source.dsn')} reaches",
                "run on that server's host, and check source.pgdata",
            ) from None
        except PermissionError:
            raise RunError(f"this user may not read {where}", "run as the server's user") from None
        return _DiskReader(self._path, self._settings, context)

    def lane_reader(self, lane: int, context: Context) -> FileReader:
        return _DiskReader(self._path, self._settings, context)

    def tablespaces(self) -> dict[int, bytes]:
        return linked_tablespaces(self._path)

    def is_location(self, folder: bytes, locations: Collection[bytes], version_folder: bytes) -> bool:
        return self._path + b"/" + folder in locations

    def names_in(self, folder: bytes) -> list[bytes]:
        with suppress(FileNotFoundError):
            return os.listdir(os.path.join(self._path, folder))
        return []

    def statuses(self, paths: Iterable[bytes], *, follow: bool = False) -> Iterator[os.stat_result | None]:
        for path in paths:
            try:
                yield os.stat(self._path + b"/" + path, follow_symlinks=follow)
            except FileNotFoundError:
                yield None


class _DiskReader(FileReader):
    joins_runs = True

    def __init__(self, path: bytes, settings: ReadSettings, context: Context) -> None:
        self._path = path
        self._settings = settings
        self._context = context
        self._ahead: ReadAhead | None = None

    def read(self, path: bytes, offset: int = 0, length: int = -1) -> bytes | None:
        return read_if_present(os.path.join(self._path, path), offset, length)

    def stream(self, pieces: Iterator[Piece], *, checks_pages: bool) -> Iterator[memoryview | Unreadable]:
        self._ahead = self._ahead or ReadAhead(self._path, self._settings, self._context)
        return self._ahead.stream(pieces)

    def compare(self, wanted: Iterator[KnownPages], seed: int) -> Iterator[Compared]:
        to_read, to_compare = tee(wanted)
        pieces = (Piece(path, blocks.start * PAGE_BYTES, len(blocks) * PAGE_BYTES) for path, blocks, _ in to_read)
        views = self.stream(pieces, checks_pages=False)
        for _, blocks, hashes in to_compare:
            found, done_bytes = Compared(), 0
            while done_bytes < len(blocks) * PAGE_BYTES:
                view = next(views)
                # What follows a gap is left to the second pass, which also reports any error.
                if isinstance(view, memoryview) and done_bytes == found.read_pages * PAGE_BYTES:
                    rest = memoryview(hashes)[found.read_pages * HASH_BYTES :]
                    found.differing += differing_pages(view, blocks.start + found.read_pages, rest, seed)
                    found.read_pages += len(view) // PAGE_BYTES
                    found.received_bytes += len(view)
                done_bytes += len(view)
            yield found
        assert next(views, None) is None


def linked_tablespaces(path: bytes) -> dict[int, bytes]:
    with os.scandir(os.path.join(path, b"pg_tblspc")) as entries:
        return {int(each.name): os.readlink(each.path) for each in entries if each.name.isdigit() and each.is_symlink()}
