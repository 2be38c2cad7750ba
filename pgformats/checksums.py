"""The checksums that a manifest can give a file."""

import hashlib
from collections.abc import Sequence
from typing import Literal

from fastcrc import crc32

Algorithm = Literal["none", "crc32c", "sha224", "sha256", "sha384", "sha512"]

DIGEST_BYTES: dict[Algorithm, int] = {
    "none": 0,
    "crc32c": 4,
    "sha224": 28,
    "sha256": 32,
    "sha384": 48,
    "sha512": 64,
}


class Checksum:
    """A running checksum. This base class computes nothing, and serves as the algorithm "none"."""

    __slots__ = ()

    def update_all(self, pieces: Sequence[bytes | memoryview]) -> None:
        pass

    def digest(self) -> bytes:
        """The checksum of the bytes so far, in the byte order that a manifest uses."""
        return b""


class _Crc32c(Checksum):
    __slots__ = ("_value",)

    def __init__(self) -> None:
        self._value = 0

    def update_all(self, pieces: Sequence[bytes | memoryview]) -> None:
        value, update = self._value, crc32.iscsi
        for piece in pieces:
            value = update(piece, value)
        self._value = value

    def digest(self) -> bytes:
        return self._value.to_bytes(4, "little")


class _Sha(Checksum):
    __slots__ = ("_hash",)

    def __init__(self, algorithm: Algorithm) -> None:
        self._hash = hashlib.new(algorithm)

    def update_all(self, pieces: Sequence[bytes | memoryview]) -> None:
        for piece in pieces:
            self._hash.update(piece)

    def digest(self) -> bytes:
        return self._hash.digest()


def new_checksum(algorithm: Algorithm) -> Checksum:
    if algorithm == "crc32c":
        return _Crc32c()
    return Checksum() if algorithm == "none" else _Sha(algorithm)


def digest_of(algorithm: Algorithm, data: bytes | memoryview) -> bytes:
    checksum = new_checksum(algorithm)
    checksum.update_all([data])
    return checksum.digest()
