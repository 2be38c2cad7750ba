"""The memo: files on an archiver's own host, which say that it has archived to a place, and with which keys.

An empty place looks the same at its first use and when its volume is away, or the endpoint is wrong. Only the archiver
can know which it is.
"""

import os
from contextlib import suppress
from typing import TypeVar

import msgspec
from xxhash import xxh3_64_hexdigest

from bbpipe.pipeline import outlet
from bbpipe.pipeline.errors import RunError
from bbpipe.repository.stores.folder import Folder

VERSION = 1


class PlaceMemo(msgspec.Struct, frozen=True, kw_only=True):
    version: int = VERSION
    place_id: str | None
    """The `id` in the place's marker, if that could be read."""
    segment: str
    """A segment that was stored there. If the marker is lost, WAL from this one on shows that the place is the same."""


class KeysMemo(msgspec.Struct, frozen=True, kw_only=True):
    """It has a file of its own, so that a user who starts a new archive does not turn encryption off."""

    version: int = VERSION
    recipients: list[str]
    """Those that the WAL was last encrypted to."""


Content = TypeVar("Content", PlaceMemo, KeysMemo)


class Memo:
    def __init__(self, folder: str, place: str, system_id: int) -> None:
        self._folder = Folder(folder)
        stem = f"bbpipe-{system_id}-{xxh3_64_hexdigest(os.fsencode(place))}"
        self._place_name, self._keys_name = f"{stem}.place", f"{stem}.keys"
        self.path = os.path.join(folder, self._place_name)
        """The file whose removal lets the archiver start the place anew."""
        self.place = self._read(self._place_name, PlaceMemo)
        self.recipients = keys.recipients if (keys := self._read(self._keys_name, KeysMemo)) else []

    def record_place(self, place: PlaceMemo) -> None:
        self._write(self._place_name, place)
        self.place = place

    def record_recipients(self, recipients: list[str]) -> None:
        self._write(self._keys_name, KeysMemo(recipients=recipients))
        self.recipients = recipients

    def _read(self, name: str, kind: type[Content]) -> Content | None:
        with suppress(RunError, ValueError, msgspec.DecodeError):
            return msgspec.json.decode(self._folder.get(name), type=kind)
        return None

    def _write(self, name: str, content: PlaceMemo | KeysMemo) -> None:
        """A full pg_wal is emptied only by archiving, so a memo that cannot be written holds up no WAL."""
        try:
            self._folder.make()
            self._folder.put(name, msgspec.json.encode(content))
        except RunError as error:
            text = f"a later start would take an empty place for a new one: {error.message}"
            outlet.warn(text, error.hint)
