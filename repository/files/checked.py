"""Reads the files of one backup, and gives only bytes that it has checked."""

from collections.abc import Iterator
from functools import partial

from xxhash import xxh3_64_digest

from bbpipe.pgformats.archives import EDITABLE, is_listed
from bbpipe.pgformats.checksums import new_checksum
from bbpipe.pgformats.errors import FormatError, shown
from bbpipe.pgformats.manifest import ManifestFile
from bbpipe.pgformats.relations import PAGE_BYTES
from bbpipe.pipeline._native import array_hashes
from bbpipe.pipeline.errors import RunError
from bbpipe.repository.backup import Backup
from bbpipe.repository.files.base import FoundFile
from bbpipe.repository.files.cache import Cache

CHUNK_BYTES = 256 << 10
_CHUNKS_PER_READ = 16
_DIGEST_BYTES = 8


class CheckedFiles:
    """Pages are checked by their hashes in the map. Damage raises FormatError. Threads may share one.

    What has no hash there is checked by the manifest, which has a checksum only for each whole file. So the first read
    of such a file reads all of it, and notes a digest of each chunk for the later ones.
    """

    def __init__(self, backup: Backup, cache: Cache[bytes], *, allows_unchecked: bool) -> None:
        self.backup = backup.decrypted
        self.stored = backup.open_files(cache)
        self._cache = cache
        self._allows_unchecked = allows_unchecked

    def find(self, path: bytes) -> FoundFile | None:
        """The map is trusted as far as the manifest is. Without it, the manifest says which files there are."""
        if self.stored.has_map():
            file = self.stored.find(path)
            # That look may have shown the map to be damaged.
            if self.stored.has_map():
                return file
        if not (self.backup.manifest and _must_match(path)):
            return self.stored.find(path)
        if not (listed := self._listed(path)):
            return None
        if not (file := self.stored.find(path)):
            raise FormatError(f"{shown(path)} is missing")
        if file.size != listed.size:
            raise FormatError(f"{shown(path)} has {file.size} bytes, but the manifest says {listed.size}")
        return file

    def read(self, file: FoundFile, start: int, stop: int) -> bytes:
        """As much of that range as lies inside the file. `start` is at a page's boundary."""
        stop = min(stop, file.size)
        if start >= stop:
            return b""
        pages = range(start // PAGE_BYTES, -(-stop // PAGE_BYTES))
        if hashes := self.stored.page_hashes(file, pages):
            data = self.stored.read(file, start, len(pages) * PAGE_BYTES)
            if array_hashes(data, len(pages), hashes.seed) != hashes.joined:
                raise self._mismatch(file, "its hashes in the map")
            return data[: stop - start]
        if not (listed := self._checksum_of(file)):
            return self.stored.read(file, start, stop - start)
        digests = self._cache.get((self, file.path), partial(self._check_whole, file, listed))
        numbers = range(start // CHUNK_BYTES, -(-stop // CHUNK_BYTES))
        chunks = self._cache.get_all(
            [(self, file.path, number) for number in numbers],
            lambda run: self._read_again(file, numbers[run.start : run.stop], digests),
        )
        return b"".join(chunks)[start % CHUNK_BYTES :][: stop - start]

    def _listed(self, path: bytes) -> ManifestFile | None:
        listing = self.stored.listing()
        return listing.get(path) if listing else None

    def _checksum_of(self, file: FoundFile) -> ManifestFile | None:
        """The file's entry in the manifest, or None if it may go unchecked."""
        if not _must_match(file.path):
            return None
        listed = self._listed(file.path)
        if listed and listed.digest:
            return listed
        if self._allows_unchecked:
            return None
        raise RunError(
            f"{self.backup.store.location} has no checksum for {shown(file.path)}, so it cannot be checked",
            "restore the backup instead",
        )

    def _check_whole(self, file: FoundFile, listed: ManifestFile) -> bytes:
        """Give the digests of the file's chunks. The first chunks are kept, since a small file is read whole."""
        checksum, digests, first_chunks = new_checksum(listed.algorithm), bytearray(), list[bytes]()
        for first in range(0, -(-file.size // CHUNK_BYTES), _CHUNKS_PER_READ):
            chunks = self._chunks(file, range(first, first + _CHUNKS_PER_READ))
            checksum.update_all(chunks)
            digests += b"".join(map(xxh3_64_digest, chunks))
            first_chunks = first_chunks or chunks
        if checksum.digest() != listed.digest:
            raise self._mismatch(file, "its checksum in the manifest")
        for number, chunk in enumerate(first_chunks):
            self._cache.put((self, file.path, number), chunk)
        return bytes(digests)

    def _read_again(self, file: FoundFile, numbers: range, digests: bytes) -> Iterator[bytes]:
        for number, chunk in zip(numbers, self._chunks(file, numbers), strict=True):
            if not digests.startswith(xxh3_64_digest(chunk), number * _DIGEST_BYTES):
                raise self._mismatch(file, "what it held when it was checked")
            yield chunk

    def _chunks(self, file: FoundFile, numbers: range) -> list[bytes]:
        data = self.stored.read(file, numbers.start * CHUNK_BYTES, len(numbers) * CHUNK_BYTES)
        return [data[start : start + CHUNK_BYTES] for start in range(0, len(data), CHUNK_BYTES)]

    def _mismatch(self, file: FoundFile, evidence: str) -> FormatError:
        # If the bytes were changed on their way here, the next read may get them right.
        self._cache.clear()
        return FormatError(f"{shown(file.path)} does not match {evidence}")


def _must_match(path: bytes) -> bool:
    """WAL is in no manifest, and has checksums of its own."""
    return is_listed(path) and path not in EDITABLE
