"""bbpipe pin, unpin and remove: print what has become of the backup."""

import argparse

from bbpipe.commands.output import print_json, print_text
from bbpipe.commands.running import Terminal, request_of
from bbpipe.operations.requests import PinRequest, RemoveRequest, UnpinRequest
from bbpipe.operations.results import PinReport, RemoveReport

_REQUESTS: dict[str, type[PinRequest | UnpinRequest | RemoveRequest]] = {
    "pin": PinRequest,
    "unpin": UnpinRequest,
    "remove": RemoveRequest,
}


def main(options: argparse.Namespace) -> int:
    report = request_of(_REQUESTS[options.verb], options, None).perform(Terminal(options))
    if options.json:
        print_json(report)
    elif not options.quiet:
        print_text(_summary(report))
    return 0


def _summary(report: PinReport | RemoveReport) -> str:
    if isinstance(report, RemoveReport):
        return f"{'would remove' if report.dry_run else 'removed'} {report.backup}"
    if report.changed:
        return f"{'pinned' if report.pinned else 'unpinned'} {report.backup}"
    return f"{report.backup} {'was pinned already' if report.pinned else 'was not pinned'}"
