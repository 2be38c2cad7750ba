"""The checksums and the manifest of what a chain adds up to."""

from collections.abc import Collection, Iterator, Sequence

import msgspec

from bbpipe.pgformats.archives import Entry, is_listed
from bbpipe.pgformats.checksums import DIGEST_BYTES, Algorithm, crc32c_share, digest_of, joined_shares
from bbpipe.pgformats.label import LABEL_PATH, without_incremental_lines
from bbpipe.pgformats.manifest import ManifestEncoder, ManifestFile, ManifestRewriter
from bbpipe.pgformats.relations import is_incremental, whole_path
from bbpipe.pipeline.memory import SharedLock, anonymous_shared_memory
from bbpipe.repository.listing import Listing
from bbpipe.repository.stored_file import StoredFile
from bbpipe.stages.sources.stored.chain.combination import NO_BASE, Combination


class Result:
    """It is made before the fork, and each reader adds the checksums of the files that it has changed.

    `listings` has the manifest of each backup that gives a file. Files in `left_out` are not part of the result. With
    `sums_all`, as for a new backup, every file gets a checksum of that `algorithm`.
    """

    def __init__(
        self,
        combination: Combination,
        listings: Sequence[Listing | None],
        label: bytes,
        *,
        left_out: Collection[bytes],
        algorithm: Algorithm,
        sums_all: bool,
    ) -> None:
        self.label = without_incremental_lines(label) if combination.newest else label
        self.left_out = left_out
        self.algorithm = algorithm
        self._combination = combination
        self._listings = listings
        self._sums_all = sums_all
        count, self._digest_bytes = combination.bases.numbering.count, DIGEST_BYTES[algorithm]
        self._lock = SharedLock()
        self._summed_bytes = anonymous_shared_memory(8 * count + 8).cast("q")
        self._digests = anonymous_shared_memory(self._digest_bytes * count)
        self._is_summed = anonymous_shared_memory(count)

    def lacks_checksum(self, backup: int, path: bytes) -> bool:
        """Whether a file that stays as that backup has it needs a checksum all the same."""
        if not (self._sums_all and is_listed(path)):
            return False
        listed = listing.get(path) if (listing := self._listings[backup]) else None
        return not listed or listed.algorithm != self.algorithm

    def add(self, number: int, entry: Entry, digest: bytes) -> None:
        """Take the checksum of the file with this number, or of a part of it. Parts must have a CRC32C."""
        part, at = entry.part or range(entry.size), slice(number * len(digest), (number + 1) * len(digest))
        share = crc32c_share(digest, entry.size - part.stop) if digest and entry.part else digest
        with self._lock:
            self._digests[at] = joined_shares(bytes(self._digests[at]), share)
            self._summed_bytes[number] += len(part)
            self._is_summed[number] = self._summed_bytes[number] == entry.size

    def manifest(self, stored: StoredFile) -> Iterator[bytes]:
        """The newest manifest, as it is for the result. A changed file that was not all given has no checksum."""
        listing = self._listings[-1]
        assert listing
        encoder = ManifestEncoder(listing.summary.system_id)
        return ManifestRewriter(encoder, lambda file: self._listed(listing, file)).pieces(stored.whole_in_chunks())

    def _listed(self, listing: Listing, file: ManifestFile) -> ManifestFile | None:
        if file.path in self.left_out or not is_listed(file.path):
            return None
        number, path = listing.number(file.path), whole_path(file.path)
        if self._combination.newest and path == LABEL_PATH:
            algorithm = self.algorithm if self._sums_all else file.algorithm
            return ManifestFile(path, len(self.label), algorithm, digest_of(algorithm, self.label), file.modified)
        if self._is_summed[number]:
            digest = bytes(self._digests[number * self._digest_bytes :][: self._digest_bytes])
            return ManifestFile(path, self._summed_bytes[number], self.algorithm, digest, file.modified)
        if not is_incremental(file.path):
            return file
        if (backup := self._combination.bases.backup_with(number)) == NO_BASE:
            return ManifestFile(path, 0, "none", b"", file.modified)
        base = base_listing.get(path) if (base_listing := self._listings[backup]) else None
        layout = self._combination.layout(number, path)
        if base and not layout.changes(base.size):
            return msgspec.structs.replace(base, modified=file.modified)
        return ManifestFile(path, layout.size, "none", b"", file.modified)
