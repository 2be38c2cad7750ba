"""Decides whether a tar backup is encrypted, and refuses one that would be plain text by mistake."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from bbpipe.pipeline.errors import RunError, UsageError
from bbpipe.pipeline.ring import Ring
from bbpipe.plan.base import Plan
from bbpipe.repository.encryption.place import PlainTextGuard, newest_wal, place_with_wal
from bbpipe.repository.stores.base import Store
from bbpipe.stages.chain import Chain
from bbpipe.stages.splice import Splice

# Only a job that encrypts loads `cryptography`.
if TYPE_CHECKING:
    from bbpipe.stages.encrypted_backup import EncryptedBackup


def plan_encryption(plan: Plan, store: Store | None) -> "EncryptedBackup | None":
    """`store` is the target's, or None for stdout."""
    keyring = plan.keyring
    if not keyring.encrypts:
        if store and not keyring.allows_plain:
            PlainTextGuard.for_backup(store, _levels_in_place(plan.series)).check()
        return None
    if store and plan.job.source.manifest == "off":
        raise UsageError("an encrypted backup needs a manifest, which says who it is", "leave out source.manifest")
    with suppress(RunError):
        if store and (place := place_with_wal(store)) and (segment := newest_wal(place, encrypted=False)):
            plan.warn(
                f"the newest archived WAL, {segment}, is not encrypted",
                "give archive_command or the service the recipients too; without them, it is refused from now on",
            )
    from bbpipe.stages.encrypted_backup import EncryptedBackup

    plan.choices.append(f"encryption: age, to {', '.join(f'{each}...' for each in keyring.short_recipients)}")
    return EncryptedBackup(keyring)


def _levels_in_place(series: str | None) -> int:
    """How deep a backup lies in its place, which is the folder above {time}, or else the backup's parent folder."""
    _, _, after_time = (series or "").replace("{{time}}", "").partition("{time}")
    return 1 + after_time.count("/")


def encrypted_into(rings: Sequence[Ring], backup: "EncryptedBackup", *, has_several_lanes: bool, **rules: Any) -> Chain:
    """`rules` are the fields of `ObjectRules`."""
    from bbpipe.stages.encrypt import EncryptedSplice, EncryptSink, ObjectRules

    stream = EncryptedSplice(Splice(rings, has_several_lanes=has_several_lanes), backup, ObjectRules(**rules))
    return Chain(partial(EncryptSink, stream))
