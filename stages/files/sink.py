"""The contract between every source and every target.

A source calls a `FileSink` in its own process. Filters check or change the files and pass them on, and the last
sink puts them into a ring. A sink keeps no view that it was given: it copies or drops the bytes before it returns.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container

import msgspec

from bbpipe.pgformats.tar import Kind
from bbpipe.pipeline.context import Context
from bbpipe.stages.facts import Durable

MAIN = 0
"""The archive of the data directory. That of a tablespace is its OID."""
WAL = -1
"""The archive of streamed WAL, with paths relative to pg_wal."""
MANIFEST = -2
"""The archive that holds only `MANIFEST_NAME`. It comes after the data."""

STORED = -3
"""The archive of whole tar files, as the server compressed them."""

MANIFEST_NAME = b"backup_manifest"
UNFINISHED = b".unfinished"
"""Ends the name of each file that gets its real name at the commit."""
JOURNAL_NAME = b"bbpipe.journal"
UNKNOWN_SIZE = -1
_ZEROS_BYTES = 1 << 20


class Entry(msgspec.Struct, gc=False):
    """A file, directory or link."""

    archive: int
    kind: Kind
    path: bytes
    """Relative to the archive, and clean (see `pgformats.tar.clean_path`)."""
    size: int
    """The final size, or `UNKNOWN_SIZE`."""
    mode: int
    link_target: bytes = b""
    header: bytes = b""
    """The tar header that it came with, if any."""
    modified_seconds: float | None = None
    """For one that came with no header."""
    digest: bytes = b""
    """Whoever checksums a file sets this before closing it."""
    keep_bytes: int | None = None
    """Makes this a patch: the file exists, and keeps that many bytes. The rest, up to `size`, is zeros."""

    @property
    def manifest_path(self) -> bytes:
        if self.archive > MAIN:
            return b"pg_tblspc/%d/%b" % (self.archive, self.path)
        return b"pg_wal/" + self.path if self.archive == WAL else self.path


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


def archive_of(manifest_path: bytes, tablespaces: Container[int]) -> int:
    """The archive that holds a file, given the tablespaces that have one of their own."""
    oid = manifest_path.split(b"/")[1] if manifest_path.startswith(b"pg_tblspc/") else b""
    return int(oid) if oid.isdigit() and int(oid) in tablespaces else MAIN


def archive_name(archive: int) -> bytes:
    """As pg_basebackup names it, before compression."""
    return {MAIN: b"base.tar", WAL: b"pg_wal.tar"}.get(archive, b"%d.tar" % archive)
