"""Unpacks one tar archive, or a span of whole members from one, into a sink."""

from collections.abc import Callable
from typing import Protocol

from bbpipe.formats.frames import Compression
from bbpipe.formats.map.blocks import MEMBER_PATH
from bbpipe.pgformats.archives import Entry
from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.tar import Body, Kind, TarDecoder, TarMember


class TakesFiles(Protocol):
    """A sink for the members of an archive.

    Directories and links arrive through `add`. Files arrive one at a time, as `open`, any number of `write` calls, and
    `close`.
    """

    def add(self, entry: Entry) -> None: ...

    def open(self, entry: Entry) -> None: ...

    def write(self, pieces: list[memoryview]) -> None: ...

    def close(self) -> None: ...


class Unpacker:
    """Decompresses an archive if need be, and passes its members to `sink`. Bad input raises FormatError.

    The map is left out, since it is true only of the archive that it lies in.

    `count` is called with the number of bytes in each write to the sink. `span` is as for `Decompressor`, and
    `on_damage` as for `TarDecoder`.
    """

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
        self.is_in_map = False
        self._decompressor = None
        if compression:
            from bbpipe.formats.compression import Decompressor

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
            if self.is_in_map:
                self.is_in_map = type(event) is Body
            elif type(event) is Body:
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
                if event.kind is not Kind.FILE:
                    sink.add(entry)
                elif event.path == MEMBER_PATH:
                    self.is_in_map = True
                else:
                    sink.open(entry)
            else:
                sink.close()
