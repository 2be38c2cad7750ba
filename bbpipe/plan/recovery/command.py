"""The restore_command with which a restored server reads the archive."""

import os
import shlex
import shutil
import sys
import sysconfig

from bbpipe.config import S3, Job
from bbpipe.pipeline.errors import RunError
from bbpipe.repository.location import Location

PROGRAM = "bbpipe-wal"


def restore_command(job: Job, place: str) -> str:
    """It has the settings that find the store, but never a key."""
    words = [_program(), "fetch", place, *(f"--set={name}={value}" for name, value in _settings(job, place).items())]
    # The server puts a file's name in the place of %f, even between quotes.
    program, action, location, *options = (shlex.quote(word).replace("%", "%%") for word in words)
    return " ".join([program, action, location, "%f", "%p", *options])


def _program() -> str:
    """The one that was installed with this bbpipe. A server's PATH seldom has it."""
    folders = [os.path.dirname(os.path.realpath(sys.argv[0])), sysconfig.get_path("scripts"), *os.get_exec_path()]
    if not (path := shutil.which(PROGRAM, path=os.pathsep.join(filter(os.path.isabs, folders)))):
        raise RunError(f"{PROGRAM} is not installed beside bbpipe", "install bbpipe again")
    return path


def _settings(job: Job, place: str) -> dict[str, object]:
    settings: dict[str, object] = {
        "archive.parallel": job.archive.parallel,
        "archive.strict": job.archive.strict and "true",
    }
    if Location(place).is_remote:
        variables = os.environ
        endpoint = job.s3.endpoint or variables.get("AWS_ENDPOINT_URL_S3") or variables.get("AWS_ENDPOINT_URL") or ""
        settings["s3.endpoint"] = endpoint if "@" not in endpoint else None
        settings["s3.region"] = job.s3.region or variables.get("AWS_REGION") or variables.get("AWS_DEFAULT_REGION")
        for name in ("timeout_seconds", "retry_seconds"):
            if getattr(job.s3, name) != getattr(S3(), name):
                settings[f"s3.{name}"] = str(getattr(job.s3, name))
    return {name: value for name, value in settings.items() if value}
