"""bbpipe list: shows the backups under a folder or prefix, and what their WAL can recover."""

import argparse
import time
from collections.abc import Callable

from bbpipe.commands.list_wal import describe_archives, print_archive
from bbpipe.commands.output import print_json, print_table, print_text
from bbpipe.commands.settings import place_of, store_settings_of
from bbpipe.display.base import Display
from bbpipe.pgformats.lsn import format_lsn
from bbpipe.pipeline.errors import Worded
from bbpipe.pipeline.quantities import format_age, format_bytes
from bbpipe.plan.keys import keyring_of
from bbpipe.plan.stores import store_at
from bbpipe.repository.catalog import Catalog, format_time
from bbpipe.repository.known_backup import KnownBackup
from bbpipe.repository.liveness import is_being_written
from bbpipe.repository.place import Place
from bbpipe.repository.stores.base import Store
from bbpipe.repository.stores.parallel import in_parallel

_VERBOSE_COLUMNS = ("label", "started", "start LSN", "end LSN")


class Listed(Worded, frozen=True, kw_only=True):
    location: str
    finished: bool
    running: bool | None
    """Whether an unfinished backup is still being written. None if that cannot be told from this host."""
    time: str
    """When the backup started."""
    end_time: str | None
    age_seconds: int | None
    major: int | None
    bytes: int
    """The size as stored, after any compression."""
    format: str
    label: str | None = None
    incremental: bool | None = None
    parent: str | None = None
    timeline: int | None = None
    start_lsn: str | None = None
    end_lsn: str | None = None
    problem: str | None = None
    """Why the backup cannot be restored."""
    doubt: str | None = None
    """Why the backup may lack rows."""
    damaged_pages: dict[str, list[int]] | None = None
    id: str | None = None
    system_id: str | None = None
    """The system identifier is given as text, since many JSON readers would round so large a number."""
    encrypted: bool = False
    recipients: tuple[str, ...] = ()
    """The first letters of each."""

    @property
    def state(self) -> str:
        if self.problem:
            return f"damaged: {self.problem}"
        if not self.finished:
            return {True: "running", False: "unfinished, dead", None: "unfinished"}[self.running]
        if self.damaged_pages is not None:
            return "finished, with damaged pages"
        return "finished, may lack rows" if self.doubt else "finished"


def main(options: argparse.Namespace) -> int:
    job = store_settings_of(options)
    place = Place(store_at(place_of(options, options.location), job), keyring_of(job, reads=True))
    if options.identity:
        place.keyring.identities()
    catalog, backups = place.catalog, place.catalog.backups
    archives = list(describe_archives(place)) if options.wal or not options.json else []
    if place.is_one_backup and backups[0].parent:
        catalog = Place.around(place.store, place.keyring).with_neighbours(backups[0])
    for problem in (*catalog.unseen, *catalog.clock_problems(), *place.problems):
        Display(verbose=False).show_problem("warning", problem)
    rows = [] if options.wal else _describe_all(backups, catalog, place.store)
    if options.json:
        print_json(archives if options.wal else rows)
        return 0
    if not options.wal:
        _print_backups(rows, place.location, verbose=options.verbose)
    for archive in archives:
        print_text("")
        print_archive(archive, place.location)
    return 0


def _print_backups(rows: list[Listed], place: str, *, verbose: bool) -> None:
    def short(location: str) -> str:
        return location.removeprefix(f"{place}/")

    columns: dict[str, Callable[[Listed], object]] = {
        "backup": lambda row: short(row.location),
        "label": lambda row: row.label,
        "started": lambda row: row.time,
        "ended": lambda row: row.end_time,
        "age": lambda row: None if row.age_seconds is None else format_age(row.age_seconds),
        "size": lambda row: format_bytes(row.bytes),
        "format": lambda row: f"{row.format}+age" if row.encrypted else row.format,
        "version": lambda row: row.major,
        "cluster": lambda row: row.system_id,
        "timeline": lambda row: row.timeline,
        "start LSN": lambda row: row.start_lsn,
        "end LSN": lambda row: row.end_lsn,
        "parent": lambda row: short(row.parent or "(not found)") if row.incremental else None,
        "state": lambda row: row.state,
    }
    names = [name for name in columns if verbose or name not in _VERBOSE_COLUMNS]
    print_table([names, *([str(columns[name](row) or "") for name in names] for row in rows)])


def _describe_all(backups: list[KnownBackup], catalog: Catalog, place: Store) -> list[Listed]:
    # Without a record, a backup's version takes a request. A cluster has only one, so its last sound backup is asked.
    samples = {each.system_id: each for each in backups if each.system_id and each.is_finished and not each.trouble}
    majors = dict(zip(samples, in_parallel(place, lambda backup: backup.major, list(samples.values())), strict=True))
    return [_describe(backup, catalog, majors.get(backup.system_id or 0)) for backup in backups]


def _describe(backup: KnownBackup, catalog: Catalog, major: int | None) -> Listed:
    stored, parent = backup.stored, catalog.parent_of(backup)
    ended_seconds = backup.earliest_end_seconds if backup.is_finished else None
    compressions = [archive.compression for archive in stored.archives.values() if archive.compression]
    return Listed(
        location=backup.location,
        finished=backup.is_finished,
        time=format_time(backup.started_seconds),
        running=False if backup.is_finished else is_being_written(stored),
        end_time=format_time(ended_seconds) if ended_seconds else None,
        age_seconds=max(0, int(time.time() - ended_seconds)) if ended_seconds else None,
        major=backup.record.major if backup.record else major,
        bytes=backup.stored_bytes,
        format="plain" if stored.is_plain else "+".join(["tar", *compressions[:1]]),
        label=backup.label,
        incremental=backup.parent is not None if backup.start else None,
        parent=parent.location if parent else None,
        timeline=backup.start.timeline if backup.start else None,
        start_lsn=format_lsn(backup.start.lsn) if backup.start else None,
        end_lsn=format_lsn(backup.end_lsn) if backup.end_lsn else None,
        problem=catalog.flaw(backup) if backup.is_finished else None,
        doubt=backup.doubt,
        damaged_pages=backup.damaged_pages,
        id=backup.id,
        system_id=str(backup.system_id) if backup.system_id else None,
        encrypted=stored.is_encrypted,
        recipients=backup.recipients,
    )
