"""A wrong clock for one program, by libfaketime."""

import ctypes
import os
from functools import cache
from pathlib import Path

_SHARED_NAME = "bbpipe-faketime"


@cache
def find_libfaketime() -> Path | None:
    folders = [*Path("/usr/lib").glob("*/faketime"), Path("/usr/lib64/faketime"), Path("/usr/lib/faketime")]
    libraries = (folder / "libfaketimeMT.so.1" for folder in folders)
    return next((library for library in libraries if library.exists()), None)


def clock_environment(days_ahead: int) -> dict[str, str]:
    """The variables that put a program's clock so many days ahead, or behind if that is negative."""
    if not days_ahead:
        return {}
    return {
        "LD_PRELOAD": str(find_libfaketime()),
        "FAKETIME": f"{days_ahead:+}d",
        "FAKETIME_DONT_FAKE_MONOTONIC": "1",
        "FAKETIME_SHARED": _shared_names(),
        "NO_FAKE_STAT": "1",
        "PYTHONPATH": str(Path(__file__).with_name("faketime_site")),
    }


@cache
def _shared_names() -> str:
    """A semaphore and some memory for all programs, which stay in /dev/shm.

    libfaketime would otherwise make a pair for each, named by its process id, and leave that behind at a hasty exit.
    Another account's program that gets the same id later then exits with 1, which a recovery takes for the WAL's end.
    """
    name = f"{_SHARED_NAME}-{os.geteuid()}"
    ctypes.CDLL(None).sem_open(f"/{name}".encode(), os.O_CREAT, 0o666, 1)
    with open(f"/dev/shm/{name}", "ab") as memory:
        memory.truncate(4096)
    for path in (f"/dev/shm/sem.{name}", f"/dev/shm/{name}"):
        os.chmod(path, 0o666)
    return f"/{name} /{name}"
