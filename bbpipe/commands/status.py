"""bbpipe status: prints the verdict on a place, and writes it as metrics."""

import argparse
import time
from collections.abc import Iterator
from contextlib import suppress

from bbpipe.commands.output import print_json, print_table, print_text
from bbpipe.commands.running import Terminal, request_of
from bbpipe.operations.requests import StatusRequest
from bbpipe.operations.results import ArchiverStatus, ClusterStatus, Moment, PlaceStatus
from bbpipe.operations.settings import place_of
from bbpipe.pipeline.errors import EXIT_FAILED, UsageError, encodable
from bbpipe.pipeline.quantities import format_age, format_bytes, format_seconds


def main(options: argparse.Namespace) -> int:
    try:
        status = request_of(StatusRequest, options, options.location).perform(Terminal(options))
    except UsageError:
        # The metrics of an earlier run must not go on saying that all is well.
        location = options.location or ""
        with suppress(UsageError):
            location = place_of(options, options.location)
        _write_metrics(PlaceStatus(place=encodable(location)), options.prometheus)
        raise
    if options.json:
        print_json(status)
    else:
        _print_status(status, quiet=options.quiet)
    _write_metrics(status, options.prometheus)
    return 0 if status.ok else EXIT_FAILED


def _write_metrics(status: PlaceStatus, path: str | None) -> None:
    if path is not None:
        from bbpipe.commands.metrics import write_metrics

        write_metrics(status, time.time(), path)


def _print_status(status: PlaceStatus, *, quiet: bool) -> None:
    """With `quiet`, nothing is printed if all is well."""
    if not quiet:
        for cluster in status.clusters:
            version = f", PostgreSQL {cluster.major}" if cluster.major else ""
            print_text(f"cluster {cluster.system_id}{version}, in {cluster.place}")
            print_table([[f"  {name}", text] for name, text in _rows(cluster, status)])
        for run in status.running:
            print_text(f"running: {run.location}, last written {_ago(run.last_seen)}; {run.detail}")
    if quiet and status.ok:
        return
    for cluster in status.clusters:
        _print_findings(cluster, f"cluster {cluster.system_id} in {cluster.place}: " if status.clusters[1:] else "")
    _print_findings(status, "")
    print_text("all is well" if status.ok else "NOT WELL")


def _print_findings(part: ClusterStatus | PlaceStatus, prefix: str) -> None:
    for level, problems in (("warning", part.warnings), ("problem", part.problems)):
        for problem in problems:
            code = f" [{problem.code}]" if problem.code else ""
            print_text(f"{level}: {prefix}{problem.message}{code}")
            if problem.hint:
                print_text(f"hint: {problem.hint}")


def _rows(cluster: ClusterStatus, status: PlaceStatus) -> Iterator[tuple[str, str]]:
    if backup := cluster.last_good_backup:
        name, kind = backup.location.removeprefix(f"{cluster.place}/"), "incremental" if backup.incremental else "full"
        yield "last good backup", f"{name}, ended {_ago(backup.ended)} ({kind}, {format_bytes(backup.bytes)})"
    else:
        yield "last good backup", "none"
    if cluster.recovery and cluster.archive:
        yield "a restore goes", cluster.recovery.described(cluster.place)
    if window := cluster.window:
        earlier = " or earlier" if window.may_start_earlier else ""
        yield "recovery window", f"{window.start.time}{earlier} to {window.end.time}"
    else:
        yield "recovery window", "none"
    if not (archive := cluster.archive):
        yield "WAL archive", "none, so a restore gives only the end of a backup"
    elif archive.last_stored:
        yield "WAL archive", f"last written {_ago(archive.last_stored)}, gaps: {len(archive.gaps) or 'none'}"
    else:
        yield "WAL archive", "not usable"
    if archiver := cluster.archiver:
        yield "archiver", _described(archiver)
        yield from (("not seen", each) for each in archiver.unseen)
    elif archive:
        why = "no server was asked (--dsn)" if status.server_seen is None else "its server has not answered"
        yield "archiver", f"not seen: {why}, so a stuck one shows only after --max-lag"
    if not (drill := cluster.last_drill):
        yield "last drill", "none"
    elif drill.ok:
        took = format_seconds(drill.recovery_time_seconds or 0)
        yield "last drill", f"passed {_ago(drill.ended)}; the server was open after {took}"
    else:
        yield "last drill", f"failed {_ago(drill.ended)}"


def _described(archiver: ArchiverStatus) -> str:
    ways = " and ".join(archiver.ways) or "none on this server"
    if not (archiver.waiting_segments or archiver.wait_seconds):
        return f"{ways}; no segment is waiting"
    return f"{ways}; waiting: {archiver.waiting_segments:,} segment(s), for {format_age(archiver.wait_seconds)}"


def _ago(moment: Moment) -> str:
    return f"{format_age(moment.age_seconds)} ago"
