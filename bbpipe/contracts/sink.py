"""The contract between every source and every target.

A source calls a `FileSink` in its own process. Filters check or change the files and pass them on, and the last
sink puts them into a ring. A sink keeps no view that it was given: it copies or drops the bytes before it returns.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable

from bbpipe.contracts.directives import Milestone, Turn
from bbpipe.contracts.facts import Delivered
from bbpipe.contracts.news import News
from bbpipe.pgformats.archives import Entry
from bbpipe.pgformats.checksums import Checksum, Crc32c
from bbpipe.pgformats.tar import Kind
from bbpipe.pipeline.context import Context

_ZEROS_BYTES = 1 << 20


class FileSink(ABC):
    """Takes one file at a time: `open`, its bytes, `close`."""

    @abstractmethod
    def add(self, entry: Entry) -> None:
        """Take a directory or a link."""

    @abstractmethod
    def open(self, entry: Entry) -> None: ...

    @abstractmethod
    def write(self, pieces: list[memoryview]) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def milestone(self, milestone: Milestone) -> None:
        """Ask the target to post `Delivered` or `Durable` for the milestone, once it has all that came before."""

    @abstractmethod
    def flush(self) -> None:
        """Return when the target has written all that came before. Only for a target that unpacks, between files."""

    def seek(self, offset: int) -> None:
        """Move to that offset, a page boundary, in the open file. Only for a patch, in a target that unpacks."""
        raise NotImplementedError

    def remove(self, entry: Entry) -> None:
        """Remove a file or an empty directory that the target has from before, if it is there."""
        raise NotImplementedError

    def cut(self, entry: Entry) -> None:
        """Shorten a file that the target has from before to the entry's size, ahead of a patch to it."""
        raise NotImplementedError

    def turn(self, turn: Turn) -> None:  # noqa: B027
        """Begin or end a turn, between files. Only for a target that puts several lanes' files into one archive."""

    def tell(self, news: News) -> None:  # noqa: B027
        """Take news about the files. A filter passes it on."""

    def pause(self) -> None:  # noqa: B027
        """The source has nothing for now, so pass on what can be."""

    def finish(self) -> None:  # noqa: B027
        """All files have come. A source that fails does not call this."""


class Filter(FileSink):
    """Passes everything on. A filter overrides what it needs to, and takes its settings as keyword arguments."""

    def __init__(self, onward: FileSink, context: Context) -> None:
        self.onward = onward
        self.context = context
        # These come for each file. Where a filter would only pass one on, the caller goes straight to the next sink.
        for name in ("open", "write", "close"):
            if getattr(type(self), name) is getattr(Filter, name):
                setattr(self, name, getattr(onward, name))

    def add(self, entry: Entry) -> None:
        self.onward.add(entry)

    def open(self, entry: Entry) -> None:
        self.onward.open(entry)

    def write(self, pieces: list[memoryview]) -> None:
        self.onward.write(pieces)

    def close(self) -> None:
        self.onward.close()

    def milestone(self, milestone: Milestone) -> None:
        self.onward.milestone(milestone)

    def flush(self) -> None:
        self.onward.flush()

    def seek(self, offset: int) -> None:
        self.onward.seek(offset)

    def remove(self, entry: Entry) -> None:
        self.onward.remove(entry)

    def cut(self, entry: Entry) -> None:
        self.onward.cut(entry)

    def turn(self, turn: Turn) -> None:
        self.onward.turn(turn)

    def tell(self, news: News) -> None:
        self.onward.tell(news)

    def pause(self) -> None:
        self.onward.pause()

    def finish(self) -> None:
        self.onward.finish()


class Select(Filter):
    """Passes on only the entries that are `wanted`."""

    def __init__(self, onward: FileSink, context: Context, *, wanted: Callable[[Entry], bool]) -> None:
        super().__init__(onward, context)
        self._wanted = wanted
        self._is_passing = False

    def add(self, entry: Entry) -> None:
        if self._wanted(entry):
            self.onward.add(entry)

    def open(self, entry: Entry) -> None:
        self._is_passing = self._wanted(entry)
        if self._is_passing:
            self.onward.open(entry)

    def write(self, pieces: list[memoryview]) -> None:
        if self._is_passing:
            self.onward.write(pieces)

    def seek(self, offset: int) -> None:
        if self._is_passing:
            self.onward.seek(offset)

    def close(self) -> None:
        if self._is_passing:
            self.onward.close()


class Discard(FileSink):
    """Drops everything, for a target that keeps nothing."""

    def __init__(self, context: Context) -> None:
        self._context = context

    def add(self, entry: Entry) -> None:
        pass

    def open(self, entry: Entry) -> None:
        pass

    def write(self, pieces: list[memoryview]) -> None:
        pass

    def close(self) -> None:
        pass

    def seek(self, offset: int) -> None:
        pass

    def remove(self, entry: Entry) -> None:
        pass

    def cut(self, entry: Entry) -> None:
        pass

    def flush(self) -> None:
        pass

    def milestone(self, milestone: Milestone) -> None:
        self._context.post(Delivered(milestone.stage, milestone.token))


class PiecesToSum(list[memoryview]):
    """Pieces whose sender wants their CRC32C. A sink may compute that as it copies them, which saves a pass."""

    __slots__ = ("crc_after", "crc_before")
    crc_before: int
    crc_after: int | None


def write_summed(sink: FileSink, pieces: list[memoryview], checksum: Checksum) -> None:
    """Give a sink the pieces, and add them to the checksum. For a small file, doing each by itself is quicker."""
    if type(checksum) is not Crc32c:
        checksum.update_all(pieces)
        sink.write(pieces)
        return
    offer = PiecesToSum(pieces)
    offer.crc_before, offer.crc_after = checksum.value, None
    sink.write(offer)
    if offer.crc_after is None:
        checksum.update_all(pieces)
    else:
        checksum.value = offer.crc_after


def put_file(sink: FileSink, archive: int, path: bytes, content: bytes, mode: int) -> None:
    """Give a sink a small file whole."""
    sink.open(Entry(archive, Kind.FILE, path, len(content), mode))
    sink.write([memoryview(content)])
    sink.close()


def write_zeros(sink: FileSink, count: int) -> None:
    zeros = memoryview(bytes(min(count, _ZEROS_BYTES)))
    for done in range(0, count, _ZEROS_BYTES):
        sink.write([zeros[: count - done]])
