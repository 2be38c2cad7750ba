"""Tells whether an unfinished backup is still being written."""

import os
import time
from contextlib import suppress

from bbpipe.pipeline.errors import BbpipeError, RunError
from bbpipe.pipeline.files import lock_directory
from bbpipe.repository.backup import Backup
from bbpipe.repository.claim import read_claim
from bbpipe.repository.names import JOURNAL_NAME, is_expired

COMMIT_SECONDS = 60
"""A run gives up its claim just before its commit, which takes no longer than this."""


def is_being_written(backup: Backup) -> bool | None:
    """None if that cannot be told, as for a run on another host."""
    store = backup.store
    if is_expired(backup.items):
        return False
    with suppress(BbpipeError, OSError):
        if claim := read_claim(store):
            return claim.is_alive(store)
        if JOURNAL_NAME.decode() in backup.items:
            return _is_locked(store.location) or (False if store.has_one_host() else None)
        # A directory that is copied without a journal shows nothing of its run.
        if not backup.is_plain and time.time() - backup.last_written_seconds > COMMIT_SECONDS:
            return False
    return None


def _is_locked(directory: str) -> bool:
    try:
        os.close(lock_directory(os.fsencode(directory)))
    except RunError:
        return True
    return False
