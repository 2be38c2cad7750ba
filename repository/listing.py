"""A manifest held for look-up, with shared marks for the files that have been seen."""

import struct
from collections.abc import Iterator

from bbpipe.pgformats.archives import is_listed
from bbpipe.pgformats.checksums import DIGEST_BYTES
from bbpipe.pgformats.manifest import ManifestDecoder, ManifestFile
from bbpipe.pipeline.memory import anonymous_shared_memory
from bbpipe.repository.stored_file import StoredFile

_FIXED = struct.Struct("<IQB")
_ALGORITHMS = list(DIGEST_BYTES)


class Listing:
    """The files of a manifest, by path. The constructor raises FormatError if the manifest is damaged.

    Make it before the fork, so that all processes share the marks that `see` sets.
    """

    def __init__(self, manifest: StoredFile) -> None:
        decoder = ManifestDecoder()
        self._packed: dict[bytes, bytes] = {}
        count = 0
        for chunk in manifest.chunks():
            for file in decoder.feed(chunk):
                if is_listed(file.path):
                    self._packed[file.path] = (
                        _FIXED.pack(count, file.size, _ALGORITHMS.index(file.algorithm)) + file.digest
                    )
                    count += 1
        self.summary = decoder.finish()
        self.count = count
        self._seen = anonymous_shared_memory(count)

    def __contains__(self, path: object) -> bool:
        return path in self._packed

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._packed)

    def number(self, path: bytes) -> int:
        return int(_FIXED.unpack_from(self._packed[path])[0])

    def get(self, path: bytes) -> ManifestFile | None:
        if (packed := self._packed.get(path)) is None:
            return None
        _, size, algorithm = _FIXED.unpack_from(packed)
        return ManifestFile(path, size, _ALGORITHMS[algorithm], packed[_FIXED.size :])

    def sizes(self) -> Iterator[tuple[bytes, int]]:
        return ((path, _FIXED.unpack_from(packed)[1]) for path, packed in self._packed.items())

    def see(self, path: bytes) -> bool:
        """Mark the file as seen. Return False if it had been seen before."""
        number = self.number(path)
        is_new = not self._seen[number]
        self._seen[number] = 1
        return is_new

    def unseen(self) -> Iterator[bytes]:
        if 0 in self._seen:
            yield from (path for path in self._packed if not self._seen[self.number(path)])
