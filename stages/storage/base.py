"""What every store offers."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import ClassVar, Literal

import msgspec

from bbpipe.pipeline.context import Context
from bbpipe.pipeline.engines import EngineChoice
from bbpipe.pipeline.errors import RunError

S3_SCHEME = "s3://"
ARCHIVE_NAME = re.compile(rb"(base|pg_wal|\d+)\.tar(\.\w+){0,2}")
"""Finished or not, and any of its numbered objects."""


class S3Settings(msgspec.Struct, frozen=True, kw_only=True):
    endpoint: str | None
    region: str | None
    encryption: str | None
    kms_key: str | None
    max_parts: int
    max_object_size: int
    timeout_seconds: float
    retry_seconds: float


class ReadSettings(msgspec.Struct, frozen=True, kw_only=True):
    engine: EngineChoice
    direct: Literal["auto", "on", "off"]
    read_bytes: int
    memory_bytes: int
    queue_depth: int
    threads: int | None = None
    """For the thread engine, if not one for each read in flight."""
    is_live: bool = False
    """The files are a server's, so whatever of them is in the page cache is to stay there."""


class Item(msgspec.Struct, frozen=True):
    size: int
    modified_seconds: float
    is_archived: bool = False
    """It is in a storage class, such as Glacier, from which it must be brought back before it can be read."""


class Piece(msgspec.Struct, frozen=True, gc=False):
    """A range of one file or object."""

    name: bytes
    offset: int
    length: int
    runs: Sequence[tuple[int, int]] = ()
    """For a local file: the aligned offsets and lengths of scattered parts, which come as one view instead.

    Whatever of them lies past the end of the file is zeros.
    """


class Unreadable(msgspec.Struct, frozen=True):
    """Stands for that many bytes."""

    length: int
    cause: str
    number: int
    """The errno, or 0 if the file has ended."""

    def __len__(self) -> int:
        return self.length


class AbsentError(RunError):
    """The file or folder is not there, or not any more."""


class ClosedError(RunError):
    """It is there, but the store will not give it: it is archived, or this user may not read it."""


class Store(ABC):
    """A folder, or a prefix in a bucket. Names are relative to it. Its methods raise RunError.

    `items`, `folders` and `read` may be called from many threads at once. They raise AbsentError or ClosedError for
    trouble that is confined to one file or folder, and neither for trouble with the store as a whole.
    """

    location: str
    is_link = False
    """It came from `linked_folders`."""
    claim_name: ClassVar[bytes]
    parallel_requests: ClassVar[int] = 1
    """How many small requests are worth having in flight at once."""

    @abstractmethod
    def items(self) -> dict[bytes, Item]:
        """The files directly in it."""

    @abstractmethod
    def folders(self) -> list["Store"]: ...

    @abstractmethod
    def parent(self) -> "Store": ...

    @abstractmethod
    def read(self, piece: Piece) -> bytes:
        """For small reads."""

    @abstractmethod
    def touch(self, name: bytes) -> None:
        """Make an empty file, durably."""

    @abstractmethod
    def remove(self, names: Sequence[bytes]) -> None:
        """Remove these files, durably and in this order. One that is already gone is no error."""

    @abstractmethod
    def stream(
        self, pieces: Iterator[Piece], settings: ReadSettings, context: Context
    ) -> Iterator[memoryview | Unreadable]:
        """Every byte of every piece, in order, read well ahead. A view lasts until the next is asked for."""

    def exists(self) -> bool:
        return True

    def has_one_host(self) -> bool:
        """Whether it is certain that no other host can be writing there."""
        return False

    def locked(self) -> AbstractContextManager[object]:
        """Keeps other runs from claiming or clearing it meanwhile, where the store has locks."""
        return nullcontext()

    def remove_if_empty(self) -> None:  # noqa: B027
        pass

    def abort_uploads(self) -> None:  # noqa: B027
        """Those of archives directly in it."""

    def linked_folders(self) -> list["Store"]:
        """The links directly in it that lead to folders. `folders` leaves them out."""
        return []

    def folders_with_uploads(self) -> list["Store"]:
        return []


class StoredFile(msgspec.Struct, frozen=True):
    """A file, or the numbered objects that make one up."""

    store: Store
    parts: tuple[Piece, ...]

    @property
    def name(self) -> bytes:
        return self.parts[0].name

    @property
    def size(self) -> int:
        return sum(part.length for part in self.parts)

    def pieces(self, offset: int, length: int) -> list[Piece]:
        pieces = []
        for part in self.parts:
            if (count := min(length, part.length - offset)) > 0:
                pieces.append(Piece(part.name, offset, count))
                length -= count
            offset = max(0, offset - part.length)
        return pieces

    def read(self, offset: int, length: int) -> bytes:
        return b"".join(map(self.store.read, self.pieces(offset, length)))

    def tail(self, length: int) -> bytes:
        return self.read(max(0, self.size - length), length)

    def chunks(self) -> Iterator[bytes]:
        """All of it, in reads that start small for the sake of a caller who stops early."""
        offset, length = 0, 64 << 10
        while offset < self.size:
            yield self.read(offset, length)
            offset, length = offset + length, min(2 * length, 4 << 20)


def part_name(name: bytes, number: int) -> bytes:
    """The first object has the file's own name, so that one which never rolls over is a standard archive."""
    return b"%b.%06d" % (name, number) if number else name
