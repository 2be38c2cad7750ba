"""The restore_command with which a restored server reads the archive."""

import os
import shlex
import shutil
import sys
import sysconfig
from collections.abc import Sequence

from bbpipe.config import S3, Azure, Job
from bbpipe.pgconf.archiving import SourceArchive
from bbpipe.pgconf.wal_call import find_wal_call
from bbpipe.pipeline.errors import RunError
from bbpipe.plan.stores import past_moment
from bbpipe.repository.location import Location

PROGRAM = "bbpipe-wal"


def restore_command(job: Job, place: str, identity_paths: Sequence[str]) -> str:
    """It has the settings that find the store and the identity files, but never a key."""
    words = [_program(), "fetch", place, *(f"--set={name}={value}" for name, value in _settings(job, place).items())]
    words += _key_options(job, identity_paths)
    # The server puts a file's name in the place of %f, even between quotes.
    program, action, location, *options = (shlex.quote(word).replace("%", "%%") for word in words)
    return " ".join([program, action, location, "%f", "%p", *options])


def archive_of_source(job: Job, archive_command: str) -> SourceArchive:
    """The source's own command shows the place, and whatever it takes to reach it from a server."""
    push = find_wal_call(archive_command, "push")
    if not push:
        return SourceArchive(restore_command=None)
    identities = [os.path.abspath(os.path.expanduser(path)) for path in job.encryption.identity]
    return SourceArchive(
        restore_command=push.as_fetch(_program(), _key_options(job, identities)),
        lacks_identity=push.may_encrypt and not identities,
    )


def _key_options(job: Job, identity_paths: Sequence[str]) -> list[str]:
    options = [f"--identity={path}" for path in identity_paths]
    return [*options, "--allow-plain"] if options and job.encryption.allow_plain else options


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
    if scheme := Location(place).scheme:
        section = getattr(job, scheme.section)
        own = _s3_settings(job.s3, place) if isinstance(section, S3) else _azure_settings(job.azure)
        if job.s3.as_of:
            own["as_of"] = past_moment(place, job.s3.as_of).isoformat()
        own["ca_file"] = section.ca_file and os.path.abspath(section.ca_file)
        for name in ("timeout_seconds", "retry_seconds"):
            if getattr(section, name) != getattr(type(section)(), name):
                own[name] = str(getattr(section, name))
        settings |= {f"{scheme.section}.{name}": value for name, value in own.items()}
    return {name: value for name, value in settings.items() if value}


def _s3_settings(s3: S3, place: str) -> dict[str, str | None]:
    if profile := s3.profiles.get(bucket := place.split("/")[2]):
        return {f"profiles.{bucket}": profile}
    variables = os.environ
    endpoint = s3.endpoint or variables.get("AWS_ENDPOINT_URL_S3") or variables.get("AWS_ENDPOINT_URL")
    region = s3.region or variables.get("AWS_REGION") or variables.get("AWS_DEFAULT_REGION")
    return {"endpoint": _unless_secret(endpoint), "region": region}


def _azure_settings(azure: Azure) -> dict[str, str | None]:
    from bbpipe.repository.stores.azure_account import account_and_endpoint

    account, endpoint = account_and_endpoint(azure.account, azure.endpoint)
    sas_file = azure.sas_file and os.path.abspath(azure.sas_file)
    return {"account": account, "endpoint": _unless_secret(endpoint), "sas_file": sas_file}


def _unless_secret(url: str | None) -> str | None:
    """A URL may hold a password or a token."""
    return url if url and "@" not in url and "?" not in url else None
