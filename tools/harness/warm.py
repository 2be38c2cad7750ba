"""Spares most short commands their imports, which are the largest part of what a test costs.

Such a command is forked from a parent that has imported bbpipe, and runs the installed script in a session of its own.
That would hide a fault in the order of imports, so a command starts as usual when, in a run of the tests, it first
gets an option or a store.
"""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

PROGRAMS = [str(Path(sys.executable).with_name(name)) for name in ("bbpipe", "bbpipe-basebackup")]
OPTION_NAME = re.compile(r"--set=[\w.]+|--[\w-]+|-\w")
LATE_VARIABLES = ("AWS_", "AZURE_", "BBPIPE_", "NO_PROXY", "no_proxy", "PG", "PYTEST_", "XDG_")
"""The names of those that nothing reads before the imports are done. Any other may matter to an interpreter's start."""
STORE_LIBRARIES = {"botocore": "AWS_ENDPOINT_URL", "azure": "AZURE_STORAGE_SERVICE_ENDPOINT"}
"""They make each fork dearer, so only a command that has the variable gets a parent with the library."""


class Parent:
    """A `warm_parent` process. It ends when its socket is closed."""

    def __init__(self, environment: Mapping[str, str], left_out: Sequence[str]) -> None:
        self._link, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        command = [sys.executable, "-P", str(Path(__file__).with_name("warm_parent.py")), str(theirs.fileno())]
        # Python sets up its streams by their kind, and those of the commands will be files.
        with theirs, tempfile.TemporaryFile() as file:
            self._process = subprocess.Popen(
                [*command, *left_out],
                stdin=file,
                stdout=file,
                env=environment,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def run(self, request: Mapping[str, object], streams: Sequence[IO[bytes]], timeout_seconds: float) -> int:
        self._link.settimeout(None)
        socket.send_fds(self._link, [json.dumps(request).encode()], [stream.fileno() for stream in streams])
        pid = int(self._link.recv(16))
        self._link.settimeout(timeout_seconds)
        try:
            return int(self._link.recv(16))
        except BaseException:
            with suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
            raise

    def close(self) -> None:
        self._link.close()
        self._process.kill()
        self._process.wait()


class WarmStarts:
    """Only the tests allow them. The benchmark, `tools/history` and the demo start every command as a user does."""

    def __init__(self) -> None:
        self.is_allowed = False
        self._environment: dict[str, str] = {}
        self._parents: dict[tuple[str, ...], Parent] = {}
        self._marks = Path()
        self._busy = threading.Lock()
        # A pool's processes would all talk to the same parent.
        os.register_at_fork(after_in_child=lambda: setattr(self, "is_allowed", False))

    def open(self, marks: Path) -> None:
        """Takes the present environment for that of the parents. A sanitizer's is never theirs.

        The folder `marks` is where all the workers of a run note what has had its ordinary start.
        """
        self._marks = marks
        self._environment = os.environ | {"LD_PRELOAD": ""}

    def close(self) -> None:
        while self._parents:
            self._parents.popitem()[1].close()

    def run(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        cwd: Path | None,
        streams: Sequence[IO[bytes]],
        timeout_seconds: float,
    ) -> int | None:
        """The command's exit code, or None if it has to start the ordinary way."""
        base = self._environment
        if not self.is_allowed or command[0] not in PROGRAMS or base.keys() - environment.keys():
            return None
        variables = {name: value for name, value in environment.items() if base.get(name) != value}
        if not all(name.startswith(LATE_VARIABLES) for name in variables):
            return None
        left_out = tuple(library for library, name in STORE_LIBRARIES.items() if name not in variables)
        options = [found[0] for word in command if (found := OPTION_NAME.match(word))]
        subcommand = [word for word in command[1:2] if word.isalpha()]
        uses = [*options, " ".join(left_out)]
        marks = [self._marks / " ".join([Path(command[0]).name, *subcommand, use])[:200] for use in uses]
        if new := [mark for mark in marks if not mark.exists()]:
            for mark in new:
                mark.touch()
            return None
        if not self._busy.acquire(blocking=False):
            return None
        try:
            # A parent that is interrupted in the middle of a command is not used again.
            parent = self._parents.pop(left_out, None) or Parent(base, left_out)
            request = {"command": command, "variables": variables, "cwd": os.path.abspath(cwd or ".")}
            try:
                code = parent.run(request, streams, timeout_seconds)
            except BaseException as error:
                parent.close()
                if isinstance(error, TimeoutError):
                    raise subprocess.TimeoutExpired(command, timeout_seconds) from None
                raise
            self._parents[left_out] = parent
            return code
        finally:
            self._busy.release()


WARM_STARTS = WarmStarts()
