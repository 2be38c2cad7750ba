"""Tries identities against what a place holds, so that a lost key is found before a restore needs it."""

from collections.abc import Iterator

from bbpipe.commands.doctor.observation import Observation
from bbpipe.config import Job
from bbpipe.pipeline.errors import BbpipeError, UsageError
from bbpipe.plan.keys import keyring_of
from bbpipe.plan.stores import store_at
from bbpipe.repository.completeness import encrypted_damage
from bbpipe.repository.known_backup import KnownBackup
from bbpipe.repository.location import absolute_location
from bbpipe.repository.place import Place
from bbpipe.repository.stores.base import in_parallel
from bbpipe.repository.wal.archive import WalArchive
from bbpipe.repository.wal.index import Index

CHECK = "identity"
MAX_FINDINGS = 20


def check_identity(job: Job, location: str | None) -> Iterator[Observation]:
    """Every object of every backup is tried, and the first and last segment in each 4 GiB of WAL."""
    if not location:
        raise UsageError("an identity is tried against a place", "name that with --place")
    place, keyring = store_at(absolute_location(location), job), keyring_of(job, reads=True)
    try:
        keyring.identities()
        found = Place(place, keyring)
        backups = [backup for backup in found.catalog.backups if backup.is_finished and backup.stored.is_encrypted]
        outcomes = [outcome for archive in found.archives for outcome in _try_segments(archive)]
        errors = list(filter(None, [*in_parallel(place, _try_backup, backups), *outcomes]))
    except BbpipeError as error:
        yield Observation(CHECK, "problem", error.message, error.hint)
        return
    yield from (Observation(CHECK, "problem", error.message, error.hint) for error in errors[:MAX_FINDINGS])
    if not (backups or outcomes):
        yield Observation(CHECK, "problem", f"{place.location} holds nothing encrypted to try it on", "check the place")
    elif not errors:
        tried = f"all {len(backups)} encrypted backup(s), and the {len(outcomes)} encrypted segment(s) that were tried"
        yield Observation(CHECK, "ok", f"opens {tried}, in {place.location}")


def _try_backup(backup: KnownBackup) -> BbpipeError | None:
    try:
        findings = encrypted_damage(backup.stored)
    except BbpipeError as error:
        return error
    return backup.stored.damage(findings[0]) if findings else None


def _try_segments(archive: WalArchive) -> list[BbpipeError | None]:
    """An outcome for each encrypted segment that was tried."""
    index = Index(archive)

    def try_folder(folder: str) -> list[BbpipeError | None]:
        segments, outcomes = list(index.fullest_in(folder).values()), list[BbpipeError | None]()
        for stored in dict.fromkeys(segments[:1] + segments[-1:]):
            try:
                if archive.from_fullest(stored.segment, archive.is_encrypted) and (outline := index.outline(stored)):
                    archive.require_key(outline)
                    outcomes.append(None)
            except BbpipeError as error:
                outcomes.append(error)
        return outcomes

    folders = [folder for timeline in index.timelines for folder in index.folders_of(timeline)]
    return [outcome for outcomes in in_parallel(archive.store, try_folder, folders) for outcome in outcomes]
