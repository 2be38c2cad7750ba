"""The memo: a file on an archiver's own host, which says that it has archived to a place.

An empty place looks the same at its first use and when its volume is away, or the endpoint is wrong. Only the archiver
can know which it is.
"""

import os
from contextlib import suppress

import msgspec
from xxhash import xxh3_64_hexdigest

from bbpipe.pipeline import outlet
from bbpipe.pipeline.errors import RunError
from bbpipe.pipeline.messages import Notice
from bbpipe.repository.stores.folder import Folder

VERSION = 1


class Memo(msgspec.Struct, frozen=True, kw_only=True):
    version: int = VERSION
    place_id: str | None
    """The `id` in the place's marker, if that could be read."""
    segment: str
    """A segment that was stored there. If the marker is lost, WAL from this one on shows that the place is the same."""
    recipients: list[str]
    """Those that the WAL was last encrypted to."""


class MemoFile:
    def __init__(self, folder: str, place: str, system_id: int) -> None:
        self._folder = Folder(folder)
        self._name = f"bbpipe-{system_id}-{xxh3_64_hexdigest(os.fsencode(place))}.json".encode()
        self.path = os.path.join(folder, self._name.decode())
        self.memo: Memo | None = None
        with suppress(RunError, ValueError, msgspec.DecodeError):
            self.memo = msgspec.json.decode(self._folder.get(self._name), type=Memo)

    def record(self, memo: Memo) -> None:
        """A full pg_wal is emptied only by archiving, so a memo that cannot be written holds up no WAL."""
        try:
            self._folder.make()
            self._folder.put(self._name, msgspec.json.encode(memo))
        except RunError as error:
            text = f"a later start would take an empty place for a new one: {error.message}"
            outlet.tell(Notice("warning", text, error.hint))
        self.memo = memo
