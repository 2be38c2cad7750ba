"""Runs a program where it can write only to the scratch folder, and can reach no other process or host.

bubblewrap gives it namespaces of its own, and a root folder that has only the system's programs, read-only. So it sees
no other server's files or socket, no backup, and no key.
"""

import json
import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from bbpipe.contracts.directives import Owner
from bbpipe.operations.drill.scratch import Scratch
from bbpipe.pipeline.errors import RunError
from bbpipe.pipeline.host.attributes import read_number

RUN_FOLDER = Path("/bbpipe-drill")
"""The name of `Scratch.run` inside the sandbox. It is short, since a socket's path must be."""

_AS_ROOT = "run the drill as root; for its timer, add User=root under [Service] with `systemctl edit bbpipe-drill`"
_SYSTEM_FOLDERS = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc")
_ISOLATION = (
    *("--unshare-pid", "--unshare-net", "--unshare-ipc", "--die-with-parent", "--new-session"),
    *(word for folder in _SYSTEM_FOLDERS for word in ("--ro-bind-try", folder, folder)),
    *("--dev", "/dev", "--proc", "/proc", "--chdir", "/"),
)


class Confined:
    """A program that runs in a sandbox. When it ends, so does all that it has started."""

    def __init__(self, process: subprocess.Popen[bytes], init_pid: int | None) -> None:
        self.process = process
        self._init_pid = init_pid

    def end(self, number: int) -> int:
        """Send it a signal, wait until it has gone, and return its exit status."""
        if self._init_pid and self.process.poll() is None:
            # The sandbox's first process heeds only SIGKILL, which ends all in it. The program is in its process group.
            send = os.kill if number == signal.SIGKILL else os.killpg
            with suppress(ProcessLookupError):
                send(self._init_pid, number)
        return self.process.wait()


class Sandbox:
    def __init__(self, scratch: Scratch, readable: Sequence[Path]) -> None:
        self._scratch = scratch
        self._readable = [path.absolute() for path in readable if path != Path("/")]
        self._stand_ins: dict[Path, Path] = {}
        # The real account may be known only to a directory service, which the sandbox cannot reach.
        (scratch.run / "passwd").write_text(f"postgres:x:{scratch.owner.uid}:{scratch.owner.gid}::/:/bin/sh\n")
        scratch.give_away(scratch.run / "passwd")

    @staticmethod
    def require_support(owner: Owner, *, is_started_by_root: bool) -> None:
        """Try a sandbox. Root needs no user namespace for it, which any other user does."""
        if not shutil.which("bwrap"):
            raise RunError("bubblewrap, which makes the sandbox, is missing", "install the package bubblewrap")
        command = ["bwrap", *_ISOLATION, *as_owner(owner), "true"]
        if not is_started_by_root:
            command = [*as_owner(owner, has_groups=True), "bwrap", *_ISOLATION, "true"]
        trial = subprocess.run(command, capture_output=True, text=True, errors="backslashreplace")
        if not trial.returncode:
            return
        cause, hint = "this host allows no sandbox", f"allow user namespaces, or {_AS_ROOT}"
        if is_started_by_root:
            hint = "in a container, allow it to make namespaces"
        elif read_number("/proc/sys/kernel/apparmor_restrict_unprivileged_userns"):
            cause, hint = "AppArmor denies this user the namespaces for a sandbox", _AS_ROOT
        raise RunError(f"{cause} ({trial.stderr.strip()})", hint)

    def add_stand_in(self, path: Path) -> bool:
        """From the next start on, let that path lead to a new folder in the scratch. False if it does already."""
        if path in self._stand_ins:
            return False
        folder = Path(tempfile.mkdtemp(prefix="new-", dir=self._scratch.tablespaces))
        self._stand_ins[path] = self._scratch.give_away(folder)
        return True

    def start(self, command: Sequence[str], *, stdin: IO[bytes] | int, output: IO[bytes]) -> Confined:
        scratch = self._scratch
        mounts = {path: ("--ro-bind", path) for path in self._readable}
        mounts |= {path: ("--bind", folder) for path, folder in self._stand_ins.items()}
        mounts |= {scratch.path: ("--bind", scratch.path), RUN_FOLDER: ("--bind", scratch.run)}
        mounts[Path("/etc/passwd")] = ("--ro-bind", scratch.run / "passwd")
        # Sorted, a folder comes before all that lies in it. Without --dir, only root could enter its parents.
        words = [str(word) for path in sorted(mounts) for word in ("--dir", path.parent, *mounts[path], path)]
        environment = {"PATH": os.defpath} | {
            name: os.environ[name] for name in {"LD_LIBRARY_PATH"} & os.environ.keys()
        }
        reading_end, writing_end = os.pipe()
        with open(reading_end, "rb") as info:
            with open(writing_end, "wb"):
                options = [*_ISOLATION, *words, "--remount-ro", "/", "--info-fd", str(writing_end)]
                process = subprocess.Popen(
                    [shutil.which("bwrap") or "bwrap", *options, *as_owner(scratch.owner), *command],
                    stdin=stdin,
                    stdout=output,
                    stderr=output,
                    env=environment,
                    pass_fds=[writing_end],
                    process_group=0,
                )
            return Confined(process, json.loads(info.read() or "{}").get("child-pid"))


def as_owner(owner: Owner, *, has_groups: bool = False) -> list[str]:
    """The prefix by which root hands a command to the owner."""
    if os.geteuid():
        return []
    groups = "--init-groups" if has_groups else "--clear-groups"
    return ["setpriv", f"--reuid={owner.uid}", f"--regid={owner.gid}", groups]
