"""A manifest held for look-up, with shared marks for the files that have been seen."""

from collections.abc import Iterator

from bbpipe.pgformats.archives import is_listed
from bbpipe.pgformats.checksums import DIGEST_BYTES
from bbpipe.pgformats.manifest import ManifestDecoder, ManifestFile, ManifestSummary
from bbpipe.pipeline.memory import anonymous_shared_memory
from bbpipe.pipeline.path_map import PathMap
from bbpipe.repository.stored_file import StoredFile

RANGES_PREFIX = b"pg_wal/bbpipe-ranges-1:"
"""Earlier releases kept a table of ranges in the names of entries with this prefix. Nothing reads it."""
_ALGORITHMS = list(DIGEST_BYTES)
_SIZE_STARTS = [1 + count for count in DIGEST_BYTES.values()]
"""A file is packed as its algorithm's number, its digest, and as many bytes as its size needs."""


class Listing:
    """The files of a manifest, by path. The constructor raises FormatError if the manifest is damaged.

    Make it before the fork, so that all processes share the marks that `see` sets.
    """

    def __init__(self, manifest: StoredFile) -> None:
        decoder = ManifestDecoder()
        self._packed = PathMap()
        self.has_ranges = self.lacks_checksums = False
        for chunk in manifest.whole_in_chunks():
            for file in decoder.feed(chunk):
                if is_listed(file.path):
                    self._packed.put(file.path, _pack(file))
                    self.lacks_checksums |= not file.digest
                elif file.path.startswith(RANGES_PREFIX):
                    self.has_ranges = True
        self.summary = decoder.finish()
        self.count = len(self._packed)
        self._seen = anonymous_shared_memory(self.count)

    def __contains__(self, path: object) -> bool:
        return path in self._packed

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._packed)

    def number(self, path: bytes) -> int:
        """The file's own number, which is below `count`."""
        return self._packed.number(path)

    def get(self, path: bytes) -> ManifestFile | None:
        if (packed := self._packed.get(path)) is None:
            return None
        size_start = _SIZE_STARTS[packed[0]]
        return ManifestFile(path, int.from_bytes(packed[size_start:]), _ALGORITHMS[packed[0]], packed[1:size_start])

    def sizes(self, first: bytes | None = None) -> Iterator[tuple[bytes, int]]:
        """Each file's path and size, in the manifest's order, from `first` on."""
        pairs = self._packed.pairs(first)
        return ((path, int.from_bytes(packed[_SIZE_STARTS[packed[0]] :])) for path, packed in pairs)

    def see(self, path: bytes) -> bool:
        """Mark the file as seen. Return False if it had been seen before."""
        number = self._packed.number(path)
        is_new = not self._seen[number]
        self._seen[number] = 1
        return is_new

    def unseen(self) -> Iterator[bytes]:
        if 0 in self._seen:
            yield from (path for path in self._packed if not self._seen[self.number(path)])


def read_summary(manifest: StoredFile) -> ManifestSummary:
    """Read the whole manifest, and keep none of its files. This raises FormatError if it is damaged."""
    decoder = ManifestDecoder()
    for chunk in manifest.whole_in_chunks():
        decoder.feed(chunk)
    return decoder.finish()


def _pack(file: ManifestFile) -> bytes:
    size = file.size.to_bytes((file.size.bit_length() + 7) // 8)
    return b"%c%b%b" % (_ALGORITHMS.index(file.algorithm), file.digest, size)
