"""The marker: a small JSON file that says that a folder is a place, and which clusters it has known."""

import os

import msgspec

from bbpipe.pipeline.errors import DamageError, RunError
from bbpipe.repository.stores.base import AbsentError, Store

MARKER_NAME = b"bbpipe-place.json"
VERSION = 1
MAX_MARKER_BYTES = 1 << 20


class KnownCluster(msgspec.Struct, frozen=True, kw_only=True):
    first_backup_seconds: float
    """When its first backup in this place started. That outlasts the backup."""
    successor: str | None = None
    """The system identifier of the cluster that has taken over from it."""
    succeeded_seconds: float = 0
    """If it is written to after this time, it has come back, and its successor no longer counts."""


class _Versioned(msgspec.Struct, frozen=True):
    version: int


class Marker(msgspec.Struct, frozen=True):
    version: int = VERSION
    id: str = msgspec.field(default_factory=lambda: os.urandom(16).hex())
    clusters: dict[str, KnownCluster] = {}
    """By system identifier, as text, since many JSON readers would round so large a number."""
    copied_from: list[str] = []
    """The `id` of each place whose WAL has been copied here."""

    def encoded(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self)) + b"\n"


def mark(place: Store) -> None:
    """Give a place its marker, unless it has one. The folder must exist."""
    if not place.items(MARKER_NAME):
        place.put_if_absent(MARKER_NAME, Marker().encoded())


def read_marker(place: Store) -> Marker | None:
    where = f"{place.location}/{MARKER_NAME.decode()}"
    try:
        content = place.get(MARKER_NAME, MAX_MARKER_BYTES)
        if msgspec.json.decode(content, type=_Versioned).version != VERSION:
            raise RunError(f"{where} is from a later release", "use that release")
        return msgspec.json.decode(content, type=Marker)
    except AbsentError:
        return None
    except (ValueError, msgspec.DecodeError) as error:
        raise DamageError(f"{where} cannot be read: {error}", "the next backup writes it anew") from None
