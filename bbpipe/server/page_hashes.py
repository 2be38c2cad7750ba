"""Lets a server leave out of its answer the pages that the client has already, going by a hash of each."""

import hashlib
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.relations import PAGE_BYTES
from bbpipe.pipeline._native import array_hashes
from bbpipe.server.connection import Connection

_LENGTH_BYTES, _NUMBER_BYTES = 4, 2


def array_hash_sql(value: str, seed: int) -> str:
    """The SQL that hashes a bytea as a hash index does. Before PostgreSQL 18, that works only by way of an array."""
    return f"int8send(hash_array_extended(ARRAY[{value}], {seed}))"


@dataclass(frozen=True)
class PageHash:
    expression: str
    """The SQL that gives the hash, as a bytea, of the bytea `page`."""
    of_pages: Callable[[memoryview], bytes]
    """Gives the hashes of one or more whole pages, one after another."""

    @classmethod
    def suiting(cls, connection: Connection, seed: int) -> Self:
        """Choose the quick hash if the server computes it as this host does, and otherwise SHA-256."""
        quick = cls(array_hash_sql("page", seed), lambda pages: array_hashes(pages, len(pages) // PAGE_BYTES, seed))
        probe = secrets.token_bytes(PAGE_BYTES)
        [[answer]] = connection.call(f"SELECT {quick.expression} FROM (SELECT $1::bytea) AS t (page)", [probe])
        # A big-endian server has another hash.
        return quick if answer == quick.of_pages(memoryview(probe)) else cls("sha256(page)", _sha256_of_pages)

    @property
    def difference_sql(self) -> str:
        """The SQL for what `apply_difference` takes, given the byteas `whole` and `hashes`, and the number `shown`.

        That is the length of `whole`, and then for each page that has another hash, or none, its number and so many of
        its first bytes.
        """
        size = len(self.of_pages(memoryview(bytes(PAGE_BYTES))))
        return (
            "SELECT int4send(length(whole)) "
            "|| coalesce(string_agg(int2send(number::int2) || substring(page FOR shown::int4), ''), '') "
            f"FROM (SELECT number, substring(whole FROM number * {PAGE_BYTES} + 1 FOR {PAGE_BYTES}) AS page "
            f"FROM generate_series(0, (length(whole) + {PAGE_BYTES - 1}) / {PAGE_BYTES} - 1) AS number "
            f"OFFSET 0) AS pages WHERE {self.expression} <> substring(hashes FROM number * {size} + 1 FOR {size})"
        )


def _sha256_of_pages(pages: memoryview) -> bytes:
    return b"".join(hashlib.sha256(pages[at : at + PAGE_BYTES]).digest() for at in range(0, len(pages), PAGE_BYTES))


def most_difference_bytes(length: int) -> int:
    return _LENGTH_BYTES + length + -(-length // PAGE_BYTES) * _NUMBER_BYTES


def read_difference(difference: memoryview, shown_bytes: int, most_bytes: int) -> tuple[int, dict[int, memoryview]]:
    """The length that the server has read, and what it shows of each page that differs, by the page's offset."""
    length, position, pages = int.from_bytes(difference[:_LENGTH_BYTES]), _LENGTH_BYTES, {}
    if len(difference) < position or length > most_bytes:
        raise FormatError("it has an impossible length")
    while position + _NUMBER_BYTES <= len(difference):
        start = int.from_bytes(difference[position : position + _NUMBER_BYTES]) * PAGE_BYTES
        if start >= length:
            raise FormatError("a page is out of place")
        count = min(shown_bytes, length - start)
        position += _NUMBER_BYTES + count
        pages[start] = difference[position - count : position]
    if position != len(difference):
        raise FormatError("it lacks a page")
    return length, pages


def apply_difference(own: memoryview, difference: memoryview, most_bytes: int) -> memoryview:
    """Rebuild what the server has read, from the client's `own` whole pages and the answer to their hashes."""
    length, pages = read_difference(difference, PAGE_BYTES, most_bytes)
    if not pages.keys() >= set(range(len(own), length, PAGE_BYTES)):
        raise FormatError("it lacks a page")
    result = bytearray(own[:length]).ljust(length, b"\0")
    for start, page in pages.items():
        result[start : start + len(page)] = page
    return memoryview(result)
