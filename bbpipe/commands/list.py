"""bbpipe list: the backups under a folder or prefix."""

import argparse
from contextlib import suppress

import msgspec

from bbpipe.commands.running import print_json, print_table, s3_of
from bbpipe.plan.settle import absolute_location
from bbpipe.plan.stores import store_at
from pgformats.lsn import format_lsn
from pipeline.errors import DamageError, Worded, encodable
from pipeline.quantities import format_bytes
from stages.stored.backup import Backup
from stages.stored.chain import backups_in, format_time, parent_among


class Listed(Worded, frozen=True, kw_only=True):
    location: str
    finished: bool
    time: str
    bytes: int
    """As stored."""
    format: str
    label: str | None = None
    incremental: bool | None = None
    parent: str | None = None
    timeline: int | None = None
    start_lsn: str | None = None
    end_lsn: str | None = None
    problem: str | None = None


def main(options: argparse.Namespace) -> int:
    place = store_at(absolute_location(options.location), s3_of(options))
    backups = backups_in(place)
    rows = [_describe(backup, backups) for backup in backups]
    if options.json:
        print_json(rows)
        return 0

    def short(location: str) -> str:
        return location.removeprefix(f"{place.location}/")

    header = ["backup", "label", "time", "size", "format", "start LSN", "end LSN", "parent", "state"]
    cells = [
        [
            short(row.location),
            row.label or "",
            row.time,
            format_bytes(row.bytes),
            row.format,
            row.start_lsn or "",
            row.end_lsn or "",
            short(row.parent or "(not found)") if row.incremental else "",
            "damaged" if row.problem else "finished" if row.finished else "unfinished",
        ]
        for row in rows
    ]
    print_table([header, *cells])
    return 0


def _describe(backup: Backup, others: list[Backup]) -> Listed:
    size = sum(item.size for item in backup.items.values())
    with suppress(OSError):
        size = sum(entry.size for entry in backup.walk()) if backup.is_plain else size
    compressions = [archive.compression for archive in backup.archives.values() if archive.compression]
    end_lsn = backup.glimpse.end_lsn
    row = Listed(
        location=backup.store.location,
        finished=backup.is_finished,
        time=format_time(backup.started_seconds),
        bytes=size,
        format="plain" if backup.is_plain else "+".join(["tar", *compressions[:1]]),
        end_lsn=format_lsn(end_lsn) if end_lsn else None,
    )
    try:
        label = backup.label
    except DamageError as error:
        return msgspec.structs.replace(row, problem=error.problems[0].message if row.finished else None)
    parent = parent_among(others, backup) if label.parent_start else None
    return msgspec.structs.replace(
        row,
        label=label.text,
        incremental=label.parent_start is not None,
        parent=encodable(parent.store.location) if parent else None,
        timeline=label.start.timeline,
        start_lsn=format_lsn(label.start.lsn),
    )
