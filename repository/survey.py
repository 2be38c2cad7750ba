"""Finds what lies in a folder or prefix, with as many requests in flight as suits its store."""

import os
from collections.abc import Container
from typing import NamedTuple

from bbpipe.pipeline.errors import Problem
from bbpipe.repository.backup import Backup
from bbpipe.repository.encryption.keyring import NO_KEYS, Keyring
from bbpipe.repository.marker import MARKER_NAME
from bbpipe.repository.names import EXPIRED_NAME, HOLDS_NAME, LOGBOOK_NAME, PINS_NAME, STAMP, WAL_ARCHIVE_NAME
from bbpipe.repository.stores.base import AbsentError, ClosedError, Store, in_parallel

MAX_DEPTH = 3
"""How many folders down a folder that is no place is searched."""
PLACE_DEPTH = 8
"""How far below a place a backup may lie. One that is deeper neither is seen by it nor uses its WAL."""


class _Folder(NamedTuple):
    store: Store
    depth: int
    """How many further levels may be searched below it."""
    is_in_place: bool = False


class Survey:
    """The constructor searches all but the `skipped` locations.

    With `defers`, it leaves the folders that are named for a time to `look_further`.
    """

    def __init__(
        self,
        top: Store,
        depth: int = MAX_DEPTH,
        keyring: Keyring = NO_KEYS,
        *,
        skipped: Container[str] = (),
        defers: bool = False,
    ) -> None:
        self.backups: list[Backup] = []
        self.emptied: list[Store] = []
        """The folders in which only the mark of a removed backup is left."""
        self.problems: list[Problem] = []
        """One for each folder that could not be read."""
        self.wal_places: list[Store] = []
        """The folders that hold a WAL archive."""
        self.logbook_places: list[Store] = []
        self.pin_places: list[Store] = []
        self.marked_places: list[Store] = []
        self.deferred: list[_Folder] = []
        """The folders that have not been looked at yet, the newest last."""
        self._keyring = keyring
        self._skipped = skipped
        self._defers = defers
        self._links: list[_Folder] = []
        self._top = top
        self._followed: set[str] = set()
        self._search(self._open(_Folder(top, depth)))

    def look_further(self, count: int) -> None:
        """Look at the newest of the deferred folders."""
        self.deferred.sort(key=lambda each: STAMP.findall(each.store.location)[-1])
        self.deferred, newest = self.deferred[:-count], self.deferred[-count:]
        self._search(newest)

    def _search(self, folders: list[_Folder]) -> None:
        while folders or (folders := self._unseen_links()):
            folders = [inner for inners in in_parallel(folders[0].store, self._look, folders) for inner in inners]

    def _unseen_links(self) -> list[_Folder]:
        """A backup may have been moved to another disk and linked back. A link that is a second name adds nothing."""
        unseen = []
        while self._links:
            link = self._links.pop()
            path, top = (f"{os.path.realpath(each.location).rstrip('/')}/" for each in (link.store, self._top))
            if not (path.startswith((top, *self._followed)) or top.startswith(path)):
                self._followed.add(path)
                unseen.append(link)
        return unseen

    def _look(self, folder: _Folder) -> list[_Folder]:
        location = folder.store.location
        try:
            return [] if location in self._skipped else self._open(folder)
        except AbsentError:
            pass
        except ClosedError as error:
            if not location.endswith("/lost+found"):
                self.problems.append(Problem(f"any backup in {location} is left out: {error.message}", error.hint))
        return []

    def _open(self, folder: _Folder) -> list[_Folder]:
        """Note what the folder is, and return those in it that are to be searched next."""
        store, depth, is_in_place = folder
        items = store.items()
        if items.keys() == {EXPIRED_NAME}:
            self.emptied.append(store)
            return []
        if backup := Backup.among(store, items, self._keyring):
            self.backups.append(backup)
            return []
        is_marked = MARKER_NAME in items
        if not (depth or is_marked):
            return []
        inner = {os.path.basename(each.location): each for each in (*store.folders(), *store.linked_folders())}
        own_names = (WAL_ARCHIVE_NAME, LOGBOOK_NAME, PINS_NAME, HOLDS_NAME)
        has_wal, has_logbook, has_pins, _ = (inner.pop(name, None) for name in own_names)
        if has_wal or is_marked:
            if store.is_link and store is not self._top:
                return []  # That is another place, with its own WAL.
            depth, is_in_place = PLACE_DEPTH, True
        for is_one, places in (
            (is_marked, self.marked_places),
            (has_wal, self.wal_places),
            (has_logbook, self.logbook_places),
            (has_pins, self.pin_places),
        ):
            if is_one:
                places.append(store)
        to_search = []
        for name, each in inner.items():
            if each.is_link:
                self._links.append(_Folder(each, depth - 1 if is_in_place else 0, is_in_place))
                continue
            each.is_link = store.is_link
            below = _Folder(each, depth - 1, is_in_place)
            if self._defers and STAMP.search(name):
                self.deferred.append(below)
            else:
                to_search.append(below)
        return to_search
