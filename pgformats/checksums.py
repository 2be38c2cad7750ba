"""The checksums that a manifest can give a file."""

import hashlib
from typing import Literal, Protocol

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


class Checksum(Protocol):
    def update(self, view: bytes | memoryview, /) -> None: ...

    def digest(self) -> bytes:
        """In the manifest's byte order."""


class _NoChecksum:
    def update(self, view: bytes | memoryview, /) -> None:
        pass

    def digest(self) -> bytes:
        return b""


class _Crc32c:
    __slots__ = ("_value",)

    def __init__(self) -> None:
        self._value = 0

    def update(self, view: bytes | memoryview, /) -> None:
        self._value = crc32.iscsi(view, self._value)

    def digest(self) -> bytes:
        return self._value.to_bytes(4, "little")


def new_checksum(algorithm: Algorithm) -> Checksum:
    if algorithm == "crc32c":
        return _Crc32c()
    return _NoChecksum() if algorithm == "none" else hashlib.new(algorithm)


def digest_of(algorithm: Algorithm, data: bytes | memoryview) -> bytes:
    checksum = new_checksum(algorithm)
    checksum.update(data)
    return checksum.digest()
