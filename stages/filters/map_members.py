"""The filter that notes a tar backup's members for its map, and hashes their pages."""

from bbpipe.contracts.directives import Turn, TurnBegins
from bbpipe.contracts.sink import FileSink, Filter
from bbpipe.formats.map.encoder import Row
from bbpipe.formats.map.hashes import PageHasher
from bbpipe.formats.map.tables import hashed_pages
from bbpipe.pgformats.archives import MAIN, Entry
from bbpipe.pgformats.incremental import unpadded_header_bytes
from bbpipe.pgformats.relations import PAGE_BYTES, is_incremental
from bbpipe.pgformats.tar import Kind
from bbpipe.pipeline.context import Context
from bbpipe.stages.deferred.map_log import MapLog, MemberRun

STRETCH_MEMBERS, STRETCH_BYTES = 512, 64 << 10
"""A stretch goes to the log at the latest when it has this many members, or this many bytes of hashes or of headers."""

_FILE = Kind.FILE.value


class MapMembers(Filter):
    """Comes just before `Pack`, and so sees the bytes that are stored. It passes everything on."""

    def __init__(self, onward: FileSink, context: Context, *, log: MapLog, lane: int) -> None:
        super().__init__(onward, context)
        self._log = log
        self._lane = lane
        self._hasher = PageHasher(log.seed or 0)
        self._turn, self._archive = 0, MAIN
        self._run, self._detail_bytes = MemberRun(), 0
        self._is_hashed = False
        self._header_left = 0
        """How many more bytes of the open file are the header of an incremental file."""

    def add(self, entry: Entry) -> None:
        if self._enter(entry.archive):
            self._run.rows.append(Row(entry.kind.value, entry.path, 0, entry.mode, entry.link_target))
        self.onward.add(entry)

    def open(self, entry: Entry) -> None:
        self._is_hashed, self._header_left = False, 0
        self._hasher.drop_partial_page()
        archive, path, size = entry.archive, entry.path, entry.size
        if self._enter(archive):
            start = entry.part.start if entry.part else 0
            assert not start % PAGE_BYTES
            if not start:
                self._run.rows.append(Row(_FILE, path, size, entry.mode))
            self._is_hashed = self._log.seed is not None and hashed_pages(archive, path, size) > 0
            if is_incremental(entry.manifest_path):
                self._header_left = max(0, unpadded_header_bytes(size) - start)
        self.onward.open(entry)

    def write(self, pieces: list[memoryview]) -> None:
        if self._header_left:
            self._note_header(pieces)
        if self._is_hashed:
            self._hasher.update(pieces)
            if len(self._hasher.hashes) >= STRETCH_BYTES:
                self._end_stretch()
        self.onward.write(pieces)

    def turn(self, turn: Turn) -> None:
        self._end_stretch()
        if isinstance(turn, TurnBegins):
            self._turn = turn.number
        self.onward.turn(turn)

    def finish(self) -> None:
        self._end_stretch()
        self.onward.finish()

    def _enter(self, archive: int) -> bool:
        """Make room for a member of the archive, and say whether the map covers that."""
        if archive != self._archive or len(self._run.rows) >= STRETCH_MEMBERS or self._detail_bytes >= STRETCH_BYTES:
            self._end_stretch()
            self._archive = archive
        return archive >= MAIN

    def _note_header(self, pieces: list[memoryview]) -> None:
        header = b""
        for piece in pieces:
            header += piece[: self._header_left - len(header)]
        self._header_left -= len(header)
        self._detail_bytes += len(header)
        if self._run.rows:
            self._run.rows[-1].detail += header
        else:
            self._run.rest_of_detail += header

    def _end_stretch(self) -> None:
        run, hashes = self._run, self._hasher.take()
        if run.rows or run.rest_of_detail or hashes:
            self._log.add_stretch(self._lane, self._turn, self._archive, run, hashes, self.context)
            self._run, self._detail_bytes = MemberRun(), 0
