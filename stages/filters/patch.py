"""Applies an incremental file, as it streams by, to the whole file that a target already has."""

from collections.abc import Callable

from msgspec.structs import replace

from bbpipe.contracts.sink import FileSink
from bbpipe.pgformats.archives import Entry
from bbpipe.pgformats.incremental import Blocks, IncrementalDecoder, IncrementalHeader
from bbpipe.pgformats.relations import PAGE_BYTES, whole_path


class Patch:
    """Turns one incremental file into seeks and writes. A damaged one raises FormatError.

    `begin` gets the file's header, and says how many bytes the old file keeps, or None to leave it as it is.
    """

    def __init__(self, entry: Entry, sink: FileSink, begin: Callable[[IncrementalHeader], int | None]) -> None:
        self._entry = entry
        self._sink = sink
        self._begin = begin
        self._decoder = IncrementalDecoder(entry.size)
        self._offset = 0
        self.size: int | None = None
        """The file's new size, once the sink has it open."""

    def write(self, pieces: list[memoryview]) -> None:
        for piece in pieces:
            for event in self._decoder.feed(piece):
                if not isinstance(event, Blocks):
                    self._open(event)
                elif self.size is not None:
                    if event.offset != self._offset:
                        self._sink.seek(event.offset)
                    self._sink.write([event.view])
                    self._offset = event.offset + len(event.view)

    def close(self) -> None:
        if self.size is not None:
            self._sink.close()

    def _open(self, header: IncrementalHeader) -> None:
        if (keep_bytes := self._begin(header)) is not None:
            self.size = header.result_blocks * PAGE_BYTES
            self._sink.open(replace(as_whole_file(self._entry), size=self.size, keep_bytes=keep_bytes))


def as_whole_file(entry: Entry) -> Entry:
    """The entry of an incremental file, under the name of the file that it patches."""
    archive_prefix = entry.manifest_path.removesuffix(entry.path)
    return replace(entry, path=whole_path(entry.manifest_path).removeprefix(archive_prefix))
