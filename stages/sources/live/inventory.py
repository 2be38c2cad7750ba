"""Accounts for every task of the list, and makes the manifest of what the lanes have copied."""

from collections.abc import Iterator, Sequence
from typing import Self

import msgspec

from bbpipe.contracts.sink import FileSink
from bbpipe.pgformats.archives import MANIFEST, MANIFEST_NAME, UNKNOWN_SIZE, Entry, is_listed
from bbpipe.pgformats.checksums import Algorithm, crc32c_share, joined_shares
from bbpipe.pgformats.lsn import WalRange
from bbpipe.pgformats.manifest import ManifestEncoder, ManifestFile, format_modified
from bbpipe.pgformats.tar import Kind
from bbpipe.stages.deferred.spool import give_spooled, new_spool
from bbpipe.stages.sources.live.copier import Given
from bbpipe.stages.sources.live.work import Batch, Task


class Copied(msgspec.Struct, array_like=True):
    """A lane's report that it has done some of the tasks of one batch."""

    batch: int
    tasks: int
    files: list[Given | None]
    """For a file that is divided, the digest is these parts' share of its CRC32C."""
    is_spoiled: bool

    @classmethod
    def of(cls, task: Task, files: list[Given | None], *, is_spoiled: bool) -> Self:
        if task.part and (given := files[0]) and given.digest:
            files = [Given(given.size, crc32c_share(given.digest, task.batch.files[0].size - task.part.stop))]
        return cls(task.batch.number, 1, files, is_spoiled)

    def add(self, other: "Copied") -> None:
        """Take in further parts of the same file."""
        [mine], [theirs] = self.files, other.files
        self.tasks += other.tasks
        self.is_spoiled |= other.is_spoiled
        if mine or theirs:
            assert mine, "the lanes agree on whether a file has gone"
            assert theirs, "the lanes agree on whether a file has gone"
            self.files = [Given(mine.size + theirs.size, joined_shares(mine.digest, theirs.digest))]


class Inventory:
    """Takes the lanes' reports in any order, and writes the manifest in that of the list, as the archives have it."""

    def __init__(self, batches: Iterator[Batch], encoder: ManifestEncoder, algorithm: Algorithm) -> None:
        self._batches = batches
        self._encoder = encoder
        self._algorithm = algorithm
        self._manifest = new_spool()
        self._awaited = next(batches, None)
        self._early: dict[int, Copied] = {}

    @property
    def is_complete(self) -> bool:
        return self._awaited is None

    def take(self, copied: Copied) -> None:
        if known := self._early.get(copied.batch):
            known.add(copied)
        else:
            self._early[copied.batch] = copied
        while (batch := self._awaited) and (known := self._early.get(batch.number)) and known.tasks == batch.tasks:
            self.enter_batch(batch, self._early.pop(batch.number).files)
            self._awaited = next(self._batches, None)

    def enter_batch(self, batch: Batch, files: list[Given | None]) -> None:
        for listed, given in zip(batch.files, files, strict=True):
            if given:
                assert batch.tasks == 1 or given.size == listed.size
                self.enter(listed.stored_entry(), given)

    def enter(self, entry: Entry, given: Given) -> None:
        if is_listed(path := entry.manifest_path):
            modified = format_modified(entry.modified_seconds or 0)
            file = ManifestFile(path, given.size, self._algorithm, given.digest, modified)
            self._manifest.write(self._encoder.add(file))

    def give_manifest(self, sink: FileSink, wal_ranges: Sequence[WalRange], mode: int) -> None:
        self._manifest.write(self._encoder.finish(wal_ranges))
        give_spooled(sink, Entry(MANIFEST, Kind.FILE, MANIFEST_NAME, UNKNOWN_SIZE, mode), self._manifest)
