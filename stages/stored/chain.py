"""Turns the locations that a user names into a chain of backups: one full, then its incrementals."""

import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise

from pgformats.lsn import format_lsn
from pipeline.errors import BbpipeError, RunError, UsageError
from stages.storage.base import Store
from stages.stored.backup import Backup

MAX_DEPTH = 3
"""How many folders down a place is searched for backups."""


def backups_in(place: Store, depth: int = MAX_DEPTH) -> list[Backup]:
    """Oldest first. A folder that may not be read holds none."""
    if backup := Backup.find(place):
        return [backup]
    found = []
    for folder in place.folders() if depth else []:
        try:
            found += backups_in(folder, depth - 1)
        except RunError as error:
            if not isinstance(error.__context__, (PermissionError, FileNotFoundError)):
                raise
    return sorted(found, key=lambda each: (each.started_seconds, each.glimpse.end_lsn or 0, each.store.location))


def latest_in(place: Store, before_seconds: float | None) -> Backup:
    finished = [backup for backup in backups_in(place) if backup.is_finished]
    early = [backup for backup in finished if before_seconds is None or backup.started_seconds <= before_seconds]
    if not early:
        when = f" from before {format_time(before_seconds)}" if before_seconds and finished else ""
        raise RunError(f"{place.location} holds no finished backup{when}", "see what is there with `bbpipe list`")
    return early[-1]


def is_parent(parent: Backup, child: Backup) -> bool:
    system_ids = {parent.glimpse.system_id, child.glimpse.system_id} - {None}
    return len(system_ids) <= 1 and parent.label.start == child.label.parent_start


def parent_among(candidates: Sequence[Backup], child: Backup) -> Backup | None:
    """Backups of an idle standby can share their start. Any of them will do, so take the nearest to a full one."""
    parents = []
    for backup in candidates:
        with suppress(BbpipeError):
            if backup.store.location != child.store.location and backup.is_finished and is_parent(backup, child):
                parents.append(backup)
    return min(parents, key=lambda each: each.label.parent_start.lsn if each.label.parent_start else -1, default=None)


def complete_chain(backups: list[Backup]) -> list[Backup]:
    """Check their order, and add the ancestors that lie beside the first."""
    for parent, child in pairwise(backups):
        if not is_parent(parent, child):
            cause = "is a full backup, so it cannot follow" if not child.label.parent_start else "does not build on"
            raise UsageError(
                f"{child.store.location} {cause} {parent.store.location}",
                "name one full backup and then its incrementals, oldest first; `bbpipe list` shows each one's parent",
            )
    chain = list(backups)
    neighbours = backups_in(chain[0].store.parent(), 1) if chain[0].label.parent_start else []
    while wanted := chain[0].label.parent_start:
        if not (found := parent_among(neighbours, chain[0])):
            raise RunError(
                f"{chain[0].store.location} builds on a backup that started at {format_lsn(wanted.lsn)}, "
                "and no such backup lies beside it",
                "name all the backups of the chain, oldest first",
            )
        neighbours.remove(found)
        chain.insert(0, found)
    return chain


def format_time(seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))
