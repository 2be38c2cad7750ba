"""Runs bbpipe as a user does: the installed command, in a process of its own."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self

from harness.trees import is_running
from harness.waiting import wait_until
from harness.warm import WARM_STARTS

PRELOAD_VARIABLE = "BBPIPE_TEST_PRELOAD"
ONE_SHOT = ("--set=source.retries=0", "--set=target.resume=false")
"""For a clone that is to fail at the first break, and keep nothing."""


def program_path(program: str | Path = "bbpipe") -> Path:
    """A name is one of the installed commands. A path, such as `release_program` gives, stands for itself."""
    return program if isinstance(program, Path) else Path(sys.executable).with_name(program)


@dataclass(frozen=True)
class Result:
    returncode: int
    stdout_bytes: bytes
    stderr: str

    @property
    def stdout(self) -> str:
        return self.stdout_bytes.decode(errors="replace")

    @property
    def report(self) -> Any:
        """What --json printed."""
        return json.loads(self.stdout)


class Running:
    """A command in the background, in its own process group. `with` kills it if it outlives the block.

    `env` adds to the environment. `wrapper` is a command prefix, such as `deny_syscall()` or
    `as_server_account()`. Output goes to files, so a run never waits for its reader.
    """

    def __init__(
        self,
        *args: object,
        env: Mapping[str, object] | None = None,
        input: str | bytes | None = None,
        wrapper: Sequence[str] = (),
        cwd: Path | None = None,
        program: str | Path = "bbpipe",
    ) -> None:
        self._stdout, self._stderr = (tempfile.TemporaryFile() for _ in range(2))  # noqa: SIM115
        with _file_with(input) as stdin:
            self.process = subprocess.Popen(
                [*wrapper, str(program_path(program)), *map(str, args)],
                stdin=stdin,
                stdout=self._stdout,
                stderr=self._stderr,
                env=_environment_with(env),
                cwd=cwd,
                start_new_session=True,
            )
        self.pid = self.process.pid

    @property
    def stderr(self) -> str:
        """What it has said so far."""
        return _contents(self._stderr).decode(errors="replace")

    def descendants(self) -> dict[int, str]:
        """The title that `ps` shows for each process below this one, by pid."""
        titles = {}
        for pid in process_tree(self.pid)[1:]:
            with suppress(OSError):
                title = Path(f"/proc/{pid}/cmdline").read_text(errors="replace")
                titles[pid] = title.replace("\0", " ").strip()
        return titles

    def stage_pids(self) -> dict[str, int]:
        """By the name that `ps` shows, the supervisor's among them."""
        return {title.removeprefix("bbpipe: "): pid for pid, title in self.descendants().items()}

    def signal_stage(self, name: str, number: int) -> None:
        os.kill(self.stage_pids()[name], number)

    def send_signal(self, number: int) -> None:
        self.process.send_signal(number)

    def kill(self) -> None:
        """Ends all its processes at once, and waits until the last has let go of the target."""
        pids = self.descendants()
        os.killpg(self.pid, signal.SIGKILL)
        self.process.wait()
        wait_until(lambda: not any(map(is_running, pids)), "every process to end")

    def wait(self, timeout_seconds: float = 120) -> Result:
        return Result(self.process.wait(timeout_seconds), _contents(self._stdout), self.stderr)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self.process.poll() is None:
            os.killpg(self.pid, signal.SIGKILL)
            self.process.wait()
        self._stdout.close()
        self._stderr.close()


def bbpipe(*args: object, check: bool = True, timeout_seconds: float = 120, **options: Any) -> Result:
    """Runs to the end, with the options of `Running`. Unless `check` is off, it must exit with 0."""
    result = run_to_end(*args, timeout_seconds=timeout_seconds, **options)
    assert "Traceback (most recent call last)" not in result.stderr, result.stderr
    assert result.returncode == 0 or not check, f"exit code {result.returncode}:\n{result.stderr}"
    return result


def run_to_end(*args: object, timeout_seconds: float, **options: Any) -> Result:
    """As `bbpipe`, but judges nothing."""
    if result := _run_warm(args, timeout_seconds, **options):
        return result
    with Running(*args, **options) as running:
        return running.wait(timeout_seconds)


def process_tree(root: int) -> list[int]:
    """A process, followed by all its descendants."""
    children: dict[int, list[int]] = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            parent = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1]
            children.setdefault(int(parent), []).append(int(pid))
    tree = [root]
    for member in tree:
        tree.extend(children.get(member, []))
    return tree


def _run_warm(
    args: Sequence[object],
    timeout_seconds: float,
    env: Mapping[str, object] | None = None,
    input: str | bytes | None = None,
    wrapper: Sequence[str] = (),
    cwd: Path | None = None,
    program: str | Path = "bbpipe",
) -> Result | None:
    command = [*wrapper, str(program_path(program)), *map(str, args)]
    with _file_with(input) as stdin, tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        code = WARM_STARTS.run(command, _environment_with(env), cwd, [stdin, stdout, stderr], timeout_seconds)
        return None if code is None else Result(code, _contents(stdout), _contents(stderr).decode(errors="replace"))


def _environment_with(env: Mapping[str, object] | None) -> dict[str, str]:
    added = {name: str(value) for name, value in (env or {}).items()}
    return os.environ | {"LD_PRELOAD": os.environ.get(PRELOAD_VARIABLE, "")} | added


def _file_with(content: str | bytes | None) -> IO[bytes]:
    file = tempfile.TemporaryFile()  # noqa: SIM115
    file.write(content.encode() if isinstance(content, str) else content or b"")
    file.seek(0)
    return file


def _contents(file: IO[bytes]) -> bytes:
    return os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0)


def plain_run(dsn: str, path: Path, *options: str) -> list[str]:
    """The arguments for a copy into a directory, without what `clone` adds to the defaults."""
    settings = ["source.type=replication", f"source.dsn={dsn}", "target.type=directory", f"target.path={path}"]
    return ["run", "--config=/dev/null", *(f"--set={setting}" for setting in settings), *options]
