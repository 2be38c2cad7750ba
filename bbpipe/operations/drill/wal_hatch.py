"""Passes WAL into the sandbox.

The server there has no network and no key. So its restore_command only names the file, through a pipe, and the drill
runs the real command outside, just as the restore has written it.
"""

import os
import select
import subprocess
from contextlib import ExitStack

from bbpipe.operations.drill.sandbox import RUN_FOLDER
from bbpipe.operations.drill.scratch import Scratch
from bbpipe.pgconf.wal_call import filled_in
from bbpipe.repository.wal.names import WAL_FILE

_ABSENT, _TROUBLE = 1, 200
_PATHS = ("pg_wal/RECOVERYXLOG", "pg_wal/RECOVERYHISTORY")
RESTORE_COMMAND = f"echo %f %p > {RUN_FOLDER}/asked && read code < {RUN_FOLDER}/answered && exit $code; exit {_TROUBLE}"


class WalHatch:
    def __init__(self, scratch: Scratch, real_command: str, cleanup: ExitStack) -> None:
        self._scratch = scratch
        self._real_command = real_command
        self._asked, self._answered = (self._open_pipe(name, cleanup) for name in ("asked", "answered"))
        self.last_segment: str | None = None
        self.trouble: str | None = None
        """What the real command said, if it has failed."""

    def serve(self, timeout_seconds: float) -> None:
        """Answer the server's next request, if one comes in that time."""
        if select.select([self._asked], [], [], timeout_seconds)[0]:
            name, _, path = os.read(self._asked, 4096).decode(errors="replace").strip().partition(" ")
            code = self._fetch(name, path) if WAL_FILE.fullmatch(name) and path in _PATHS else _TROUBLE
            os.write(self._answered, b"%d\n" % code)

    def _fetch(self, name: str, path: str) -> int:
        command = filled_in(self._real_command, name, path)
        done = subprocess.run(
            command, shell=True, cwd=self._scratch.data, stdin=subprocess.DEVNULL, capture_output=True
        )
        if done.returncode == 0:
            self._scratch.give_away(self._scratch.data / path)
            self.last_segment = name
        elif done.returncode != _ABSENT:
            self.trouble = done.stderr.decode(errors="backslashreplace").strip()
            return _TROUBLE
        return done.returncode

    def _open_pipe(self, name: str, cleanup: ExitStack) -> int:
        os.mkfifo(path := self._scratch.run / name, 0o600)
        # With both ends open here, neither side waits for the other to open it.
        fd = os.open(self._scratch.give_away(path), os.O_RDWR)
        cleanup.callback(os.close, fd)
        return fd
