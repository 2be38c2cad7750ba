"""Decides whether a tar backup is encrypted, and refuses one that would be plain text by mistake."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from bbpipe.pipeline.errors import UsageError
from bbpipe.pipeline.ring import Ring
from bbpipe.plan.base import Plan
from bbpipe.plan.place import place_of_target
from bbpipe.plan.targets.handover import hand_over_recipients
from bbpipe.repository.encryption.place import PlainTextGuard
from bbpipe.repository.place import Place
from bbpipe.repository.stores.base import ClosedError, Store
from bbpipe.repository.wal.archive import WalArchive
from bbpipe.stages.deferred.map_log import MapLog
from bbpipe.stages.sinks.chain import Chain
from bbpipe.stages.sinks.splice import Splice

# Only a job that encrypts loads `cryptography`.
if TYPE_CHECKING:
    from bbpipe.stages.deferred.encrypted_backup import EncryptedBackup


def plan_encryption(plan: Plan, store: Store | None, map_log: MapLog | None) -> "EncryptedBackup | None":
    """`store` is the target's, or None for stdout."""
    keyring = plan.keyring
    if not keyring.encrypts:
        if store and not keyring.allows_plain:
            for place in _places_to_guard(plan):
                PlainTextGuard(place.store, place.depth).check()
        return None
    if store and plan.job.source.manifest == "off":
        raise UsageError("an encrypted backup needs a manifest, which says who it is", "leave out source.manifest")
    if store and keyring.may_be_shared:
        hand_over_recipients(plan, _places_to_guard(plan)[-1])
    from bbpipe.stages.deferred.encrypted_backup import EncryptedBackup

    plan.choices.append(f"encryption: age, to {keyring.shown_recipients}")
    return EncryptedBackup(keyring, map_log)


def _places_to_guard(plan: Plan) -> list[Place]:
    """The target's place, and the one further up whose WAL archive it shares, if it has none of its own."""
    place = place_of_target(plan)
    with suppress(ClosedError):
        if not (place.is_presumed or WalArchive.all_in(place.store)):
            above = Place.around(place.store)
            if WalArchive.all_in(above.store):
                return [place, above]
    return [place]


def encrypted_into(rings: Sequence[Ring], backup: "EncryptedBackup", *, has_several_lanes: bool, **rules: Any) -> Chain:
    """`rules` are the fields of `ObjectRules`."""
    from bbpipe.stages.sinks.encrypt import EncryptedSplice, EncryptSink, ObjectRules

    stream = EncryptedSplice(Splice(rings, has_several_lanes=has_several_lanes), backup, ObjectRules(**rules))
    return Chain(partial(EncryptSink, stream))
