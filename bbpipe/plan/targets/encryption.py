"""Decides whether a tar backup is encrypted, and refuses one that would be plain text by mistake."""

import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from bbpipe.pipeline.errors import UsageError
from bbpipe.pipeline.ring import Ring
from bbpipe.plan.base import Plan
from bbpipe.plan.place import place_of_target
from bbpipe.repository.encryption.place import PlainTextGuard, is_newest_wal_encrypted, look_seconds, share_recipients
from bbpipe.repository.marker import readable_marker
from bbpipe.repository.place import Place
from bbpipe.repository.stores.base import ClosedError, Store
from bbpipe.repository.wal.archive import WalArchive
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
            for place in _places_to_guard(plan):
                PlainTextGuard(place.store, place.depth).check()
        return None
    if store and plan.job.source.manifest == "off":
        raise UsageError("an encrypted backup needs a manifest, which says who it is", "leave out source.manifest")
    if store and not keyring.allows_plain:
        _hand_over_recipients(plan)
    from bbpipe.stages.encrypted_backup import EncryptedBackup

    plan.choices.append(f"encryption: age, to {keyring.shown_recipients}")
    return EncryptedBackup(keyring)


def _places_to_guard(plan: Plan) -> list[Place]:
    """The target's place, and the one further up whose WAL archive it shares, if it has none of its own."""
    place = place_of_target(plan)
    with suppress(ClosedError):
        if not (place.is_presumed or WalArchive.all_in(place.store)):
            above = Place.around(place.store)
            if WalArchive.all_in(above.store):
                return [place, above]
    return [place]


def _hand_over_recipients(plan: Plan) -> None:
    """An encrypted backup shuts plain text out of its place, so an archiver that has no keys must get them first.

    A whole recipient lets the store's owner forge objects. So it is stored only where an archiver may need it.
    """
    place, recipients = _places_to_guard(plan)[-1], plan.keyring.recipients
    shared = marker.recipients if (marker := readable_marker(place.store)) else []
    if set(shared) == set(recipients) or not (shared or _may_archive_plain_text(plan, place)):
        return
    plan.notice(f"an archiver without recipients of its own now encrypts WAL to {plan.keyring.shown_recipients} too")
    if plan.is_dry_run:
        return
    share_recipients(place.store, recipients)
    # None of the WAL that this backup needs is then stored in plain text.
    time.sleep(look_seconds(place.store))


def _may_archive_plain_text(plan: Plan, place: Place) -> bool:
    if (is_encrypted := is_newest_wal_encrypted(place.store)) is not None:
        return not is_encrypted
    if (source := plan.job.source).type == "backup" or place.is_presumed:
        return False
    from bbpipe.plan.endpoint import endpoint_of
    from bbpipe.stages.server.connection import Connection

    with Connection(endpoint_of(source), None, sql=source.type != "replication") as connection:
        return connection.show("archive_mode") != "off"


def encrypted_into(rings: Sequence[Ring], backup: "EncryptedBackup", *, has_several_lanes: bool, **rules: Any) -> Chain:
    """`rules` are the fields of `ObjectRules`."""
    from bbpipe.stages.encrypt import EncryptedSplice, EncryptSink, ObjectRules

    stream = EncryptedSplice(Splice(rings, has_several_lanes=has_several_lanes), backup, ObjectRules(**rules))
    return Chain(partial(EncryptSink, stream))
