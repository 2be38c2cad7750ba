"""Keeps a copy out of the data directory of its own running source."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from bbpipe.config import Job
from bbpipe.pgconf.files import DirectoryFiles
from bbpipe.pipeline.errors import UsageError
from bbpipe.plan.settle import local_paths


def refuse_target_inside(job: Job, source_system_id: Callable[[], int | None]) -> None:
    """The source is asked for its identifier only if the target lies in some running server's directory."""
    own = os.path.realpath(job.target.path)
    for path in local_paths(job):
        for folder in Path(os.path.realpath(path)).parents:
            if str(folder) != own and (system_id := _running_cluster_in(folder)) and system_id == source_system_id():
                raise UsageError(
                    f"{path} is inside the data directory {folder}, so that server's backups would hold it",
                    "choose a path outside it",
                )


def _running_cluster_in(folder: Path) -> int | None:
    """The system identifier, if the folder is the data directory of a server that runs."""
    with suppress(OSError):
        if (folder / "postmaster.pid").exists():
            return DirectoryFiles(bytes(folder)).system_id()
    return None
