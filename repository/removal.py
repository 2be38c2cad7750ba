"""Removes one backup, so that no interruption leaves something that looks finished."""

import os
from collections.abc import Callable
from contextlib import suppress

from bbpipe.pgformats.archives import EDITABLE
from bbpipe.repository.backup import Backup
from bbpipe.repository.listing import Listing
from bbpipe.repository.names import (
    CLAIM_NAME,
    ENCRYPTED_MANIFEST_NAME,
    EXPIRED_NAME,
    KEPT_NAME,
    MAP_COPY_PART,
    PART_NAME,
    STORED_MANIFEST_NAME,
    is_expired,
)
from bbpipe.repository.series import remove_empty_folders
from bbpipe.repository.stores.base import LockedError, Store


def lock_on(backup: Backup) -> str | None:
    """What keeps the store from letting the backup go, if anything."""
    return next(filter(None, map(backup.store.lock_on, _own_names(backup))), None)


def _own_names(backup: Backup) -> list[str]:
    """The backup's files in its top folder, in the order in which they are removed."""
    parts = sorted(filter(PART_NAME.fullmatch, backup.items), reverse=True) if not backup.is_plain else []
    return [
        *filter(MAP_COPY_PART.fullmatch, backup.items),
        *parts,
        *(name for name in (ENCRYPTED_MANIFEST_NAME, STORED_MANIFEST_NAME) if name in backup.items),
    ]


def remove_backup(backup: Backup, reason_to_stay: Callable[[], str | None]) -> str | None:
    """Remove a backup's own files. Its folder stays if it holds anything else, and no link is followed.

    The backup is first marked as expired. A run takes its hold and then looks for that mark, so `reason_to_stay` is
    asked once more after it: then at least one of the two sees the other. Return that reason, if there is one.

    Raises LockedError if the store does not let the backup go yet. A whole backup is then not marked.
    """
    store, is_whole = backup.store, not is_expired(backup.items)
    if is_whole:
        _require_old_enough(backup)
    store.remove([name for name in (KEPT_NAME, CLAIM_NAME) if name in backup.items])
    if EXPIRED_NAME not in backup.items:
        store.put(EXPIRED_NAME, b"")
    if is_whole and (reason := reason_to_stay()):
        try:
            store.remove([EXPIRED_NAME])
        except LockedError:
            store.put_if_absent(KEPT_NAME, b"")
        return reason
    if not backup.archives and backup.manifest and os.path.isdir(store.location):
        _remove_plain(backup)
    store.remove(_own_names(backup))
    remove_mark(store)
    return None


def remove_mark(emptied: Store) -> None:
    """Remove what is left of a removed backup. A mark that is too young to go does no harm until a later run."""
    with suppress(LockedError):
        emptied.remove([EXPIRED_NAME])
        remove_empty_folders(emptied)


def _require_old_enough(backup: Backup) -> None:
    """Where only a refused removal shows a lock, try it on an empty file that is younger than all of the backup.

    A run that has met such a lock leaves that file behind. Otherwise it is made now, and must then grow old enough.
    """
    if backup.store.may_be_immutable and KEPT_NAME not in backup.items:
        backup.store.put_if_absent(KEPT_NAME, b"")
        backup.store.remove([KEPT_NAME])


def _remove_plain(backup: Backup) -> None:
    assert backup.manifest
    with backup.judging():
        listing = Listing(backup.manifest)
    root = os.fsencode(backup.store.location)
    for folder, folders, files in os.walk(root, topdown=False):
        for path in (os.path.join(folder, name) for name in (*files, *folders)):
            name = os.path.relpath(path, root)
            is_own_link = os.path.islink(path) and (name == b"pg_wal" or os.path.dirname(name) == b"pg_tblspc")
            if os.path.isdir(path) and not os.path.islink(path):
                with suppress(OSError):
                    os.rmdir(path)
            elif is_own_link or name in listing or name.startswith(b"pg_wal/") or name in EDITABLE:
                os.unlink(path)
