"""Reads a server's files with pg_read_binary_file, and checks that the bytes arrived as they were sent."""

import hashlib
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

import msgspec

from bbpipe.pgformats.checksums import digest_of
from bbpipe.pgformats.errors import FormatError, shown
from bbpipe.pgformats.relations import PAGE_BYTES
from bbpipe.pgformats.statements import bytea_array, int8_array, text_array
from bbpipe.pgformats.versions import Since
from bbpipe.pipeline._native import array_hashes
from bbpipe.pipeline.errors import DamageError, RunError
from bbpipe.server.connection import Connection
from bbpipe.server.errors import CONFLICT_WITH_RECOVERY, ServerError, suppress_sqlstate
from bbpipe.server.page_hashes import PageHash, array_hash_sql, most_difference_bytes
from bbpipe.server.transport import transport_on

MAX_CHUNK_BYTES = 4 << 20
CONFLICT_ATTEMPTS = 5
FILE_HINT = "check that file on the server, its owner and its device, then run again"
IN_FLIGHT_HINT = "suspect the network, a proxy or memory, and run again, with TLS if you can"
_RANGE = struct.Struct(">qq")


class Chunk(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """What one call reads. The server gives less if the file is shorter, and NULL if it is gone."""

    path: bytes
    offset: int
    length: int
    needs_digest: bool = True
    spare_bytes: int = 0
    """How much of `length` is only there in case the file has grown."""
    hashes: bytes = b""
    """The hashes of the client's own pages in this range. With any, the answer is a difference (see page_hashes.py)."""
    shown_bytes: int = PAGE_BYTES
    """How much that has of each page which differs."""

    @property
    def likely_bytes(self) -> int:
        """How much the server will read."""
        return self.length - self.spare_bytes

    @property
    def due_bytes(self) -> int:
        """How much the server is sure to send, unless the file has shrunk."""
        return 0 if self.hashes else self.likely_bytes

    @property
    def most_bytes(self) -> int:
        return most_difference_bytes(self.length) if self.hashes else self.length


@dataclass(frozen=True)
class Digest:
    """A checksum that both ends can compute."""

    name: str
    expression: str
    """The SQL that gives it, as a bytea, for the bytea `content`."""
    compute: Callable[[memoryview], bytes]
    is_cheap: bool = False
    """Whether it is worth having even for pages that carry their own checksums."""


_CRC32C = Digest("crc32c", "int8send(crc32c(content))", lambda data: bytes(4) + digest_of("crc32c", data)[::-1], True)
_INDEX_HASH = Digest("hash", array_hash_sql("content", 0), lambda data: array_hashes(data, 1, 0))
_SHA256 = Digest("sha256", "sha256(content)", lambda data: hashlib.sha256(data).digest())


@dataclass(frozen=True)
class FileQuery:
    """The statement that reads many chunks, one to a row, and the check of those rows."""

    digest: Digest | None
    page_hash: PageHash | None = None
    """If this is set, chunks may have hashes."""

    @classmethod
    def suiting(cls, connection: Connection, *, wants_check: bool) -> Self:
        """Choose the cheapest digest that both ends agree on. Over TLS or a Unix socket, none is needed."""
        transport = transport_on(connection)
        if not wants_check or transport.tls or transport.kind == "unix":
            return cls(None)
        digest = _CRC32C if connection.major >= Since.CRC32C_FUNCTION else _INDEX_HASH
        probe = bytes(range(29))
        [[answer]] = connection.call(f"SELECT {digest.expression} FROM (SELECT $1::bytea) AS t (content)", [probe])
        # A big-endian server has another hash.
        return cls(digest if answer == digest.compute(memoryview(probe)) else _SHA256)

    @property
    def text(self) -> str:
        # Each row repeats what it answers. OFFSET 0 keeps the planner from reading the chunk a second time.
        digest = f"CASE WHEN needs_digest = 1 THEN {self.digest.expression} END" if self.digest else "NULL::bytea"
        chunks = (
            f"SELECT *, pg_read_binary_file(path, start, length, true) AS {'whole' if self.page_hash else 'content'} "
            "FROM unnest($1::text[], $2::int8[], $3::int8[], $4::int8[], $5::bytea[], $6::int8[]) "
            "AS t (path, start, length, needs_digest, hashes, shown) OFFSET 0"
        )
        if self.page_hash:
            chunks = (
                "SELECT path, start, length, needs_digest, "
                f"CASE WHEN hashes = '' THEN whole ELSE ({self.page_hash.difference_sql}) END AS content "
                f"FROM ({chunks}) AS wholes OFFSET 0"
            )
        return (
            f"SELECT textsend(path) || int8send(start) || int8send(length), {digest}, content FROM ({chunks}) AS chunks"
        )

    def parameters(self, chunks: Sequence[Chunk]) -> list[bytes]:
        return [
            text_array([chunk.path for chunk in chunks]),
            int8_array([chunk.offset for chunk in chunks]),
            int8_array([chunk.length for chunk in chunks]),
            int8_array([self._has_digest(chunk) for chunk in chunks]),
            bytea_array([chunk.hashes for chunk in chunks] if self.page_hash else []),
            int8_array([chunk.shown_bytes for chunk in chunks] if self.page_hash else []),
        ]

    def content(self, chunk: Chunk, row: Sequence[memoryview | None]) -> memoryview | None:
        """The chunk's bytes in the row that should answer it, or None if its file is gone."""
        if len(row) == 3 and bytes(row[0] or b"") == chunk.path + _RANGE.pack(chunk.offset, chunk.length):
            _, digest, content = row
            if content is None:
                if digest is None or self.digest is _INDEX_HASH:
                    return None
            elif len(content) <= chunk.most_bytes and digest == self._digest_of(chunk, content):
                return content
        raise DamageError(f"{shown(chunk.path)} was changed on its way from the server", IN_FLIGHT_HINT)

    def fetch(self, connection: Connection, chunks: Sequence[Chunk]) -> list[memoryview | None]:
        """Read through libpq, which copies the bytes several times. The views are writable."""
        try:
            rows = call_despite_conflicts(connection, self.text, self.parameters(chunks))
        except ServerError as error:
            raise read_failure(error) from None
        if len(rows) != len(chunks):
            raise DamageError("the server's reply lacks rows", IN_FLIGHT_HINT)
        return [
            self.content(chunk, [None if value is None else memoryview(bytearray(value)) for value in row])
            for chunk, row in zip(chunks, rows, strict=True)
        ]

    def read(self, connection: Connection, path: bytes, offset: int = 0, length: int = -1) -> bytes | None:
        """A small file or a part of one. None if it is gone."""
        [content] = self.fetch(connection, [Chunk(path, offset, MAX_CHUNK_BYTES if length < 0 else length)])
        return None if content is None else bytes(content)

    def _has_digest(self, chunk: Chunk) -> bool:
        return self.digest is not None and (chunk.needs_digest or self.digest.is_cheap)

    def _digest_of(self, chunk: Chunk, content: memoryview) -> bytes | None:
        return self.digest.compute(content) if self.digest and self._has_digest(chunk) else None


def call_despite_conflicts(connection: Connection, query: str, parameters: list[bytes]) -> list[list[bytes | None]]:
    """Run the statement, and repeat it a few times if a standby cancels it for holding up recovery."""
    for _ in range(CONFLICT_ATTEMPTS - 1):
        with suppress_sqlstate(CONFLICT_WITH_RECOVERY):
            return connection.call(query, parameters, "could not read the server's files")
    return connection.call(query, parameters, "could not read the server's files")


@contextmanager
def judging_answer(path: bytes) -> Iterator[None]:
    try:
        yield
    except FormatError as error:
        raise DamageError(f"the server's answer for {shown(path)} is damaged: {error}", IN_FLIGHT_HINT) from None


def read_failure(error: ServerError) -> RunError:
    """The error for a failed read. The usual hints are about roles and WAL, but here a file is at fault."""
    return RunError(error.message, FILE_HINT) if error.sqlstate.startswith(("42", "58", "XX")) else error
