"""Collects a few facts and small files from an archive, without restoring anything."""

import re

from bbpipe.pgformats.archives import Entry
from bbpipe.pgformats.control import CONTROL_PATH
from bbpipe.pgformats.label import LABEL_PATH, MAX_MAP_BYTES, TABLESPACE_MAP_PATH
from bbpipe.pgformats.tar import Kind
from bbpipe.pipeline.reads import Piece

_SEGMENT_PATH = re.compile(rb"pg_wal/[0-9A-F]{24}")
_SYSTEM_ID_AT, _SYSTEM_ID_END = 24, 32
"""Where the system identifier lies in the header of a WAL segment's first page."""


class Peek:
    """A sink that notes an archive's paths, and keeps the files that describe the backup and the `wanted` piece."""

    def __init__(self, wanted: Piece | None = None) -> None:
        self.files: dict[bytes, bytes] = {}
        self.links: dict[int, bytes] = {}
        """Where each tablespace's link leads, by OID."""
        self.file_mode = 0o600
        self.paths: list[bytes] = []
        self.wal_system_id: int | None = None
        self._wanted = wanted
        self._piece: Piece | None = None
        self._kept = bytearray()
        self._offset = 0

    def add(self, entry: Entry) -> None:
        if entry.kind is Kind.LINK and (link := re.fullmatch(rb"pg_tblspc/(\d{1,10})", entry.path)):
            self.links[int(link[1])] = entry.link_target

    def open(self, entry: Entry) -> None:
        self.paths.append(path := entry.manifest_path)
        self._piece, self._kept, self._offset = None, bytearray(), 0
        if path in (LABEL_PATH, TABLESPACE_MAP_PATH, CONTROL_PATH) and entry.size <= MAX_MAP_BYTES:
            self._piece, self.file_mode = Piece(path, 0, entry.size), entry.mode
        elif self._wanted and path == self._wanted.name:
            self._piece = self._wanted
        elif _SEGMENT_PATH.fullmatch(path):
            self._piece = Piece(path, 0, _SYSTEM_ID_END)

    def write(self, pieces: list[memoryview]) -> None:
        if not (wanted := self._piece):
            return
        for view in pieces:
            first = max(0, wanted.offset - self._offset)
            self._kept += view[first : first + wanted.length - len(self._kept)]
            self._offset += len(view)
        if not wanted.offset and len(self._kept) >= _SYSTEM_ID_END and _SEGMENT_PATH.fullmatch(wanted.name):
            self.wal_system_id = int.from_bytes(self._kept[_SYSTEM_ID_AT:_SYSTEM_ID_END], "little") or None

    def close(self) -> None:
        if self._piece:
            self.files[self._piece.name] = bytes(self._kept)
