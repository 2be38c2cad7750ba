"""The contracts of a way to read a running server's files. The session and the lanes know no more of it than this.

Paths are relative to the data directory. Any file may change or go at any time, which is no error.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from bbpipe.pipeline.context import Context
from bbpipe.pipeline.reads import Piece, Unreadable
from bbpipe.pipeline.sharing import Mailbox
from bbpipe.stages.comparing.audit import DifferingPage
from bbpipe.stages.sources.live.session import Session

MAX_WHOLE_FILE_BYTES, GROWTH_BYTES = 3 << 20, 1 << 20


class WholeFile(Piece, frozen=True, gc=False):
    """A small file that must be read as it is at one moment. `length` is its listed size plus `GROWTH_BYTES`."""


class KnownPages(NamedTuple):
    """Pages of one file, and the hashes that an earlier backup has for them."""

    path: bytes
    blocks: range
    hashes: bytes


@dataclass
class Compared:
    read_pages: int = 0
    """How many of the first pages could be read."""
    differing: list[DifferingPage] = field(default_factory=list)
    """Those among them that have another hash, in their order."""
    received_bytes: int = 0


class FileReader(ABC):
    """Reads the content of files, for one stage."""

    joins_runs: ClassVar[bool] = False
    """Whether `stream` takes pieces that have `runs`."""
    spared_bytes = 0
    """How many of the bytes given did not have to come from the server. The caller subtracts those that it counts."""

    @abstractmethod
    def read(self, path: bytes, offset: int = 0, length: int = -1) -> bytes | None:
        """A small file or a part of one, as it is now. None if it is gone. A stream may be under way."""

    @abstractmethod
    def stream(self, pieces: Iterator[Piece], *, checks_pages: bool) -> Iterator[memoryview | Unreadable]:
        """Every byte of every piece, in order, read well ahead. A view is writable, and lasts until the next.

        `checks_pages` says that the caller checks each page of a relation against its checksum.
        """

    @abstractmethod
    def compare(self, wanted: Iterator[KnownPages], seed: int) -> Iterator[Compared]:
        """One result for each, in order, read well ahead."""

    def takes_more(self) -> bool:
        """False while further work is better left to the other lanes."""
        return True

    def close(self) -> None:  # noqa: B027
        """All has been read."""


class ClusterFiles(ABC):
    """The planner makes it. `lane_reader` is called in each lane's process, and all else in the session's."""

    name: bytes
    """What messages call the data directory."""
    follows_links: ClassVar[bool] = False
    """Whether a link shows as what it leads to. `links_among` then tells. A tablespace's link shows as a link."""
    are_read_by_server: ClassVar[bool] = False
    requests: Mailbox[Any] | None = None
    """Where lanes ask the session for something, if they ever do. The session then calls `serve`."""

    @abstractmethod
    def open(self, session: Session, context: Context) -> FileReader:
        """Give the session's own reader. Raise RunError unless these are the files of the session's server."""

    @abstractmethod
    def lane_reader(self, lane: int, context: Context) -> FileReader:
        """Give the reader for a lane. Lanes count from 0."""

    @abstractmethod
    def tablespaces(self) -> dict[int, bytes]:
        """The location of each tablespace that is a link. One that is a real directory is part of the main archive."""

    @abstractmethod
    def is_location(self, folder: bytes, locations: Collection[bytes], version_folder: bytes) -> bool:
        """Whether that folder of the data directory is also one of these locations of tablespaces."""

    @abstractmethod
    def names_in(self, folder: bytes) -> list[bytes]:
        """The names in that folder, or none if it is gone."""

    @abstractmethod
    def statuses(self, paths: Iterable[bytes], *, follow: bool = False) -> Iterator[os.stat_result | None]:
        """Each file's status, or None if it is gone. For a link, `follow` gives that of its destination."""

    def status(self, path: bytes) -> os.stat_result | None:
        """The status of the file, or of what it leads to."""
        return next(self.statuses([path], follow=True))

    def links_among(self, folder: bytes, names: Sequence[bytes]) -> Collection[bytes]:
        """Those of a folder's names that are links, though their statuses do not show it. A first call can be slow."""
        return ()

    def serve(self) -> None:  # noqa: B027
        """Answer the `requests` that are waiting."""
