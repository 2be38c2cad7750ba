"""Decides what a job holds against `expire`."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from bbpipe.config import Job
from bbpipe.config.kind import JobKind
from bbpipe.pipeline import outlet
from bbpipe.pipeline.errors import RedoError, RunError
from bbpipe.pipeline.messages import Notice
from bbpipe.plan.base import Plan
from bbpipe.repository.hold import key_of
from bbpipe.repository.holding import Holding, RecoveryHold, end_recovery, new_hold
from bbpipe.repository.known_backup import KnownBackup
from bbpipe.repository.names import STAMP, STORED_MANIFEST_NAME, is_expired
from bbpipe.repository.place import Place
from bbpipe.repository.renewal import Holds
from bbpipe.repository.stores.base import AbsentError, Store, in_parallel


def hold_chain(plan: Plan, chain: Sequence[KnownBackup]) -> None:
    """Hold the backups that a job reads or builds on, and the WAL from the last one's start.

    `expire` marks a backup and then reads the holds. This writes the hold and then looks for the mark. So at least one
    of the two sees the other.
    """
    if plan.is_dry_run:
        return
    plan.notices += _take(plan.holds, chain, chain[-1:], _activity(plan.job))
    for backup, is_going in zip(chain, in_parallel(chain[-1].stored.store, _is_going, chain), strict=True):
        if is_going:
            raise RedoError(f"{backup.location} is being removed", "use another backup; `bbpipe list` shows them")


def hold_for_recovery(plan: Plan) -> None:
    """Hold the WAL that the run has held so far, until the restored directory has recovered."""
    for holding in plan.holds.holdings:
        # If the run could not write its own hold, the user has been told.
        if holding.hold.wal_start and holding.is_written:
            try:
                RecoveryHold(holding.place, holding.hold.system_id, plan.job.target.path).take(holding.hold.wal_start)
            except RunError as error:
                outlet.tell(unheld_notice(holding.place.location, error))


def end_holds_of_copy(backup: KnownBackup, directory: str) -> None:
    """Give up the WAL that is held for a directory that was restored from this backup, and will not recover further."""
    with suppress(RunError):
        for _, place in _places_of([backup]):
            end_recovery(place, directory)


@contextmanager
def holding_all(backups: Sequence[KnownBackup], activity: str, *, dry_run: bool) -> Iterator[None]:
    """For a command that goes through a whole place: hold these backups and their WAL during the block."""
    holds, backups = Holds(), [] if dry_run else [each for each in backups if each.is_finished]
    try:
        for notice in _take(holds, backups, backups, activity):
            outlet.tell(notice)
        holds.start_renewing()
        yield
    finally:
        holds.release()


def _take(
    holds: Holds, backups: Sequence[KnownBackup], with_wal: Sequence[KnownBackup], activity: str
) -> Iterator[Notice]:
    """Take one hold for each place and cluster. Yield a notice for each place that does not allow it."""
    places: dict[str, Store] = {}
    groups: dict[tuple[str, int | None], list[KnownBackup]] = defaultdict(list)
    for backup, place in _places_of(backups):
        places[place.location] = place
        groups[place.location, backup.system_id].append(backup)
    for (location, system_id), group in groups.items():
        starts = [each.start for each in group if each.start and each in with_wal]
        wal_start = min(starts, key=lambda start: (start.timeline, start.lsn), default=None)
        hold = new_hold(activity, system_id=system_id, backups=frozenset(map(key_of, group)), wal_start=wal_start)
        try:
            holds.take(Holding(places[location], hold))
        except RunError as error:
            yield unheld_notice(location, error)


def _places_of(backups: Sequence[KnownBackup]) -> Iterator[tuple[KnownBackup, Store]]:
    """Pair each backup with its place, and also with that of its WAL archive if that lies further up."""
    alike: dict[tuple[str, int | None], list[KnownBackup]] = defaultdict(list)
    for backup in backups:
        # Finding a place takes several requests, and the backups of one series or one folder share theirs.
        series, is_stamped = STAMP.subn("{time}", backup.location)
        alike[series if is_stamped else backup.stored.store.parent().location, backup.system_id].append(backup)
    for (_, system_id), group in alike.items():
        place = Place.around(group[0].stored.store)
        archive = place.archive_of(system_id) if system_id else None
        yield from ((backup, place.store) for backup in group)
        if archive and archive.place.location != place.location:
            yield from ((backup, archive.place) for backup in group)


def unheld_notice(location: str, error: RunError) -> Notice:
    return Notice(
        "notice",
        f"this run cannot tell `bbpipe expire` what it needs of {location}: {error.message}",
        "do not expire that place meanwhile",
    )


def _is_going(backup: KnownBackup) -> bool:
    stored = backup.stored
    with suppress(AbsentError):
        names = stored.store.items()
        return (
            is_expired(names)
            or not names
            or (STORED_MANIFEST_NAME in stored.items and STORED_MANIFEST_NAME not in names)
        )
    return True


def _activity(job: Job) -> str:
    if not job.kind.reads_stored:
        return "an incremental backup"
    if job.target.sandboxed:
        return "a drill"
    return {JobKind.COPY: "a copy", JobKind.MERGE: "a merge", JobKind.VERIFY: "a verify"}.get(job.kind, "a restore")
