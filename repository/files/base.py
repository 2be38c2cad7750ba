"""The files of one backup, just as it stores them."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING

import msgspec

from bbpipe.pgformats.archives import MAIN
from bbpipe.repository.listing import Listing

if TYPE_CHECKING:
    from bbpipe.formats.map.reader import MappedMember
    from bbpipe.repository.backup import Backup


class FoundFile(msgspec.Struct, frozen=True):
    path: bytes
    size: int
    mode: int
    archive: int = MAIN
    offset: int = 0
    """Where its content starts in the archive's tar."""
    mapped: "MappedMember | None" = None


class PageHashes(msgspec.Struct, frozen=True):
    seed: int
    joined: bytes


class BackupFiles(ABC):
    """Paths are as a manifest gives them. Nothing that is read is checked, which `ChainReader` does.

    Damage that shows raises FormatError. Threads may share one.
    """

    map_damage: str | None = None
    """Set once the backup's map has turned out to be damaged. Files are searched for from then on."""

    def __init__(self, backup: "Backup") -> None:
        self._backup = backup
        self._listing: Listing | None = None
        self._listing_lock = threading.Lock()

    @abstractmethod
    def find(self, path: bytes, *, may_scan: bool = True) -> FoundFile | None:
        """Without `may_scan`, None also stands for a file that only a pass over its archive would find."""

    @abstractmethod
    def read(self, file: FoundFile, offset: int, length: int) -> bytes:
        """As much of that range as lies inside the file."""

    @abstractmethod
    def paths(self) -> Iterator[bytes]:
        """Those of all the files. Without a map, this takes a pass over the archives."""

    @abstractmethod
    def tablespace_links(self) -> dict[int, bytes]:
        """Where each tablespace's link leads, by OID. They may be left out if there is a tablespace map."""

    def content(self, path: bytes, most_bytes: int, *, may_scan: bool = True) -> bytes | None:
        """The start of a file, or None as for `find`."""
        file = self.find(path, may_scan=may_scan)
        return self.read(file, 0, most_bytes) if file else None

    def listing(self) -> Listing | None:
        """The manifest's files, or None without a manifest. The first call reads all of it."""
        with self._listing_lock:
            if not self._listing and (manifest := self._backup.manifest):
                self._listing = Listing(manifest)
            return self._listing

    def has_map(self) -> bool:
        return False

    def page_hashes(self, file: FoundFile, pages: range) -> PageHashes | None:
        """None unless the backup's map has a hash for each of these pages of the file."""
        return None

    def wal_system_id(self) -> int | None:
        """The system identifier in one of the backup's WAL segments, if one is found with little reading."""
        return None

    def release(self) -> None:
        """Give up the memory that only serves to make later reads quicker."""
        with self._listing_lock:
            self._listing = None
