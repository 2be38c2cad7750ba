"""bbpipe list: prints the backups in a place, and what their WAL can recover."""

import argparse
from collections.abc import Callable

from bbpipe.commands.output import print_json, print_table, print_text
from bbpipe.commands.running import Terminal, request_of
from bbpipe.operations.list import list_place
from bbpipe.operations.requests import ListRequest
from bbpipe.operations.results import Listed, ListedArchive
from bbpipe.pipeline.quantities import format_age, format_bytes

_VERBOSE_COLUMNS = ("label", "started", "start LSN", "end LSN")
_RETENTION_COLUMNS = ("kept for", "until")


def main(options: argparse.Namespace) -> int:
    request, terminal = request_of(ListRequest, options, options.location), Terminal(options)
    if options.json:
        print_json(request.perform(terminal))
        return 0
    place, backups, archives = list_place(request, terminal, with_archives=True)
    if not options.wal:
        _print_backups(backups, place, verbose=options.verbose)
    for archive in archives:
        print_text("")
        _print_archive(archive, place)
    return 0


def _print_backups(rows: list[Listed], place: str, *, verbose: bool) -> None:
    def short(location: str) -> str:
        return location.removeprefix(f"{place}/")

    columns: dict[str, Callable[[Listed], object]] = {
        "backup": lambda row: row.name,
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
        "kept for": _kept_for,
        "until": _until,
        "state": lambda row: row.state,
    }
    names = [name for name in columns if verbose or name not in _VERBOSE_COLUMNS]
    if all(row.kept_for is None for row in rows):
        names = [name for name in names if name not in _RETENTION_COLUMNS]
    print_table([names, *([str(columns[name](row) or "") for name in names] for row in rows)])


def _kept_for(row: Listed) -> str | None:
    if not row.kept_for:
        return None if row.kept_for is None else "nothing"
    words = dict.fromkeys(f"{each.rule} {each.period}" if each.period else each.rule for each in row.kept_for)
    return ", ".join(words)


def _until(row: Listed) -> str | None:
    if not row.kept_for:
        return None if row.kept_for is None else "next expire"
    if row.pinned:
        return "unpinned"
    if row.kept_for[0].rule in ("damaged", "unfinished", "unmanaged", "undecided"):
        return None
    return row.kept_until[: len("2026-01-31")] if row.kept_until else "newer backups"


def _print_archive(archive: ListedArchive, place: str) -> None:
    print_text(f"WAL of cluster {archive.system_id}, in {archive.location.removeprefix(f'{place}/')}")
    if archive.successor:
        print_text(f"cluster {archive.successor} has taken over from it")
    elif archive.recovery:
        print_text(f"a restore goes {archive.recovery.described(place)}")
    for finding in archive.findings:
        print_text(f"{finding.code}: {finding.message}")
    if archive.problem:
        print_text(f"damaged: {archive.problem}")
    elif not (archive.windows or archive.alone):
        print_text("no backup can use it yet")
    if archive.windows:
        rows = [["timeline", "recovers from", "last commit", "from LSN", "to LSN", "first backup"]]
        for each in archive.windows:
            first = each.backup.removeprefix(f"{place}/")
            rows.append([str(each.timeline), each.start_time, each.end_time or "", each.start_lsn, each.end_lsn, first])
        print_table(rows)
    if archive.alone:
        last = archive.alone[-1].removeprefix(f"{place}/")
        print_text(
            f"{len(archive.alone)} backup(s), up to {last}, restore only to their own end: later WAL has expired"
        )
    for gap in archive.gaps:
        print_text(f"gap: {' to '.join(dict.fromkeys([gap.first_segment, gap.last_segment]))} is missing")
    if archive.restore_points:
        rows = [[each.name, each.time, str(each.timeline), each.lsn] for each in archive.restore_points]
        print_table([["restore point", "time", "timeline", "LSN"], *rows])
