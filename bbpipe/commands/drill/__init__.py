"""bbpipe drill: restores a backup, recovers it in a sandbox, checks it, and records how that went."""

import argparse
import signal
import socket
import time
from typing import NoReturn

from bbpipe.commands.drill.rehearsal import DrillReport, Rehearsal
from bbpipe.commands.output import print_json, print_text
from bbpipe.commands.running import display_between_runs
from bbpipe.commands.settings import place_in_config, place_of
from bbpipe.display.base import printable
from bbpipe.pipeline.errors import EXIT_FAILED, EXIT_SIGNAL_BASE, EXIT_USAGE, BbpipeError, Problem, UsageError
from bbpipe.pipeline.messages import STOP_SIGNALS, Notice
from bbpipe.pipeline.quantities import format_seconds
from bbpipe.repository.logbook import DrillEntry, Logbook
from bbpipe.repository.place import Place

_NO_IDENTITY = "the drill could not start without an identity, so nothing is recorded"


def main(options: argparse.Namespace) -> int:
    if options.scratch is None:
        # A lone operand is the scratch folder.
        if not place_in_config(options):
            hint = "name the place and then a scratch folder, or give the backup job's file with --config"
            raise UsageError("drill needs a PLACE and a SCRATCH", hint)
        options.scratch, options.location = options.location, None
    for number in STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _stop)
    rehearsal = Rehearsal(place_of(options, options.location), options)
    report = rehearsal.run()
    is_verdict = not (rehearsal.has_lacked_identity or report.exit_code == EXIT_USAGE)
    is_wanted = not (options.no_record or rehearsal.backup.stored.store.is_past)
    if is_verdict and is_wanted and report.exit_code <= EXIT_SIGNAL_BASE:
        _record(report, rehearsal, options)
    if options.json:
        print_json(report)
    elif not options.quiet:
        print_text(printable(_NO_IDENTITY if rehearsal.has_lacked_identity else _summary(report)))
    return report.exit_code


def _stop(number: int, frame: object) -> NoReturn:
    """Unwind, so that the server is stopped and the copy removed. A second signal does not break that off."""
    for each in STOP_SIGNALS:
        signal.signal(each, signal.SIG_IGN)
    raise SystemExit(EXIT_SIGNAL_BASE + number)


def _record(report: DrillReport, rehearsal: Rehearsal, options: argparse.Namespace) -> None:
    backup, display = rehearsal.backup, display_between_runs(options)
    entry = DrillEntry(
        ended_seconds=time.time(),
        host=socket.gethostname(),
        ok=report.ok,
        backup=backup.location,
        seconds=report.seconds,
        recovery_time_seconds=report.recovery_time_seconds,
        error=rehearsal.public_error,
        is_partial=rehearsal.is_partial,
    )
    try:
        if not backup.system_id:
            raise backup.stored.damage("its cluster cannot be told")
        logbook = Logbook(Place.around(backup.stored.store).store)
        last = logbook.last_drill(backup.system_id) if entry.is_partial else None
        if last and not (last.ok or last.is_partial):
            display.observe(Notice("notice", "this drill is not recorded, since a fuller one has failed before it"))
        else:
            logbook.add_drill(backup.system_id, entry)
    except BbpipeError as cause:
        hint = "let this user write to the place, or give --no-record"
        problem = Problem(f"the drill's result is not recorded: {cause.message}", hint)
        display.show_problem("error", problem)
        report.errors.append(problem)
        report.ok, report.exit_code = False, report.exit_code or EXIT_FAILED


def _summary(report: DrillReport) -> str:
    if not report.ok:
        return "the drill FAILED"
    assert report.restore_seconds is not None and report.recovery_time_seconds is not None
    lines = [f"query: {' | '.join(str(value) for value in row)}" for row in report.query_rows or []]
    if report.recovery and report.recovery.last_commit:
        lines.append(f"recovered to the commit of {report.recovery.last_commit}")
    replay = format_seconds(report.recovery_time_seconds - report.restore_seconds)
    lines += [
        f"recovery time: {format_seconds(report.recovery_time_seconds)} "
        f"(restore {format_seconds(report.restore_seconds)}, start and WAL replay {replay})",
        f"the drill passed: {report.backup} was checked by {report.checked_by}",
    ]
    return "\n".join(lines)
