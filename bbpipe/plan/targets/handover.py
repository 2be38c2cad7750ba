"""An encrypted backup shuts plain text out of its place, so an archiver that has no keys must be handed them first."""

import time

from bbpipe.pgconf.wal_call import find_wal_call
from bbpipe.plan.base import Plan
from bbpipe.repository.encryption.place import is_newest_wal_encrypted, look_seconds, share_recipients
from bbpipe.repository.marker import Marker, readable_marker
from bbpipe.repository.place import Place


def hand_over_recipients(plan: Plan, place: Place) -> None:
    marker, keyring = readable_marker(place.store) or Marker(), plan.keyring
    is_series = bool(plan.series)
    if marker.has_keys_of_series and not is_series:
        # A backup that is taken by hand for someone else must not give them the WAL, nor take it from its owner.
        if set(marker.recipients) != set(keyring.recipients):
            plan.notice("the WAL stays encrypted to the recipients of the place's regular backups")
        return
    if (set(marker.recipients), marker.has_keys_of_series) == (set(keyring.recipients), is_series):
        return
    # The server is asked in any case, so that a job which cannot reach it changes nothing.
    command = _archive_command(plan)
    if not (marker.recipients or _may_lack_keys(place, command)):
        return
    plan.notice(f"an archiver without recipients of its own now encrypts WAL to {keyring.shown_recipients}")
    if not plan.is_dry_run:
        share_recipients(place.store, keyring.recipients, is_series=is_series)
        # None of the WAL that this backup needs is then stored in plain text.
        time.sleep(look_seconds(place.store))


def _may_lack_keys(place: Place, command: str | None) -> bool:
    """A whole recipient lets the store's owner forge objects. So it is stored only where an archiver may need it."""
    push = find_wal_call(command or "", "push")
    if (is_encrypted := is_newest_wal_encrypted(place.store)) is not None:
        return not is_encrypted or (push is not None and not push.may_encrypt)
    if place.is_presumed:
        return push is not None and push.location == place.location
    return command is not None


def _archive_command(plan: Plan) -> str | None:
    """None if the source is no server that archives."""
    if plan.job.kind.reads_stored:
        return None
    from bbpipe.plan.endpoint import endpoint_of
    from bbpipe.server.connection import Connection

    with Connection(endpoint_of(plan.job.source), None, sql=plan.is_over_sql) as connection:
        return None if connection.show("archive_mode") == "off" else connection.show("archive_command")
