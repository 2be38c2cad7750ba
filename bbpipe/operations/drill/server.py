"""The private server that a drill starts on its copy."""

import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

from psycopg.conninfo import make_conninfo

from bbpipe.operations.drill.programs import Programs
from bbpipe.operations.drill.sandbox import Confined, Sandbox
from bbpipe.operations.drill.scratch import Scratch
from bbpipe.operations.drill.server_settings import FORCED, PORT, settings_for
from bbpipe.operations.drill.wal_hatch import RESTORE_COMMAND, WalHatch
from bbpipe.pgconf.files import DirectoryFiles
from bbpipe.pgformats.lsn import format_lsn
from bbpipe.pgformats.recovery import RECOVERY_SIGNAL, STOP_SETTINGS, with_settings
from bbpipe.pgformats.settings import AUTO_CONF_PATH, read_configuration
from bbpipe.pgformats.wal import History
from bbpipe.pipeline.errors import DamageError, Problem, RunError

POLL_SECONDS, PROGRESS_SECONDS = 0.02, 30
_LOG_END_BYTES = 1 << 16
_STATUS_LINE = 7
"""The line of postmaster.pid, counted from 0, that says whether the server is open."""
_NEW_TABLESPACE = re.compile(rb'WAL redo at \S+ for Tablespace/CREATE: \d+ "(/.*)"')
_FORGET_SESSION_SETTINGS = (
    "UPDATE pg_catalog.pg_db_role_setting SET setconfig = "
    "(SELECT array_agg(each) FROM unnest(setconfig) AS each WHERE each ~ '^(search_path=|[^=]*[.])')"
)
"""What a database sets for its sessions could hide damage, or stop a check. Only what queries may need is left."""
_OPEN_CLOSED_DATABASES = (
    "UPDATE pg_catalog.pg_database SET datallowconn = true WHERE NOT datallowconn AND datname <> 'template0'"
)
"""The checks would pass over a database that allows no connections."""


class PrivateServer:
    """Call `recover`, then `let_in_checks`, and then connect to `conninfo`. `cleanup` ends the server."""

    def __init__(
        self, programs: Programs, sandbox: Sandbox, scratch: Scratch, own_settings: dict[str, str], cleanup: ExitStack
    ) -> None:
        self._programs = programs
        self._sandbox = sandbox
        self._scratch = scratch
        self._own_settings = own_settings
        self._cleanup = cleanup
        self._hatch: WalHatch | None = None
        self._role = f"bbpipe_drill_{os.urandom(4).hex()}"
        self._log = cleanup.enter_context(scratch.log.open("a+b"))
        self._run_fd = os.open(scratch.run, os.O_PATH)
        cleanup.callback(os.close, self._run_fd)

    @property
    def connection_options(self) -> dict[str, str]:
        """Going through a descriptor keeps the socket's path short, wherever the scratch folder is."""
        host = f"/proc/{os.getpid()}/fd/{self._run_fd}"
        return {"host": host, "port": str(PORT), "user": self._role, "options": ""}

    def conninfo(self, dbname: str) -> bytes:
        options = self.connection_options | {"target_session_attrs": "any", "client_encoding": "SQL_ASCII"}
        quoted = re.sub(r"['\\]", r"\\\g<0>", dbname)
        return os.fsencode(f"{make_conninfo('', hostaddr='', **options)} dbname='{quoted}'")

    def recover(self, last_lsn: int | None, say: Callable[[str], None]) -> None:
        """Return once the server is open. `last_lsn` is that of the last record in the archive, or of the target."""
        settings = self._configure()
        while not self._start(say):
            # Replay makes a tablespace at the path that it had. In the sandbox, a scratch folder can take that path.
            made = _NEW_TABLESPACE.search(self._log_end())
            if not (made and self._sandbox.add_stand_in(Path(os.fsdecode(made[1])))):
                raise self._failure("the server did not recover")
            say(f"the WAL makes a tablespace in {os.fsdecode(made[1])}; going on with a scratch folder in its place")
        # A server that has a target fails unless it gets there. One without takes a bad record for the end.
        has_target = any(settings.get(name) for name in STOP_SETTINGS)
        if last_lsn is not None and not has_target and (end_lsn := self._promoted_lsn()) <= last_lsn:
            message = f"recovery ended at {format_lsn(end_lsn)}, though the archive goes on to {format_lsn(last_lsn)}"
            raise DamageError(message, "check the archive with `bbpipe verify`, and take a new backup")

    def let_in_checks(self) -> None:
        """Make a superuser. No role of the copy is known to be one, so that takes a restart in single-user mode."""
        if self._running.end(signal.SIGINT):
            raise self._failure("the server did not stop cleanly")
        with tempfile.TemporaryFile() as statement:
            lines = [f"CREATE ROLE {self._role} SUPERUSER LOGIN", _FORGET_SESSION_SETTINGS, _OPEN_CLOSED_DATABASES]
            statement.writelines(f"{line}\n".encode() for line in lines)
            statement.seek(0)
            single = self._launch(statement, "--single", "--exit_on_error=on", "--default_transaction_read_only=off")
        if single.process.wait() or not self._start(lambda text: None):
            raise self._failure("the server did not start again after its recovery")

    def _configure(self) -> dict[str, str]:
        data, run = self._scratch.data, self._scratch.run
        copy = read_configuration(DirectoryFiles(bytes(data)), bytes(data))
        recovers = (data / RECOVERY_SIGNAL.decode()).exists()
        settings = settings_for(copy, data, self._programs.major, recovers=recovers) | self._own_settings
        if recovers:
            # A restore that writes recovery.signal also writes this setting, after any of the source's.
            self._hatch = WalHatch(self._scratch, copy.value("restore_command"), self._cleanup)
            settings["restore_command"] = RESTORE_COMMAND
        files = {
            data / AUTO_CONF_PATH.decode(): with_settings(b"archive_mode = off\n", settings),
            run / "postgresql.conf": b"",
            run / "pg_ident.conf": b"",
            run / "pg_hba.conf": f"local all {self._role} trust\n".encode(),
        }
        for path, content in files.items():
            path.write_bytes(content)
            self._scratch.give_away(path)
        return settings

    def _launch(self, stdin: IO[bytes] | int, *mode: str) -> Confined:
        self._log_start = self._log.seek(0, os.SEEK_END)
        command = [str(self._programs.bindir / "postgres"), *mode, "-D", str(self._scratch.data)]
        command += [f"--{name}={value}" for name, value in FORCED.items()]
        if mode:
            # No one can drop this database, and roles belong to all.
            command.append("template0")
        self._running: Confined = self._sandbox.start(command, stdin=stdin, output=self._log)
        self._cleanup.callback(self._running.end, signal.SIGKILL)
        return self._running

    def _start(self, say: Callable[[str], None]) -> bool:
        """Wait until the server is open. Return False if it has ended instead."""
        process, said = self._launch(subprocess.DEVNULL).process, time.monotonic()
        while process.poll() is None:
            if self._is_open():
                return True
            if not self._hatch:
                time.sleep(POLL_SECONDS)
                continue
            self._hatch.serve(POLL_SECONDS)
            if time.monotonic() - said > PROGRESS_SECONDS and self._hatch.last_segment:
                say(f"replaying {self._hatch.last_segment}")
                said = time.monotonic()
        return False

    def _is_open(self) -> bool:
        with suppress(FileNotFoundError, IndexError):
            return (self._scratch.data / "postmaster.pid").read_bytes().split(b"\n")[_STATUS_LINE].strip() == b"ready"
        return False

    def _promoted_lsn(self) -> int:
        newest = max((self._scratch.data / "pg_wal").glob("*.history"))
        timeline = int(newest.stem, 16)
        return History.parse(timeline, newest.read_bytes()).start_of(timeline)

    def _log_end(self) -> bytes:
        """The last lines that the server has logged since its latest start."""
        self._log.seek(max(self._log_start, self._log.seek(0, os.SEEK_END) - _LOG_END_BYTES))
        return self._log.read()

    def _failure(self, message: str) -> RunError:
        lines = self._log_end().decode(errors="backslashreplace").splitlines()
        first = next((number for number, line in enumerate(lines) if line.startswith(("FATAL", "PANIC"))), -5)
        said = [Problem(f"the server: {line}") for line in lines[first:][:5]]
        if self._hatch and self._hatch.trouble:
            said.insert(0, Problem(self._hatch.trouble))
        return RunError(message, "the lines below say why; --keep keeps the copy and its log", more=said)
