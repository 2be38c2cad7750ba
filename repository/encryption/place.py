"""Keeps plain text out of a place that holds anything encrypted, and hands its archiver the recipients."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import suppress

from msgspec.structs import replace

from bbpipe.pipeline.errors import BbpipeError, UsageError
from bbpipe.repository.encryption.keyring import PLAIN_HINT
from bbpipe.repository.marker import Marker, readable_marker, write_marker
from bbpipe.repository.stores.base import AbsentError, ClosedError, RemoteStore, Store
from bbpipe.repository.survey import MAX_DEPTH, Survey
from bbpipe.repository.wal.archive import StoredSegment, WalArchive
from bbpipe.repository.wal.index import Index

FOLDER_SECONDS, REMOTE_SECONDS = 1.0, 60.0
"""How long a process that goes on archiving relies on its last search of the place."""
MARKER_SECONDS = 2.0
"""How long it relies on a remote place's marker. A folder's is read for each file."""


class PlainTextGuard:
    """Looks for anything encrypted in a place, as far as this user may list it. Any thread may use a guard."""

    def __init__(self, place: Store, depth: int = MAX_DEPTH) -> None:
        self._place = place
        self._depth = depth
        self._plain_backups: set[str] = set()
        self._trusted_until = -math.inf
        self._looking = threading.Lock()

    def check(self) -> None:
        """Raise UsageError if plain text may not be written."""
        with self._looking:
            if time.monotonic() < self._trusted_until:
                return
            if found := self._encrypted_backup() or self._encrypted_wal():
                raise UsageError(f"{found} is encrypted, so no plain text is written beside it", PLAIN_HINT)
            is_remote = isinstance(self._place, RemoteStore)
            self._trusted_until = time.monotonic() + (REMOTE_SECONDS if is_remote else FOLDER_SECONDS)

    def _encrypted_wal(self) -> str | None:
        with suppress(ClosedError):
            for archive, stored in _newest_segments(self._place):
                if _is_encrypted(archive, stored):
                    return archive.location_of(stored.name)
        return None

    def _encrypted_backup(self) -> str | None:
        with suppress(AbsentError, ClosedError):
            for backup in Survey(self._place, self._depth, skipped=self._plain_backups).backups:
                if backup.is_encrypted:
                    return backup.store.location
                if backup.manifest:
                    self._plain_backups.add(backup.store.location)
        return None


def look_seconds(place: Store) -> float:
    return MARKER_SECONDS if isinstance(place, RemoteStore) else 0


def share_recipients(place: Store, recipients: list[str], *, is_series: bool = False) -> None:
    """Put the recipients into the marker. Within `look_seconds`, an archiver without keys encrypts to them."""
    place.make()
    marker = readable_marker(place) or Marker()
    write_marker(place, replace(marker, recipients=recipients, has_keys_of_series=is_series))


def is_newest_wal_encrypted(place: Store) -> bool | None:
    """This is of the segment that was archived last, of whichever cluster. None if there is none that can be read."""
    with suppress(ClosedError):
        if newest := max(_newest_segments(place), key=lambda pair: pair[1].item.modified_seconds, default=None):
            return _is_encrypted(*newest)
    return None


def _is_encrypted(archive: WalArchive, stored: StoredSegment) -> bool | None:
    found = archive.attempt(stored.name, lambda name: archive.from_fullest(stored.segment, archive.is_encrypted))
    return None if isinstance(found, BbpipeError) else found


def _newest_segments(place: Store) -> Iterator[tuple[WalArchive, StoredSegment]]:
    for archive in WalArchive.all_in(place):
        if stored := Index(archive).newest():
            yield archive, stored
