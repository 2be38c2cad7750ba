"""The marker: a small JSON file that says that a folder is a place, and which clusters it has known.

Where it may not be replaced, each new state is stored beside it under the next number, and the highest counts.
"""

import os
import re
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from bbpipe.pipeline.errors import DamageError, RunError
from bbpipe.repository.names import part_name
from bbpipe.repository.retention import RetentionRules
from bbpipe.repository.stores.base import AbsentError, ClosedError, LockedError, Store

MARKER_NAME = "bbpipe-place.json"
VERSION = 1
MAX_MARKER_BYTES = 1 << 20
_REVISION = re.compile(re.escape(MARKER_NAME) + r"\.([0-9]{6})")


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
    recipients: list[str] = []
    """What an archiver that has no keys of its own is to encrypt to."""
    has_keys_of_series: bool = False
    """Whether those are of a job with {time} in its path. Only such a job then changes them."""
    conditional_writes: bool | None = None
    """Whether the store has refused a write under a name that was taken. None if that has not been tried."""
    retention: dict[str, RetentionRules] = {}
    """The rules by which each series was last expired, by its path in the place."""

    def encoded(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self)) + b"\n"


def mark(place: Store) -> None:
    """Give a place its marker, unless it has one. The folder must exist."""
    place.remember_volume()
    if not place.items(MARKER_NAME):
        place.put_if_absent(MARKER_NAME, Marker().encoded())


def write_marker(place: Store, marker: Marker) -> None:
    """Store a new state of the marker."""
    if not (revision := _last_revision(place)):
        with suppress(LockedError):
            place.put(MARKER_NAME, marker.encoded())
            return
    while not place.put_if_absent(part_name(MARKER_NAME, revision + 1), marker.encoded()):
        revision += 1


def _last_revision(place: Store) -> int:
    names = place.items(MARKER_NAME) if place.may_be_immutable else ()
    return max((int(match[1]) for match in map(_REVISION.fullmatch, names) if match), default=0)


def is_copy_of(place: Store, original: Store) -> bool:
    """Whether the markers show that the place has taken WAL from the original before."""
    ours, theirs = readable_marker(place), readable_marker(original)
    return bool(ours and theirs and theirs.id in ours.copied_from)


def mark_as_copy(place: Store, original: Store) -> None:
    """Note where a place's WAL comes from, and what is known there of the clusters."""
    if theirs := readable_marker(original):
        ours = readable_marker(place) or Marker()
        origins = sorted({*ours.copied_from, theirs.id})
        if (new := replace(ours, clusters=ours.clusters | theirs.clusters, copied_from=origins)) != ours:
            write_marker(place, new)


def readable_marker(place: Store) -> Marker | None:
    with suppress(DamageError, ClosedError):
        return read_marker(place)
    return None


def read_marker(place: Store) -> Marker | None:
    name = part_name(MARKER_NAME, _last_revision(place))
    where = f"{place.location}/{name}"
    try:
        content = place.get(name, MAX_MARKER_BYTES)
        if msgspec.json.decode(content, type=_Versioned).version != VERSION:
            raise RunError(f"{where} is from a later release", "use that release")
        return msgspec.json.decode(content, type=Marker)
    except AbsentError:
        return None
    except (ValueError, msgspec.DecodeError) as error:
        raise DamageError(f"{where} cannot be read: {error}", "the next backup writes it anew") from None
