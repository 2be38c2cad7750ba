"""Makes sure that no server is using any part of a directory."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress

from bbpipe.pgformats.control import CONTROL_PATH
from bbpipe.pipeline.errors import RunError
from bbpipe.pipeline.files import read_if_present
from bbpipe.pipeline.host.attributes import read_text
from bbpipe.repository.claim import started_ticks
from bbpipe.repository.findings import Code, Finding
from bbpipe.repository.stores.folder import Folder
from bbpipe.workdir.tree import RootPaths, roots_of

PID_NAME = b"postmaster.pid"
_SHARED_MEMORY_LINE = 6
_TOUCH_SECONDS = 70 * 60
"""A server touches its postmaster.pid every 58 minutes. The rest allows for another host's clock."""
_SERVER_PROGRAMS = ("postgres", "postmaster")


def require_stopped(directory: bytes, roots: RootPaths, major: int) -> bytes | None:
    """Raise if a server is seen to run. Return the content of any postmaster.pid, for `unseen_server` to judge."""
    where, stale = os.fsdecode(directory), read_if_present(os.path.join(directory, PID_NAME))
    for pid, its_directory in _servers():
        if its_directory == os.path.realpath(directory):
            raise RunError(f"a server is running on {where} (process {pid})", "stop it, and run again")
        if shared := _shared_places(roots, major, its_directory):
            raise RunError(
                f"{os.fsdecode(min(shared))} belongs to the server that is running on {os.fsdecode(its_directory)}",
                f"{where} has a link to it, as after a copy with cp; lead that link to an empty folder of its own",
            )
    if _attached_processes(stale or b""):
        raise RunError(
            f"processes of a crashed server on {where} are still running: its shared memory is in use",
            "end them, and run again; `ipcs -m` shows the memory",
        )
    return stale


def unseen_server(directory: bytes, pid_file: bytes) -> Finding | None:
    """A postmaster.pid stands for a running server, perhaps in another container, until something shows its end."""
    # A server in single-user mode writes its process id with a minus.
    pid_text = pid_file.partition(b"\n")[0].strip().removeprefix(b"-")
    # A killed server leaves its shared memory behind, and that is visible only where the server ran.
    if not pid_text.isdigit() or _attached_processes(pid_file) == 0 or _is_neglected(directory):
        return None
    if started_ticks(int(pid_text)):
        why = f"process {int(pid_text)}, of its postmaster.pid, is alive"
    else:
        why = "its postmaster.pid is recent, and from another container or host"
    return Finding(
        Code.MAY_BE_RUNNING,
        f"a server may be running on {os.fsdecode(directory)}: {why}",
        "stop that server, or see that it has ended",
        "change the directory, since no server is using it",
    )


def _is_neglected(directory: bytes) -> bool:
    """Whether a running server would have touched its postmaster.pid since."""
    age_seconds = time.time() - os.stat(os.path.join(directory, PID_NAME)).st_mtime
    is_from_before_boot = age_seconds > time.clock_gettime(time.CLOCK_BOOTTIME)
    return age_seconds > _TOUCH_SECONDS or (is_from_before_boot and Folder(os.fsdecode(directory)).has_one_host())


def require_unused(wal_folder: bytes) -> None:
    """Raise if the folder is seen to be the pg_wal of a data directory that is still there."""
    for directory in (*(each for _, each in _servers()), os.path.dirname(wal_folder)):
        is_its = os.path.realpath(os.path.join(directory, b"pg_wal")) == wal_folder
        if is_its and os.path.exists(os.path.join(directory, CONTROL_PATH)):
            raise RunError(
                f"{os.fsdecode(wal_folder)} is the pg_wal of {os.fsdecode(directory)}",
                "name an empty folder for the WAL; to use that WAL, restore into its directory with --delta, "
                "or archive it with `bbpipe-wal push`",
            )


def _servers() -> Iterator[tuple[int, bytes]]:
    """Each process of a server that this user may look at, with its data directory."""
    for pid in filter(str.isdigit, os.listdir("/proc")):
        if read_text(f"/proc/{pid}/comm").strip() in _SERVER_PROGRAMS:
            with suppress(OSError):
                # In another container, the same path may be another directory.
                if os.path.samefile(directory := os.readlink(b"/proc/%b/cwd" % pid.encode()), f"/proc/{pid}/cwd"):
                    yield int(pid), directory


def _shared_places(roots: RootPaths, major: int, other_directory: bytes) -> set[bytes]:
    """The roots that another data directory uses too.

    One of another major version does not count, since each version has its own folder in a tablespace's location.
    """
    with suppress(OSError):
        if (read_if_present(os.path.join(other_directory, b"PG_VERSION")) or b"").strip() == b"%d" % major:
            ours, theirs = (set(map(os.path.realpath, each.values())) for each in (roots, roots_of(other_directory)))
            return ours & theirs
    return set()


def _attached_processes(pid_file: bytes) -> int | None:
    """How many processes have the server's System V shared memory, or None if that is not to be seen."""
    key_and_id = b" ".join(pid_file.splitlines()[_SHARED_MEMORY_LINE:][:1]).decode(errors="replace").split()
    for row in read_text("/proc/sysvipc/shm").splitlines()[1:]:
        key, number, _, _, _, _, attached, *_ = row.split()
        # The server prints a key with a high bit as a large number, and the kernel as a negative one.
        if key_and_id == [str(int(key) % (1 << 64)), number]:
            return int(attached)
    return None
