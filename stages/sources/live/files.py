"""The contract of a way to read a running server's files. The backup session knows no more of it than this."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Protocol

from bbpipe.pipeline.context import Context
from bbpipe.pipeline.reads import Piece, Unreadable


class Status(Protocol):
    """What a backup needs of `os.stat_result`."""

    @property
    def st_mode(self) -> int: ...

    @property
    def st_size(self) -> int: ...

    @property
    def st_mtime(self) -> float: ...


class ClusterFiles(ABC):
    """Paths are relative to the data directory. Any file may change or go at any time, which is no error."""

    path: bytes
    """Where the data directory is on the server's host."""

    @abstractmethod
    def prove(self, slot: str) -> None:
        """Raise RunError unless these are the files of the server on which that replication slot was just made."""

    @abstractmethod
    def tablespaces(self) -> dict[int, bytes]:
        """The location of each tablespace that is a link. One that is a real directory is part of the main archive."""

    @abstractmethod
    def names_in(self, folder: bytes) -> list[bytes]:
        """The names in that folder, or none if it is gone."""

    @abstractmethod
    def status(self, path: bytes, *, follow: bool = False) -> Status | None:
        """The file's status, or None if it is gone. For a link, `follow` gives that of its destination."""

    @abstractmethod
    def read(self, path: bytes, offset: int = 0, length: int = -1) -> bytes | None:
        """A small file or a part of one, as it is now. None if it is gone."""

    @abstractmethod
    def stream(self, pieces: Iterator[Piece], context: Context) -> Iterator[memoryview | Unreadable]:
        """Every byte of every piece, in order, read well ahead. A view is writable, and lasts until the next."""
