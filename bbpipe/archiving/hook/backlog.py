"""Archives the WAL that a standby still had waiting when it was a primary.

A shutdown does not wait long for the store. With archive_mode = on, a server that then starts as a standby runs no
archiver, and drops that WAL at a restartpoint. The new primary may have dropped it already.
"""

import os
import subprocess
import threading
from collections.abc import Callable
from contextlib import suppress

from bbpipe.archiving.hook.data_directory import CallersDirectory
from bbpipe.pgconf.wal_call import filled_in, find_wal_call
from bbpipe.pgformats.settings import is_true
from bbpipe.pipeline import outlet
from bbpipe.pipeline.files import list_if_present
from bbpipe.repository.wal.names import WAL_FILE

FIRST_PAUSE_SECONDS, MAX_PAUSE_SECONDS = 1.0, 30.0


class LeftBacklog:
    """It runs the server's own archive_command, which alone is known to have the right keys, if that is a push."""

    def __init__(self, directory: CallersDirectory, is_promoting: Callable[[], bool]) -> None:
        self._directory = directory
        self._is_promoting = is_promoting
        self._statuses = os.path.join(directory.path, "pg_wal", "archive_status")
        self._closed = threading.Event()

    def start(self) -> None:
        if not (names := self._waiting()):
            return
        mode, command = self._directory.settings("archive_mode", "archive_command")
        if is_true(mode) and find_wal_call(command, "push"):
            outlet.notice(f"archiving {len(names)} file(s) that this server left waiting as a primary")
            threading.Thread(target=self._drain, args=[command, names], name="backlog").start()

    def close(self) -> None:
        self._closed.set()

    def _waiting(self) -> list[str]:
        ready = (name.removesuffix(".ready") for name in list_if_present(self._statuses) if name.endswith(".ready"))
        return sorted(filter(WAL_FILE.fullmatch, ready))

    def _drain(self, command: str, names: list[str]) -> None:
        for name in names:
            status, pause_seconds = os.path.join(self._statuses, name), FIRST_PAUSE_SECONDS
            while os.path.exists(f"{status}.ready"):
                # A promoted server's own archiver does the rest.
                if self._closed.is_set() or self._is_promoting():
                    return
                with suppress(OSError):
                    if self._archive(command, name):
                        os.rename(f"{status}.ready", f"{status}.done")
                        break
                self._closed.wait(pause_seconds)
                pause_seconds = min(2 * pause_seconds, MAX_PAUSE_SECONDS)

    def _archive(self, command: str, name: str) -> bool:
        command = filled_in(command, name, f"pg_wal/{name}")
        return subprocess.call(["/bin/sh", "-c", command], cwd=self._directory.path) == 0
