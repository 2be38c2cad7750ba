"""bbpipe list: shows the backups under a folder or prefix, and what their WAL can recover."""

import argparse
from contextlib import suppress

from bbpipe.commands.list_wal import describe_archives, print_archive
from bbpipe.commands.running import print_json, print_table, print_text, store_settings_of
from bbpipe.display.base import Display
from bbpipe.pgformats.lsn import format_lsn
from bbpipe.pipeline.errors import BbpipeError, Worded
from bbpipe.pipeline.quantities import format_bytes
from bbpipe.plan.keys import keyring_of
from bbpipe.plan.stores import store_at
from bbpipe.repository.catalog import Catalog, format_time
from bbpipe.repository.location import absolute_location
from bbpipe.repository.member import Member


class Listed(Worded, frozen=True, kw_only=True):
    location: str
    finished: bool
    time: str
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
            return "unfinished"
        return "finished, may lack rows" if self.doubt else "finished"


def main(options: argparse.Namespace) -> int:
    job = store_settings_of(options)
    place, keyring = store_at(absolute_location(options.location), job), keyring_of(job, reads=True)
    if options.identity:
        keyring.identities()
    catalog = Catalog.of(place, keyring=keyring)
    members = catalog.members
    archives = list(describe_archives(catalog)) if options.wal or not options.json else []
    if [member.location for member in members] == [place.location] and members[0].parent:
        catalog = Catalog.beside(members[0])
    for problem in (*catalog.unseen, *catalog.clock_problems()):
        Display(verbose=False).show_problem("warning", problem)
    rows = [] if options.wal else [_describe(member, catalog) for member in members]
    if options.json:
        print_json(archives if options.wal else rows)
        return 0
    if not options.wal:
        _print_backups(rows, place.location)
    for archive in archives:
        print_text("")
        print_archive(archive, place.location)
    return 0


def _print_backups(rows: list[Listed], place: str) -> None:
    def short(location: str) -> str:
        return location.removeprefix(f"{place}/")

    header = ["backup", "label", "time", "size", "format", "start LSN", "end LSN", "parent", "state"]
    cells = [
        [
            short(row.location),
            row.label or "",
            row.time,
            format_bytes(row.bytes),
            f"{row.format}+age" if row.encrypted else row.format,
            row.start_lsn or "",
            row.end_lsn or "",
            short(row.parent or "(not found)") if row.incremental else "",
            row.state,
        ]
        for row in rows
    ]
    print_table([header, *cells])


def _describe(member: Member, catalog: Catalog) -> Listed:
    backup, parent = member.backup, catalog.parent_of(member)
    size = sum(item.size for item in backup.items.values())
    with suppress(OSError, BbpipeError):
        size = sum(entry.size for entry in backup.walk()) if backup.is_plain else size
    compressions = [archive.compression for archive in backup.archives.values() if archive.compression]
    return Listed(
        location=member.location,
        finished=member.is_finished,
        time=format_time(member.started_seconds),
        bytes=size,
        format="plain" if backup.is_plain else "+".join(["tar", *compressions[:1]]),
        label=member.label,
        incremental=member.parent is not None if member.start else None,
        parent=parent.location if parent else None,
        timeline=member.start.timeline if member.start else None,
        start_lsn=format_lsn(member.start.lsn) if member.start else None,
        end_lsn=format_lsn(member.end_lsn) if member.end_lsn else None,
        problem=catalog.flaw(member) if member.is_finished else None,
        doubt=member.doubt,
        id=member.id,
        system_id=str(member.system_id) if member.system_id else None,
        encrypted=backup.is_encrypted,
        recipients=member.recipients,
    )
