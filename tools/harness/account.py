"""The account that servers run under, and scratch directories that it can use."""

import os
import pwd
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

# /tmp is often a tmpfs, where direct I/O and syncs prove nothing.
SCRATCH_ROOT = Path("/var/tmp")


@cache
def server_account() -> pwd.struct_passwd:
    """The current user, unless that is root, which PostgreSQL refuses."""
    if os.geteuid() != 0:
        return pwd.getpwuid(os.geteuid())
    with suppress(KeyError):
        return pwd.getpwnam("postgres")
    return pwd.getpwnam("nobody")


def as_server_account() -> list[str]:
    """A command prefix that switches to the server's account."""
    if os.geteuid() != 0:
        return []
    account = server_account()
    return ["setpriv", f"--reuid={account.pw_uid}", f"--regid={account.pw_gid}", "--clear-groups"]


def give_to_server(path: Path) -> None:
    """Makes the server's account the owner of a file or tree."""
    account = server_account()
    subprocess.run(["chown", "-hR", f"{account.pw_uid}:{account.pw_gid}", path], check=True)


def make_server_dir(path: Path) -> Path:
    """Creates a directory, and any missing parents, for the server's account."""
    if not path.parent.exists():
        make_server_dir(path.parent)
    path.mkdir(exist_ok=True)
    account = server_account()
    os.chown(path, account.pw_uid, account.pw_gid)
    return path


def start_removal(path: Path) -> subprocess.Popen[bytes]:
    """A worker of bbpipe-wal outlives its server for a moment, and may still push WAL or give up its hold."""
    script = 'rm -rf --one-file-system "$0" 2>/dev/null || { sleep 2; rm -rf --one-file-system "$0"; }'
    return subprocess.Popen(["sh", "-c", script, path])


def remove_tree(path: Path) -> None:
    assert start_removal(path).wait() == 0, f"cannot remove {path}"


@contextmanager
def scratch_dir(remove: Callable[[Path], None] = remove_tree) -> Iterator[Path]:
    """A directory on a real disk that belongs to the server's account, removed afterwards."""
    path = make_server_dir(Path(tempfile.mkdtemp(prefix="bbpipe-", dir=SCRATCH_ROOT)))
    path.chmod(0o755)
    try:
        yield path
    finally:
        remove(path)
