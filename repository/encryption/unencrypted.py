"""Keeps plain text from a job that has an identity: anyone who can write to the store could have put it there.

History files are exempt. They hold no data, never expire, and can be read without a key even when they are encrypted.
"""

from collections.abc import Iterable

from bbpipe.pipeline.errors import Choice, IdentityError, encodable
from bbpipe.repository.backup import Backup
from bbpipe.repository.encryption.keyring import Keyring
from bbpipe.repository.findings import Code, Finding

_TAKE_IT = Choice("use it all the same", {"encryption.allow_plain": "true"})
_HINT = "if it is from before encryption was turned on, add --allow-plain; if not, someone may have planted it"


def plain_backups(backups: Iterable[Backup], keyring: Keyring) -> list[Finding]:
    """The finding for the last of them that is refused, if any is."""
    plain = [each for each in backups if keyring.refuses_plain and each.has_plain_data]
    return [unencrypted(each.store.location) for each in plain[-1:]]


def unencrypted(what: str) -> Finding:
    return Finding(Code.UNENCRYPTED, _message(what), _HINT, facts={"location": encodable(what)}, choices=[_TAKE_IT])


def unencrypted_error(what: str) -> IdentityError:
    return IdentityError(_message(what), _HINT)


def _message(what: str) -> str:
    return f"an identity was given, but {what} is not encrypted"
