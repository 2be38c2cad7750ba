"""Gives a sink the members of one tar archive, or of a run of whole members in one."""

from collections.abc import Callable
from typing import Protocol

from bbpipe.pgformats.archives import Entry
from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.frames import Compression
from bbpipe.pgformats.tar import Body, Kind, TarDecoder, TarMember


class TakesFiles(Protocol):
    """Takes directories and links through `add`, and one file at a time: `open`, its bytes, `close`."""

    def add(self, entry: Entry) -> None: ...

    def open(self, entry: Entry) -> None: ...

    def write(self, pieces: list[memoryview]) -> None: ...

    def close(self) -> None: ...


class Unpacker:
    """Raises FormatError. `count` hears of the bytes of the files."""

    def __init__(
        self,
        archive: int,
        compression: Compression | None,
        sink: TakesFiles,
        count: Callable[[int], None],
        *,
        span: bool = False,
        on_damage: Callable[[FormatError], None] | None = None,
    ) -> None:
        self._archive = archive
        self._sink = sink
        self._count = count
        self._tar = TarDecoder(on_damage)
        self._decompressor = None
        if compression:
            from bbpipe.pgformats.compression import Decompressor

            self._decompressor = Decompressor(compression, span=span)

    def feed(self, pieces: list[memoryview]) -> None:
        if not self._decompressor:
            self._feed_tar(pieces)
            return
        for piece in pieces:
            for output in self._decompressor.feed(piece):
                self._feed_tar([memoryview(output)])

    def finish(self) -> None:
        self._tar.finish()
        if self._decompressor:
            self._decompressor.finish()

    def _feed_tar(self, pieces: list[memoryview]) -> None:
        sink = self._sink
        for event in self._tar.feed(pieces):
            if type(event) is Body:
                sink.write(event.pieces)
                self._count(event.size)
            elif type(event) is TarMember:
                entry = Entry(
                    self._archive,
                    event.kind,
                    event.path,
                    event.size,
                    event.mode,
                    event.link_target,
                    event.header,
                )
                if event.kind is Kind.FILE:
                    sink.open(entry)
                else:
                    sink.add(entry)
            else:
                sink.close()
