"""Says whether the WAL is, or will be, encrypted as the job's backups are."""

from contextlib import suppress

from bbpipe.commands.doctor.observation import Observation
from bbpipe.config import Job
from bbpipe.config.load import read_config, with_settings
from bbpipe.pgconf.wal_call import WalCall
from bbpipe.pipeline.errors import UsageError
from bbpipe.plan.keys import keyring_of
from bbpipe.repository.encryption.place import PlainTextGuard
from bbpipe.repository.wal.archive import WalArchive

CHECK = "WAL encryption"
_OWN_KEYS = "give the archiver the job's recipients, with --config or --encrypt-to"


def check_wal_encryption(archive: WalArchive, segment: str, job: Job, push: WalCall | None) -> Observation:
    """`segment` has just been archived, by that call in archive_command, if there is one."""
    keyring = keyring_of(job, reads=False)
    if archive.is_encrypted(segment):
        if keyring.has_recipients(archive.recipients_of(segment)):
            return Observation(CHECK, "ok", f"{segment} is encrypted to the job's recipients")
        fix = f"{_OWN_KEYS}; one that has none of its own follows the next backup"
        return Observation(CHECK, "warning", f"{segment} is encrypted, but not to the job's recipients", fix)
    if keyring.allows_plain:
        return Observation(CHECK, "warning", "WAL stays in plain text, which the job allows", _OWN_KEYS)
    if (push and _allows_plain(push)) or _holds_anything_encrypted(archive):
        detail = "WAL is stored in plain text, and will be, though the backups are encrypted"
        return Observation(CHECK, "problem", detail, f"{_OWN_KEYS}, and take away its leave to write plain text")
    detail = "WAL is stored in plain text until the first encrypted backup gives the archiver its recipients"
    return Observation(CHECK, "warning", detail, f"take that backup, or {_OWN_KEYS}")


def _allows_plain(push: WalCall) -> bool:
    """As far as the command shows it, and its config can be read from here."""
    values = {}
    with suppress(UsageError):
        for path in push.values_of("-c", "--config"):
            values = read_config(path)
    with suppress(UsageError):
        values = with_settings(values, push.values_of("--set"))
    keys = values.get("encryption")
    return bool(push.values_of("--allow-plain")) or (isinstance(keys, dict) and keys.get("allow_plain") is True)


def _holds_anything_encrypted(archive: WalArchive) -> bool:
    try:
        PlainTextGuard(archive.place).check()
    except UsageError:
        return True
    return False
