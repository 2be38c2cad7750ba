"""Finds the files of an archive that has no map, by walking its tar headers."""

import re
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from bbpipe.formats.frames import Compression
from bbpipe.pgformats.archives import MAIN, WAL
from bbpipe.pgformats.control import CONTROL_PATH
from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.label import LABEL_PATH, TABLESPACE_MAP_PATH
from bbpipe.pgformats.layout import is_postgres_path
from bbpipe.pgformats.tar import BLOCK_BYTES, Kind, TarDecoder, TarMember, padding_bytes
from bbpipe.pipeline.path_map import PathMap
from bbpipe.pipeline.quantities import MIB
from bbpipe.repository.files.seekable_tar import SeekableTar
from bbpipe.repository.stored_file import StoredFile

AFFORDABLE_BYTES = 64 * MIB
"""The most of a main archive that is worth reading on the chance that it has one small file."""

_WINDOW_BYTES = MIB
"""How much of an uncompressed archive is searched for a header."""
_SMALL_FILE_BYTES, _MOST_KEPT_BYTES = MIB // 4, 4 * MIB
_DESCRIBING_PATHS = (LABEL_PATH, TABLESPACE_MAP_PATH, CONTROL_PATH)
_SEGMENT_PATH = re.compile(rb"(?:pg_wal/)?[0-9A-F]{24}")
_LINK_PATH = re.compile(rb"pg_tblspc/(\d{1,10})")
_SYSTEM_ID = struct.Struct("<24xQ")
"""The start of a WAL segment's first page."""
_PLACE = struct.Struct("<QQH")


class ArchiveSearch:
    """An index of one archive, which grows as it is asked. Paths are as in the archive. Threads take turns at it."""

    def __init__(self, number: int, file: StoredFile, compression: Compression | None) -> None:
        self._number = number
        self._file = file
        self._compression = compression
        self._tar = SeekableTar(file, compression)
        self._lock = threading.RLock()
        self._places = PathMap()
        self._links: dict[int, bytes] = {}
        self._kept: dict[int, bytes] = {}
        """By offset, small files that are likely to be asked for. To go back for one may take another pass."""
        self._kept_bytes = 0
        self._scanned_bytes: int | None = 0
        """All the members before this offset are known. It is None once all are."""
        self._has_seen_end = False

    def find(self, path: bytes, least_offset: Callable[[], int | None], *, may_scan: bool) -> tuple[int, ...] | None:
        """The file's offset, size and mode. `least_offset` says where its header is at the earliest, if it knows."""
        with self._turn():
            if self._number == MAIN and path not in self._places:
                if path == CONTROL_PATH:
                    self._look_at_end()
                elif path in _DESCRIBING_PATHS:
                    self._look_for_label()
                elif offset := least_offset():
                    self._look_from(path, offset)
            if may_scan:
                self._scan(lambda: path in self._places)
            return _PLACE.unpack(self._places[path]) if path in self._places else None

    def read(self, offset: int, length: int) -> bytes:
        with self._turn():
            kept = self._kept.get(offset, b"")
            return kept[:length] if len(kept) >= length else self._read_all(offset, length)

    def paths(self) -> Iterator[bytes]:
        with self._turn():
            self._scan(lambda: False)
        return iter(self._places)

    def tablespace_links(self, wanted: set[int]) -> dict[int, bytes]:
        with self._turn():
            self._look_for_label()
            self._scan(lambda: TABLESPACE_MAP_PATH in self._places or wanted <= self._links.keys())
            return dict(self._links)

    def wal_system_id(self) -> int | None:
        with self._turn():
            start = 0 if self._number == WAL else self._start_of_ending()
            for member, offset in () if start is None else self._walk(start):
                if _SEGMENT_PATH.fullmatch(member.path) and member.size >= _SYSTEM_ID.size:
                    [system_id] = _SYSTEM_ID.unpack(self._read_all(offset, _SYSTEM_ID.size))
                    if system_id:
                        return int(system_id)
        return None

    def release(self) -> None:
        with self._lock:
            self._tar.release()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except FormatError as error:
                raise FormatError(f"{self._file.name}: {error}") from None

    def _look_for_label(self) -> None:
        """A server sends the label and then the tablespace map first, and a local backup stores them last."""
        if self._scanned_bytes == 0:
            with suppress(FormatError):
                self._scan(lambda: self._scanned_bytes != 0)
                if LABEL_PATH in self._places:
                    label_end = self._scanned_bytes
                    self._scan(lambda: self._scanned_bytes != label_end)
        if LABEL_PATH not in self._places:
            self._look_at_end()

    def _look_at_end(self) -> None:
        if self._has_seen_end:
            return
        with suppress(FormatError):
            if (start := self._start_of_ending()) is not None:
                for _ in self._walk(start):
                    pass
        self._has_seen_end = True

    def _start_of_ending(self) -> int | None:
        """The offset of a header that few members follow, if one can be had with little reading."""
        if self._compression:
            spans = self._tar.spans
            if not spans or spans[-1].stored_bytes > AFFORDABLE_BYTES:
                return None
            return sum(span.tar_bytes for span in spans[:-1])
        start = max(0, self._file.size - _WINDOW_BYTES) // BLOCK_BYTES * BLOCK_BYTES
        window = self._tar.read(start, self._file.size - start)
        found = _headers_in(window, LABEL_PATH) or _headers_in(window, CONTROL_PATH)
        return start + found[-1] if found else None

    def _look_from(self, path: bytes, least_offset: int) -> None:
        """This finds nothing in an archive that was packed anew in another order."""
        with suppress(FormatError):
            if self._compression:
                start = self._tar.span_start(least_offset)
            elif found := _headers_in(self._tar.read(least_offset, _WINDOW_BYTES), path):
                start = least_offset + found[0]
            else:
                return
            if start and self._scanned_bytes is not None and start > self._scanned_bytes:
                any(member.path == path for member, _ in self._walk(start))

    def _scan(self, is_enough: Callable[[], bool]) -> None:
        """Go on with the one pass from the archive's start."""
        if self._scanned_bytes is None or is_enough():
            return
        for member, offset in self._walk(self._scanned_bytes):
            self._scanned_bytes = offset + member.size + padding_bytes(member.size)
            if is_enough():
                return
        self._scanned_bytes = None

    def _walk(self, offset: int) -> Iterator[tuple[TarMember, int]]:
        """Note and yield each member from the header at `offset` on, with the offset of its content."""
        decoder = TarDecoder()
        while block := self._tar.read(offset, BLOCK_BYTES):
            offset += len(block)
            if isinstance(member := next(decoder.feed([memoryview(block)]), None), TarMember):
                self._note(member, offset)
                yield member, offset
                decoder, offset = TarDecoder(), offset + member.size + padding_bytes(member.size)
        decoder.finish()

    def _note(self, member: TarMember, offset: int) -> None:
        path, size = member.path, member.size
        if member.kind is Kind.LINK and (link := _LINK_PATH.fullmatch(path)):
            self._links[int(link[1])] = member.link_target
        if member.kind is not Kind.FILE:
            return
        if self._number == MAIN and size <= _SMALL_FILE_BYTES and offset not in self._kept:
            has_room = self._kept_bytes + size <= _MOST_KEPT_BYTES
            if path in _DESCRIBING_PATHS or (has_room and not is_postgres_path(path)):
                self._kept[offset] = self._read_all(offset, size)
                self._kept_bytes += size
        self._places.put(path, _PLACE.pack(offset, size, member.mode))

    def _read_all(self, offset: int, length: int) -> bytes:
        if len(data := self._tar.read(offset, length)) < length:
            raise FormatError("the archive ends inside a file")
        return data


def _headers_in(window: bytes, path: bytes) -> list[int]:
    return [start for start in range(0, len(window), BLOCK_BYTES) if window.startswith(path + b"\0", start)]
