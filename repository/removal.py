"""Removes one backup, so that no interruption leaves something that looks finished."""

import os
from collections.abc import Callable
from contextlib import suppress

from bbpipe.pgformats.archives import EDITABLE, MANIFEST_NAME
from bbpipe.pgformats.errors import FormatError
from bbpipe.repository.backup import Backup
from bbpipe.repository.listing import Listing
from bbpipe.repository.names import CLAIM_NAME, ENCRYPTED_MANIFEST_NAME, EXPIRED_NAME, PART_NAME
from bbpipe.repository.series import remove_empty_folders


def lock_on(backup: Backup) -> str | None:
    """What keeps the store from letting the backup go, if anything."""
    return next(filter(None, map(backup.store.lock_on, _own_names(backup))), None)


def _own_names(backup: Backup) -> list[bytes]:
    """The backup's files in its top folder, in the order in which they are removed."""
    parts = sorted(filter(PART_NAME.fullmatch, backup.items), reverse=True) if not backup.is_plain else []
    return [*parts, *(name for name in (ENCRYPTED_MANIFEST_NAME, MANIFEST_NAME) if name in backup.items)]


def remove_backup(backup: Backup, reason_to_stay: Callable[[], str | None]) -> str | None:
    """Remove a backup's own files. Its folder stays if it holds anything else, and no link is followed.

    The backup is first marked as expired. A run takes its hold and then looks for that mark, so `reason_to_stay` is
    asked once more after it: then at least one of the two sees the other. Return that reason, if there is one.
    """
    store = backup.store
    # A claim stays only where the store refuses deletes for a time. While it still does, nothing is to be marked.
    if CLAIM_NAME in backup.items:
        store.remove([CLAIM_NAME])
    store.put(EXPIRED_NAME, b"")
    if EXPIRED_NAME not in backup.items and (reason := reason_to_stay()):
        store.remove([EXPIRED_NAME])
        return reason
    if not backup.archives and backup.manifest and os.path.isdir(store.location):
        _remove_plain(backup)
    store.remove([*_own_names(backup), EXPIRED_NAME])
    remove_empty_folders(store)
    return None


def _remove_plain(backup: Backup) -> None:
    assert backup.manifest
    try:
        listing = Listing(backup.manifest)
    except FormatError as error:
        raise backup.damage(str(error)) from None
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
