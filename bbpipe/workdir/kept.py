"""The files that a directory keeps from an earlier run."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Annotated

import msgspec

from bbpipe.pgformats.checksums import DIGEST_BYTES, Algorithm
from bbpipe.pgformats.lsn import WalPoint
from bbpipe.pipeline.path_map import PathMap

_ALGORITHMS = list(DIGEST_BYTES)
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(tuple[int, int, int, bytes, int]).decode
"""A file is packed as its high water's number, its size, its algorithm's number, its digest and its level."""


class HighWater(msgspec.Struct, frozen=True, array_like=True):
    """No kept file is newer than this point, on the history whose earlier timelines ended at `forks`."""

    point: WalPoint
    forks: tuple[tuple[int, int], ...]


class KeptFile(msgspec.Struct, array_like=True, gc=False):
    path: bytes
    size: int
    algorithm: Algorithm = "none"
    digest: Annotated[bytes, msgspec.Meta(max_length=max(DIGEST_BYTES.values()))] = b""
    level: int = 0
    """For a restore, the number of the newest backup of the chain whose pages the file has."""


class KeptFiles(Mapping[bytes, KeptFile]):
    """Files by path, each with its high water. They are packed, since there may be millions.

    Files may be dropped during an iteration, but not added.
    """

    def __init__(self) -> None:
        self._packed = PathMap()
        self._waters: list[HighWater | None] = []
        self._water_numbers: dict[HighWater | None, int] = {}
        self._files_by_water = Counter[int]()
        self.size_bytes = 0
        """The size of all the files together."""

    def __len__(self) -> int:
        return len(self._packed)

    def __contains__(self, path: object) -> bool:
        return path in self._packed

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._packed)

    def __getitem__(self, path: bytes) -> KeptFile:
        return self._unpack(path, self._packed[path])[0]

    def get(self, path: bytes) -> KeptFile | None:  # type: ignore[override]
        packed = self._packed.get(path)
        return None if packed is None else self._unpack(path, packed)[0]

    def add(self, file: KeptFile, high_water: HighWater | None = None) -> None:
        """Enter the file, in the place of any other with its path."""
        if (water := self._water_numbers.get(high_water)) is None:
            water = self._water_numbers[high_water] = len(self._waters)
            self._waters.append(high_water)
        packed = _encode((water, file.size, _ALGORITHMS.index(file.algorithm), file.digest, file.level))
        if (replaced := self._packed.put(file.path, packed)) is not None:
            self._subtract(replaced)
        self._files_by_water[water] += 1
        self.size_bytes += file.size

    def drop(self, path: bytes) -> None:
        """Remove the file, if it is there."""
        if (packed := self._packed.remove(path)) is not None:
            self._subtract(packed)

    def number(self, path: bytes) -> int:
        """The file's number, as an index into a table of `numbers` entries."""
        return self._packed.number(path)

    @property
    def numbers(self) -> int:
        return self._packed.added

    @property
    def high_waters(self) -> set[HighWater | None]:
        """The high waters that at least one file still has."""
        return {self._waters[water] for water, count in self._files_by_water.items() if count}

    def with_high_waters(self) -> Iterator[tuple[KeptFile, HighWater | None]]:
        return (self._unpack(path, packed) for path, packed in self._packed.pairs())

    def _unpack(self, path: bytes, packed: bytes) -> tuple[KeptFile, HighWater | None]:
        water, size, algorithm, digest, level = _decode(packed)
        return KeptFile(path, size, _ALGORITHMS[algorithm], digest, level), self._waters[water]

    def _subtract(self, packed: bytes) -> None:
        water, size, *_ = _decode(packed)
        self._files_by_water[water] -= 1
        self.size_bytes -= size
