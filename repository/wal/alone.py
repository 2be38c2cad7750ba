"""The marks by which an archive tells the gaps that `expire` has made from those that are a loss.

A backup stands *alone* once `expire` has given up the WAL after it. It is *only a parent* once the WAL of its own time
has been given up too, and it holds none itself. A mark is an empty file, and is stored before any of that WAL goes.

A mark is named for where and when the backup started, which a copy of it and a merge of its chain have in common.
"""

import re
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from bbpipe.pipeline.errors import RunError
from bbpipe.pipeline.quantities import DAY_SECONDS
from bbpipe.repository.stores.base import Item, in_parallel
from bbpipe.repository.wal.archive import WalArchive
from bbpipe.repository.wal.names import ALONE_FOLDER

if TYPE_CHECKING:
    from bbpipe.repository.known_backup import KnownBackup

_ONLY_PARENT = ".parent"
_NAME = re.compile(r"[0-9A-F]{8}\.(?P<lsn>[0-9A-F]{16})\.-?[0-9]+(\.parent)?")


class AloneMarks:
    """One look at the marks of an archive. `folders` are the names of the archive's folders."""

    def __init__(self, archive: WalArchive, folders: Collection[str]) -> None:
        self._store = archive.store.child(ALONE_FOLDER)
        items = archive.items_in(ALONE_FOLDER) if ALONE_FOLDER in folders else {}
        self._items: dict[str, Item] = {name: item for name, item in items.items() if _NAME.fullmatch(name)}

    def is_alone(self, backup: "KnownBackup") -> bool:
        return mark_name(backup) in self._items

    def is_only_parent(self, backup: "KnownBackup") -> bool:
        return not backup.has_wal and mark_name(backup) + _ONLY_PARENT in self._items

    def has_any_before(self, lsn: int) -> bool:
        return any(int(match["lsn"], 16) < lsn for match in map(_NAME.fullmatch, self._items) if match)

    def add(self, alone: Iterable["KnownBackup"], only_parents: Iterable["KnownBackup"]) -> None:
        names = {*map(mark_name, alone), *(mark_name(each) + _ONLY_PARENT for each in only_parents)}
        if lacking := sorted(names - self._items.keys()):
            self._store.make()
            in_parallel(self._store, lambda name: self._store.put_if_absent(name, b""), lacking)

    def reprieve(self, backups: Iterable["KnownBackup"]) -> None:
        """These were to be only parents, but have kept their WAL after all."""
        self._remove([mark_name(each) + _ONLY_PARENT for each in backups])

    def remove_others(self, kept: Iterable["KnownBackup"]) -> None:
        """A young mark stays, since `copy` stores a backup's marks before the backup."""
        wanted, before_seconds = set(map(mark_name, kept)), time.time() - DAY_SECONDS
        old = (name for name, item in self._items.items() if item.modified_seconds < before_seconds)
        self._remove([name for name in old if name.removesuffix(_ONLY_PARENT) not in wanted])

    def remove_all(self) -> None:
        self._remove(list(self._items))

    def _remove(self, names: list[str]) -> None:
        """One that the store does not let go yet is left for a later run."""
        for name in names:
            with suppress(RunError):
                self._store.remove([name])
        if names:
            self._store.remove_if_empty()


def mark_name(backup: "KnownBackup") -> str:
    """Without a record, a backup's time may change when it is copied, and so is left out."""
    if not backup.start:
        return ""
    return f"{backup.start.timeline:08X}.{backup.start.lsn:016X}.{backup.started_seconds if backup.record else 0:.0f}"
