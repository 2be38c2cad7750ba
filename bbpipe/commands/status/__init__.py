"""bbpipe status: prints the verdict on a place, and writes it as metrics."""

import argparse
import time
from contextlib import suppress

from bbpipe.commands.output import print_json
from bbpipe.commands.running import Terminal, request_of
from bbpipe.commands.status.text import print_status
from bbpipe.operations.requests import StatusRequest
from bbpipe.operations.results import PlaceStatus
from bbpipe.operations.settings import place_of
from bbpipe.pipeline.errors import EXIT_FAILED, UsageError, encodable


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
        print_status(status, quiet=options.quiet)
    _write_metrics(status, options.prometheus)
    return 0 if status.ok else EXIT_FAILED


def _write_metrics(status: PlaceStatus, path: str | None) -> None:
    if path is not None:
        from bbpipe.commands.status.metrics import write_metrics

        write_metrics(status, time.time(), path)
