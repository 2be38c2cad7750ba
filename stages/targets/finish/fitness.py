"""Checks that a directory is fit to take a backup: that it is empty, writable and large enough."""

import os
import shutil
from collections import Counter
from collections.abc import Callable, Mapping

from bbpipe.pipeline.context import Context
from bbpipe.pipeline.errors import Problem, os_problem
from bbpipe.pipeline.host.filesystem import nearest_existing
from bbpipe.pipeline.quantities import format_bytes
from bbpipe.repository.names import JOURNAL_NAME

LOST_AND_FOUND = b"lost+found"


def unfit_directory(
    path: bytes, may_hold: Callable[[bytes], object] = lambda name: False, spared: bytes | None = None
) -> list[Problem]:
    """Why a backup cannot go there. `may_hold` names the directories that may be there if they are empty.

    `spared` is the real path of a folder that need not be empty.
    """
    shown = os.fsdecode(path)
    try:
        if os.path.lexists(path) and (stray := _first_stray(path, may_hold, spared)):
            if os.path.exists(os.path.join(path, JOURNAL_NAME)):
                stray = JOURNAL_NAME
            return [
                Problem(
                    f'directory "{shown}" exists but is not empty',
                    f'it holds "{os.fsdecode(stray)}"; choose another directory, or empty this one',
                )
            ]
    except OSError as error:
        return [os_problem("use the directory", path, error)]
    nearest = nearest_existing(path)
    if not nearest.is_dir():
        return [Problem(f"cannot create {shown}: {nearest} is not a directory", "choose another path")]
    if not os.access(nearest, os.W_OK | os.X_OK):
        hint = "check its owner and mode, and that it is mounted for writing"
        return [Problem(f"cannot write to {shown}: this user may not write in {nearest}", hint)]
    return []


def _first_stray(path: bytes, may_hold: Callable[[bytes], object], spared: bytes | None = None) -> bytes | None:
    with os.scandir(path) as entries:
        for entry in entries:
            if spared in (os.path.realpath(path), os.path.realpath(entry.path)):
                continue
            if not entry.is_dir(follow_symlinks=False):
                return entry.name
            if entry.name != LOST_AND_FOUND:
                if not may_hold(entry.name):
                    return entry.name
                if stray := _first_stray(entry.path, lambda name: False):
                    return os.path.join(entry.name, stray)
    return None


def warn_of_space(needs: Mapping[bytes, int | None], hint: str, context: Context) -> None:
    """`needs` gives the estimated bytes for each directory. Several may share a filesystem, and none need exist."""
    places: dict[int, bytes] = {}
    totals: Counter[int] = Counter()
    for path, needed_bytes in needs.items():
        places.setdefault(device := os.stat(nearest_existing(path)).st_dev, path)
        totals[device] += needed_bytes or 0
    for device, path in places.items():
        usage = shutil.disk_usage(nearest_existing(path))
        if usage.total and usage.free < totals[device]:
            context.warn(
                f"{os.fsdecode(path)} has {format_bytes(usage.free)} free, "
                f"but the backup needs about {format_bytes(totals[device])} there",
                hint,
            )
