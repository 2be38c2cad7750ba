"""Restores a backup, recovers it in a sandbox, checks it, and records how that went."""

import socket
import time

from bbpipe.operations.drill.rehearsal import Rehearsal
from bbpipe.operations.requests import Audience, DrillRequest
from bbpipe.operations.results import DrillReport
from bbpipe.pipeline.errors import EXIT_FAILED, EXIT_SIGNAL_BASE, EXIT_USAGE, BbpipeError, Problem
from bbpipe.pipeline.messages import Notice
from bbpipe.repository.logbook import DrillEntry, Logbook
from bbpipe.repository.place import Place


def drill(request: DrillRequest, audience: Audience) -> DrillReport:
    rehearsal = Rehearsal(request, audience)
    report = rehearsal.run()
    is_verdict = not (rehearsal.has_lacked_identity or report.exit_code == EXIT_USAGE)
    is_wanted = not (request.no_record or rehearsal.backup.stored.store.is_past)
    if is_verdict and is_wanted and report.exit_code <= EXIT_SIGNAL_BASE:
        _record(report, rehearsal, audience)
    return report


def _record(report: DrillReport, rehearsal: Rehearsal, audience: Audience) -> None:
    backup = rehearsal.backup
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
            audience.observe(Notice("notice", "this drill is not recorded, since a fuller one has failed before it"))
        else:
            logbook.add_drill(backup.system_id, entry)
    except BbpipeError as cause:
        hint = "let this user write to the place, or give --no-record"
        problem = Problem(f"the drill's result is not recorded: {cause.message}", hint)
        audience.show_problem("error", problem)
        report.errors.append(problem)
        report.ok, report.exit_code = False, report.exit_code or EXIT_FAILED
