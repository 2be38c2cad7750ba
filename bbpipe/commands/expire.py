"""bbpipe expire: prints what was kept and what was removed."""

import argparse

from bbpipe.commands.output import print_json, print_table
from bbpipe.commands.running import Terminal, request_of
from bbpipe.operations.expire import expire
from bbpipe.operations.requests import ExpireRequest
from bbpipe.pipeline.errors import EXIT_FAILED
from bbpipe.pipeline.quantities import format_bytes


def main(options: argparse.Namespace) -> int:
    report, reasons = expire(request_of(ExpireRequest, options, options.location), Terminal(options))
    if options.json:
        print_json(report)
    elif reasons and not options.quiet:
        gone = "would remove" if report.dry_run else "removed"
        cells = [["kept" if reason else gone, location, reason or ""] for location, reason in reasons]
        for each in report.wal:
            what = f"{each.removed_segments:,} WAL segments ({format_bytes(each.removed_bytes)})"
            cells.append([gone, what, f"no kept backup can use them; from {each.location}"])
        print_table(cells)
    return 0 if report.ok else EXIT_FAILED
