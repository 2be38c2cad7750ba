"""What bbpipe-wal can learn of its server, which tells it nothing but a file's name."""

import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass

from bbpipe.pgconf.files import DirectoryFiles
from bbpipe.pgformats.control import CONTROL_PATH, SHUT_DOWN, SHUT_DOWN_IN_RECOVERY, ControlFile, parse_control
from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.recovery import SIGNAL_FILES, STANDBY_SIGNAL, STOP_SETTINGS
from bbpipe.pgformats.settings import CONF_PATH, read_configuration
from bbpipe.pipeline.files import read_if_present

SHUTDOWN_SECONDS, LAST_SEGMENT_SECONDS = 4.0, 1.5
"""How long a push goes on after a shutdown was asked for, and after its checkpoint. The server's retries add 4 s."""
_PID_PATH = b"postmaster.pid"
_OPTION = re.compile(rb'"(?:--|-c)?([\w-]+)=([^"]*)"')
"""A setting among the postmaster's arguments, as postmaster.opts has them."""


@dataclass(frozen=True)
class CallersDirectory:
    path: str

    @classmethod
    def around(cls, wal_path: str, working_directory: str) -> "CallersDirectory":
        """The data directory in whose pg_wal `wal_path` lies, or else the working directory.

        A server runs its commands in its data directory, but pg_rewind does not.
        """
        above = cls(os.path.dirname(os.path.dirname(wal_path)))
        return above if os.path.exists(above._inside(CONTROL_PATH)) else cls(working_directory)

    @property
    def is_gone(self) -> bool:
        return not os.path.isdir(self.path)

    @property
    def is_standby(self) -> bool:
        return os.path.exists(self._inside(STANDBY_SIGNAL))

    def is_recovery_asking(self, path: str) -> bool:
        """Whether it is a server in recovery that wants a file at `path`, and not pg_rewind or a person."""
        is_server = os.path.basename(path).startswith("RECOVERY") or self.postmaster() is not None
        return is_server and any(os.path.exists(self._inside(name)) for name in SIGNAL_FILES)

    def control(self) -> ControlFile | None:
        """Its pg_control, unless that is absent or is just being written."""
        with suppress(FormatError):
            return parse_control(read_if_present(self._inside(CONTROL_PATH)) or b"")
        return None

    def system_id(self) -> int | None:
        return DirectoryFiles(os.fsencode(self.path)).system_id()

    def postmaster(self) -> bytes | None:
        """The process id and the start time of the server that runs here, if one does."""
        with suppress(OSError, ValueError, OverflowError):
            pid, _, started, *_ = (read_if_present(self._inside(_PID_PATH)) or b"").split(b"\n")
            os.kill(abs(int(pid)), 0)
            return pid + b" " + started
        return None

    def is_starting(self) -> bool:
        """Whether a server runs here that has not begun to replay, at which point it writes pg_control."""
        with suppress(OSError):
            written, started = (os.stat(self._inside(name)).st_ctime_ns for name in (CONTROL_PATH, b"postmaster.opts"))
            return written <= started and self.postmaster() is not None
        return False

    def is_tired_of_archiver(self) -> bool:
        """Whether a server here has shut down but for its archiver, and has waited long enough for that."""
        with suppress(OSError):
            if b"\nstopping" in (read_if_present(self._inside(_PID_PATH)) or b"") and (control := self.control()):
                asked, finished = (os.stat(self._inside(name)).st_mtime for name in (_PID_PATH, CONTROL_PATH))
                deadline = max(asked + SHUTDOWN_SECONDS, finished + LAST_SEGMENT_SECONDS)
                is_down = control.state in (SHUT_DOWN, SHUT_DOWN_IN_RECOVERY)
                return is_down and time.time() > deadline and self.postmaster() is not None
        return False

    def has_recovery_target(self) -> bool:
        """Whether a recovery target is set. The server itself then refuses to end its recovery early."""
        return any(self.settings(*STOP_SETTINGS))

    def target_timeline(self) -> int | None:
        """The timeline that the server is set to follow, or None for the latest."""
        [value] = self.settings("recovery_target_timeline")
        if value in ("", "latest"):
            return None
        with suppress(ValueError):
            return int(value, 16 if value.lower().startswith("0x") else 8 if value.startswith("0") else 10)
        control = self.control()
        return max(control.redo_timeline, control.minimum_recovery_timeline) if control else 1

    def settings(self, *names: str) -> list[str]:
        """The values that the server's command line or its files give these settings. One that is not set is empty."""
        arguments = read_if_present(self._inside(b"postmaster.opts")) or b""
        given = {name.decode().lower().replace("-", "_"): value for name, value in _OPTION.findall(arguments)}
        home = os.fsencode(self.path)
        configuration = read_configuration(DirectoryFiles(home), home, given.get("config_file", CONF_PATH))
        return [os.fsdecode(given.get(name, configuration.value(name)) or b"") for name in names]

    def _inside(self, path: bytes) -> bytes:
        return os.path.join(os.fsencode(self.path), path)
