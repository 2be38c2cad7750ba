"""Checks that a server's own archive_command puts WAL into the place, by having it archive a segment."""

import time
from collections.abc import Iterator
from contextlib import suppress

from bbpipe.commands.doctor.observation import Observation
from bbpipe.commands.doctor.wal_encryption import check_wal_encryption
from bbpipe.config import Job
from bbpipe.pgconf.wal_call import WalCall, find_wal_call
from bbpipe.pgformats.lsn import format_lsn
from bbpipe.pipeline.errors import BbpipeError, spell_set
from bbpipe.pipeline.files import lies_below
from bbpipe.plan.endpoint import narrow_to_one_server
from bbpipe.plan.stores import store_at
from bbpipe.repository.location import Location, absolute_location
from bbpipe.repository.place import Place
from bbpipe.repository.series import place_of_series
from bbpipe.repository.stores.base import AbsentError
from bbpipe.repository.wal.archive import WalArchive
from bbpipe.server.commands import is_standby
from bbpipe.server.connection import Connection
from bbpipe.server.endpoint import Endpoint
from bbpipe.server.errors import INSUFFICIENT_PRIVILEGE, ServerError
from bbpipe.server.sql import connect_for_sql, system_id_of

CHECK = "WAL archive"
MAX_WAIT_SECONDS, POLL_SECONDS = 60, 0.1
_ARCHIVER = "SELECT last_archived_wal, failed_count, last_failed_wal FROM pg_stat_archiver"
_LOG_HINT = "the server's log has what archive_command said"


def check_archive(endpoint: Endpoint, job: Job, place: str | None, *, is_wanted: bool) -> Iterator[Observation]:
    """Without a place, take the one in the server's bbpipe-wal command, or the one with its WAL beside the backups.

    That the role may not make the check is then said only if the check `is_wanted`.
    """
    is_asked, is_wanted = place is not None, is_wanted or place is not None
    try:
        with connect_for_sql(narrow_to_one_server(endpoint, sql=True), None, None) as connection:
            place = place or _place_in(_push_call(connection)) or _place_beside_backups(job, connection)
            if place:
                is_asked = True
                yield from _check_same_place(job, place)
                yield from _round_trip(connection, job, place)
    except BbpipeError as error:
        if isinstance(error, ServerError) and error.sqlstate == INSUFFICIENT_PRIVILEGE:
            if is_asked and is_wanted:
                fix = "connect as a superuser, or grant this role EXECUTE on pg_switch_wal()"
                yield Observation(CHECK, "warning", f"not tried: {error.message}", fix)
        elif is_asked:
            yield Observation(CHECK, "problem", error.message, error.hint)


def _check_same_place(job: Job, place: str) -> Iterator[Observation]:
    if job.kind.makes_archives and not Location(job.target.path).is_stdio:
        path = absolute_location(job.target.path)
        if not lies_below(path, place):
            detail = f"the WAL goes to {place} and the backups to {path}, so a restore will not find the WAL"
            yield Observation("place", "problem", detail, f"{spell_set('target.path')} to {place}/{{time}}")


def _push_call(connection: Connection) -> WalCall | None:
    return find_wal_call(connection.show("archive_command"), "push")


def _place_in(push: WalCall | None) -> str | None:
    """A place that starts with a variable or ~ is known only to the server's shell."""
    with suppress(BbpipeError):
        if push and not push.location.startswith(("$", "~")):
            return absolute_location(push.location)
    return None


def _place_beside_backups(job: Job, connection: Connection) -> str | None:
    """A standby that has taken over may lack its old primary's archive_command."""
    if not job.kind.makes_archives or not (folder := place_of_series(job.target.path)):
        return None
    archive = Place(store_at(absolute_location(folder), job)).archive_of(system_id_of(connection))
    return archive.place.location if archive else None


def _round_trip(connection: Connection, job: Job, place: str) -> Iterator[Observation]:
    if is_standby(connection):
        yield Observation(
            CHECK, "warning", "not tried: a standby cannot finish a segment", "run this against the primary"
        )
        return
    archive = WalArchive(store_at(place, job), system_id_of(connection))
    uses_command = connection.show("archive_mode") != "off"
    outcome = _archive_segment(connection, job, archive, uses_command=uses_command)
    if isinstance(outcome, Observation):
        yield outcome
        return
    how = "archive_command" if uses_command else "a service"
    yield Observation(CHECK, "ok", f"{how} stored {outcome} in {place}, from where it was read back")
    if job.encryption.recipients:
        yield check_wal_encryption(archive, outcome, job, _push_call(connection) if uses_command else None)


def _archive_segment(connection: Connection, job: Job, archive: WalArchive, *, uses_command: bool) -> str | Observation:
    """Return the name of a fresh segment that has been read back, or else what is wrong."""
    place = archive.place.location
    [[_, failures, _]] = connection.query(_ARCHIVER)
    # A server that has written nothing since its last switch would not switch again.
    connection.query("SELECT txid_current()")
    end = int(connection.value("SELECT pg_switch_wal() - '0/0'", "could not finish a WAL segment"))
    segment, since = connection.value(f"SELECT pg_walfile_name('{format_lsn(end - 1)}')"), time.monotonic()
    wait_seconds = min(job.archive.wait_seconds, MAX_WAIT_SECONDS)
    while time.monotonic() - since <= wait_seconds:
        [[archived, failures_now, failed]] = connection.query(_ARCHIVER)
        is_acknowledged = uses_command and (archived or b"").decode()[:24] >= segment
        if is_acknowledged or not uses_command:
            with suppress(AbsentError):
                if not archive.read_stored(segment).header:
                    archive.walk(segment)
                return segment
        if is_acknowledged:
            detail = f"archive_command has taken {segment}, but {place} does not have it"
            return Observation(
                CHECK, "problem", detail, "check the place; a folder can be checked only where it is mounted"
            )
        if failures_now != failures:
            return Observation(CHECK, "problem", f"archive_command fails for {(failed or b'').decode()}", _LOG_HINT)
        time.sleep(POLL_SECONDS)
    fix = _LOG_HINT if uses_command else "set archive_mode and archive_command, or run `bbpipe archive`"
    return Observation(CHECK, "problem", f"{segment} has not reached {place} in {wait_seconds:g} s", fix)
