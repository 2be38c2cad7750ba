"""Makes the keyring that a job's [encryption] names."""

import os
from functools import cache

from bbpipe.config import Job
from bbpipe.repository.encryption.keyring import Keyring

_keyring = cache(Keyring)
"""The runs of one command share a keyring, since an identity that comes through a pipe can be read only once."""


def keyring_of(job: Job, *, reads: bool) -> Keyring:
    """Unless the job `reads`, its identities are left out. So one config also serves the hosts that lack them."""
    settings = job.encryption
    paths = tuple(os.path.abspath(os.path.expanduser(path)) for path in settings.identity) if reads else ()
    # Leave to restore from plain text is no leave to archive any, which a restore that takes over might.
    writes_plain = settings.allow_plain and not (paths and job.kind.makes_directory)
    return _keyring(
        tuple(settings.recipients),
        paths,
        allows_plain=writes_plain,
        reads_plain=settings.allow_plain,
        may_be_shared=settings.share_recipients,
    )


def forget_keyrings() -> None:
    """Have the identity files read again."""
    _keyring.cache_clear()
