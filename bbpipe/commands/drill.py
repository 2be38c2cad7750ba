"""bbpipe drill: prints how a drill went."""

import argparse

from bbpipe.commands.output import print_json, print_text
from bbpipe.commands.running import Terminal, request_of
from bbpipe.operations.requests import DrillRequest
from bbpipe.operations.results import DrillReport
from bbpipe.operations.settings import place_in_config, store_settings_of
from bbpipe.pipeline.errors import EXIT_NO_IDENTITY, UsageError
from bbpipe.pipeline.quantities import format_seconds
from bbpipe.runner.client import unwind_on_stop_signals

_NO_IDENTITY = "the drill could not start without an identity, so nothing is recorded"


def main(options: argparse.Namespace) -> int:
    if options.scratch is None:
        # A lone operand is the scratch folder.
        if not place_in_config(options):
            hint = "name the place and then a scratch folder, or give the backup job's file with --config"
            raise UsageError("drill needs a PLACE and a SCRATCH", hint)
        options.scratch, options.location = options.location, None
    unwind_on_stop_signals()
    report = request_of(DrillRequest, options, options.location).perform(Terminal(options))
    if options.json:
        print_json(report)
    elif not options.quiet:
        lacked_identity = report.exit_code == EXIT_NO_IDENTITY and not store_settings_of(options).encryption.identity
        print_text(_NO_IDENTITY if lacked_identity else _summary(report))
    return report.exit_code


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
