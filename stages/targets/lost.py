"""The error for a tar backup that has lost an archive before its commit."""

from bbpipe.pipeline.errors import RunError


def lost_archive(location: str, name: str) -> RunError:
    return RunError(
        f"{name} was removed from {location}, or changed there, while the backup was being written",
        "look for a clean-up job or a lifecycle rule that reaches that place, and run again",
    )
