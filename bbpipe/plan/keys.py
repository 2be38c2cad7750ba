"""Makes the keyring that a job's [encryption] names."""

import os
from functools import cache

from bbpipe.config import Job
from bbpipe.repository.encryption.keyring import Keyring


def keyring_of(job: Job, *, reads: bool) -> Keyring:
    """Unless the job `reads`, its identities are left out. So one config also serves the hosts that lack them."""
    settings = job.encryption
    paths = tuple(os.path.abspath(os.path.expanduser(path)) for path in settings.identity) if reads else ()
    # Leave to restore from plain text is no leave to archive any, which a restore that takes over might.
    writes_plain = settings.allow_plain and not (paths and job.kind.makes_directory)
    return _keyring(tuple(settings.recipients), paths, writes_plain, settings.allow_plain, settings.share_recipients)


def forget_keyrings() -> None:
    """Have the identity files read again."""
    _keyring.cache_clear()


@cache
def _keyring(
    recipients: tuple[str, ...],
    identity_paths: tuple[str, ...],
    writes_plain: bool,
    reads_plain: bool,
    may_be_shared: bool,
) -> Keyring:
    """The runs of one command share it, since an identity that comes through a pipe can be read only once."""
    return Keyring(
        recipients, identity_paths, allows_plain=writes_plain, reads_plain=reads_plain, may_be_shared=may_be_shared
    )
