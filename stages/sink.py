"""The contract between every source and every target.

A source calls a `FileSink` in its own process. Filters check or change the files and pass them on, and the last
sink puts them into a ring. A sink keeps no view that it was given: it copies or drops the bytes before it returns.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable

from bbpipe.pgformats.archives import Entry
from bbpipe.pgformats.tar import Kind
from bbpipe.pipeline.context import Context
from bbpipe.stages.facts import Durable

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
    def mark(self, token: int) -> None:
        """Ask for a `Durable` fact once all that came before is on stable storage."""

    def seek(self, offset: int) -> None:
        """Go on at a page boundary of a patch. Only a sink that can patch has this."""
        raise NotImplementedError

    def distrust(self) -> None:  # noqa: B027
        """The source has warned that some of its data is damaged."""

    def pause(self) -> None:  # noqa: B027
        """The source has nothing for now, so pass on what can be."""

    def finish(self) -> None:  # noqa: B027
        """All has come. A source that fails does not call this."""


SinkFactory = Callable[[Context], FileSink]
"""The planner gives a source's stage one of these, which it calls in its own process."""


class Filter(FileSink):
    """Passes everything on."""

    def __init__(self, onward: FileSink) -> None:
        self.onward = onward

    def add(self, entry: Entry) -> None:
        self.onward.add(entry)

    def open(self, entry: Entry) -> None:
        self.onward.open(entry)

    def write(self, pieces: list[memoryview]) -> None:
        self.onward.write(pieces)

    def close(self) -> None:
        self.onward.close()

    def mark(self, token: int) -> None:
        self.onward.mark(token)

    def seek(self, offset: int) -> None:
        self.onward.seek(offset)

    def distrust(self) -> None:
        self.onward.distrust()

    def pause(self) -> None:
        self.onward.pause()

    def finish(self) -> None:
        self.onward.finish()


class Select(Filter):
    """Passes on only the entries that are `wanted`."""

    def __init__(self, onward: FileSink, wanted: Callable[[Entry], bool]) -> None:
        super().__init__(onward)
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

    def close(self) -> None:
        if self._is_passing:
            self.onward.close()


class Discard(FileSink):
    """The blackhole."""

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

    def mark(self, token: int) -> None:
        self._context.post(Durable(self._context.name, token))


def put_file(sink: FileSink, archive: int, path: bytes, content: bytes, mode: int) -> None:
    """Give a sink a small file whole."""
    sink.open(Entry(archive, Kind.FILE, path, len(content), mode))
    sink.write([memoryview(content)])
    sink.close()


def write_zeros(sink: FileSink, count: int) -> None:
    zeros = memoryview(bytes(min(count, _ZEROS_BYTES)))
    for done in range(0, count, _ZEROS_BYTES):
        sink.write([zeros[: count - done]])
