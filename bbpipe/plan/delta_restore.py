"""Plans the restore of a chain of backups into a directory that holds most of it already."""

import dataclasses
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress

from msgspec.structs import replace

from bbpipe.pgformats.archives import MAIN, is_listed
from bbpipe.pgformats.control import CONTROL_BYTES, CONTROL_PATH, parse_control
from bbpipe.pgformats.errors import FormatError
from bbpipe.pgformats.relations import whole_path
from bbpipe.pipeline.errors import DamageError
from bbpipe.plan.base import Plan
from bbpipe.plan.delta import DeltaPlan
from bbpipe.repository.known_backup import KnownBackup
from bbpipe.repository.location import Location
from bbpipe.stages.filters.essentials import WAL_HINT
from bbpipe.stages.sinks.chain import Link
from bbpipe.stages.sources.stored.reading import Reading
from bbpipe.workdir.delta.rules import settle_against_backup
from bbpipe.workdir.journal_format import Origin
from bbpipe.workdir.tree import roots_of


def plan_delta_restore(plan: Plan, backups: Sequence[KnownBackup], chain: Sequence[Reading], origin: Origin) -> Link:
    """Fit the readings to a delta, and return the filter for each lane."""
    workdir, newest = plan.workdir, chain[-1]
    assert workdir
    origin = replace(origin, system_id=origin.system_id or _read_system_id(plan, backups[-1]))
    settle_against_backup(workdir, origin, _local_folders(backups))
    if newest.wal_ranges and (record := backups[-1].record) and not record.has_wal:
        # A reader would find that only at the end, when the directory has been changed.
        raise DamageError(f"{backups[-1].location} was taken without its WAL", WAL_HINT)
    delta = DeltaPlan(plan)
    if listing := newest.listing:
        folders = set[bytes]()
        for path in listing:
            delta.present.expect(whole_path(path))
            while (path := os.path.dirname(path)) and path not in folders:
                folders.add(path)
        # A plain backup may have anything in its pg_wal, which no manifest lists.
        workdir.may_come = lambda path: (
            path in listing or path in folders or (newest.backup.is_plain and not is_listed(path))
        )
    else:
        delta.present.expect_all()
    for reading in chain:
        assert reading.needs
        reading.needs = dataclasses.replace(reading.needs, present=delta.present, own_pages=delta.own_pages)
        backup, has_hashes = reading.backup, reading.mapped and reading.mapped.map.seed is not None
        if not (has_hashes or backup.label.parent_start):
            plan.notice(f"{backup.store.location} has no map of its pages, so all of it is read and compared")
    return delta.filter()


def _read_system_id(plan: Plan, backup: KnownBackup) -> int:
    """Before 17, a backup that bbpipe did not take may name its cluster only in its last file."""
    stored = backup.stored
    if MAIN in stored.archives:
        plan.notice(f"{backup.location} was read once more, to learn which cluster it is of")
        with stored.looking() as files:
            content = files.content(CONTROL_PATH, CONTROL_BYTES)
        with suppress(FormatError):
            return parse_control(content or b"").system_id
    raise stored.damage("its pg_control is missing or damaged")


def _local_folders(backups: Sequence[KnownBackup]) -> Iterator[str]:
    for stored in (backup.stored for backup in backups if Location(backup.location).is_local):
        yield stored.store.location
        if stored.is_plain:
            yield from map(os.fsdecode, roots_of(os.fsencode(stored.store.location)).values())
