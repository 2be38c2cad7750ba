"""Adds up the parts of the files that several readers share."""

from collections.abc import Iterable

from bbpipe.pgformats.archives import Entry
from bbpipe.pipeline.memory import SharedLock, anonymous_shared_memory


class PartTally:
    """Knows how many bytes of each of these files have come, and the XOR of their shares. Make it before the fork."""

    def __init__(self, paths: Iterable[bytes]) -> None:
        self._numbers = {path: number for number, path in enumerate(dict.fromkeys(paths))}
        self._lock = SharedLock()
        self._bytes = anonymous_shared_memory(8 * len(self._numbers) + 8).cast("q")
        self._shares = anonymous_shared_memory(4 * len(self._numbers) + 4).cast("I")

    def add(self, entry: Entry, share: bytes = b"") -> bytes | None:
        """Count the entry's part. If it was the last to come, return all the shares of the file's CRC32C, joined."""
        assert entry.part
        number = self._numbers[entry.manifest_path]
        with self._lock:
            self._bytes[number] += len(entry.part)
            self._shares[number] ^= int.from_bytes(share)
            return self._shares[number].to_bytes(4) if self._bytes[number] == entry.size else None
