"""A wrong clock for one program, by libfaketime."""

from functools import cache
from pathlib import Path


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
        "NO_FAKE_STAT": "1",
        "PYTHONPATH": str(Path(__file__).with_name("faketime_site")),
    }
